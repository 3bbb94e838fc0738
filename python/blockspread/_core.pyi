"""Types of the C extension. It trusts this package to have checked users' arguments."""

import enum
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Generic, TypeAlias, TypedDict, TypeVar, final

import numpy as np
from numpy.typing import NDArray

# Without a workload, a device is assumed able to train if it has this many times the bytes of its
# parameters, gradients and optimizer state.
ACTIVATION_MARGIN: float
# The weights that share a scale in a 4-bit type.
BLOCK_WEIGHTS: int
IGNORED_LABEL: int
# As a search's output device, this means whichever device the last unit is placed on.
LAST_DEVICE: int
MAX_DEVICES: int
NCCL_ID_BYTES: int
# The id to pass for a parameter buffer that an optimizer does not have.
NO_BUFFER: int
# What a trace calls each `Phase`.
PHASE_NAMES: tuple[str, ...]
# Sizes saturate at this many bytes, so as a cap it means no limit.
SIZE_LIMIT: int

# The largest values that a config may have; see csrc/models/config.h.
MAX_CLASSES: int
MAX_DISTANCE: int
MAX_HEADS: int
MAX_LAYERS: int
MAX_NUMBER: int
MAX_POSITIONS: int
MAX_VOCABULARY: int
MAX_WIDTH: int

class Activation(enum.IntEnum):
    RELU = ...
    GELU_ERF = ...
    GELU_TANH = ...
    SILU = ...
    TANH = ...

class Balance(enum.IntEnum):
    TIME = ...
    MEMORY = ...
    LOW_FIRST = ...
    SEQUENTIAL = ...
    OVERFLOW = ...
    V_SHAPE = ...

class BeamStopping(enum.IntEnum):
    WHEN_UNLIKELY = ...
    WHEN_FULL = ...
    WHEN_IMPOSSIBLE = ...

class Buffer(enum.IntEnum):
    """The parameter buffers. Optimizer state is numbered from `FIRST_STATE` up."""

    WEIGHTS = ...
    GRADIENTS = ...
    MASTERS = ...
    FIRST_STATE = ...

class CommOp(enum.IntEnum):
    SEND = ...
    RECEIVE = ...
    ALL_REDUCE = ...
    REDUCE_SCATTER = ...
    ALL_GATHER = ...

class DeviceKind(enum.IntEnum):
    CPU = ...
    CUDA = ...

class Loss(enum.IntEnum):
    CROSS_ENTROPY = ...
    SQUARED_ERROR = ...
    BINARY_CROSS_ENTROPY = ...

class Phase(enum.IntEnum):
    FORWARD = ...
    BACKWARD = ...
    WEIGHTS = ...

class TraceDetail(enum.IntEnum):
    NOTHING = ...
    PASSES = ...
    OPS = ...

class Schedule(enum.IntEnum):
    AUTO = ...
    NAIVE = ...
    GPIPE = ...
    ONE_F_ONE_B = ...
    ZERO_BUBBLE = ...

_T = TypeVar("_T")

# Device, kind, stage, micro-batch (-1 where they do not apply), start, end.
_Span = tuple[str, str, int, int, float, float]
# The device, the op, whether it is on the source, the pass, the module, the micro-batch, the
# weight's shape, the FLOPs, the bytes, the start and the end.
_OpSpan = tuple[str, str, bool, str, str | None, int, tuple[int, int], float, float, float, float]
_Traced = tuple[list[_Span], list[_OpSpan]]
# bs_device_spec's fields.
_DeviceSpec = tuple[float, float, int, DeviceKind, int, int, int, tuple[float, ...]]
# Rows, source and target length, optimizer, whether it has momentum, micro-batches, schedule, new
# tokens, beams.
_Workload = tuple[int, int, int, str | None, bool, int, int, int, int]
# bs_search's specs, balance, fixed placement and output device.
_Search = tuple[tuple[_DeviceSpec, ...], Balance, Sequence[int] | None, int]
# The fields of bs_placement: see `_placement.search.Placement`.
_Placement = tuple[list[int], list[tuple[float, tuple[int, ...]]], int, int, int, int, float, float]
# Longest, first sample, offsets, first visible, owner, visible: see bs_sequences.
_Sequences = tuple[int, int, Tensor, Tensor, Tensor, Tensor]
# Source ids and mask, target ids and mask, labels, label weights, positions.
_Batch = tuple[
    NDArray[np.int64] | None,
    NDArray[np.bool_] | None,
    NDArray[np.int64],
    NDArray[np.bool_] | None,
    NDArray[np.int64] | None,
    NDArray[np.int64] | None,
    NDArray[np.int64] | None,
    NDArray[np.int64] | None,
    NDArray[np.float32] | None,
    NDArray[np.float32] | None,
]

# A handle, a channel, and each request's kind, data, chunk, peer and tag.
_Job = tuple[int, int, list[tuple[int, memoryview, int, int, int]]]
# The pipeline's specs and processes, this rank's first device, its data-parallel rank, the MPI
# request queue, and the all-reduce that the ranks plan a step with.
_Mesh = tuple[
    tuple[_DeviceSpec, ...],
    Sequence[int],
    int,
    int,
    RequestQueue,
    Callable[[list[float], bool], list[float]],
]

def load_blas(path: bytes, all_gemms: bool, /) -> None: ...
def instruction_sets() -> list[str]:
    """The instruction sets that this processor has, best first."""

def bfloat16_is_faster() -> bool: ...
def choose_instruction_set(name: str, bfloat16: bool, /) -> None:
    """Applies to the CPU devices that are opened from now on."""

def load_cuda_driver(path: bytes, /) -> tuple[int, int]:
    """Returns the number of GPUs, and the driver's CUDA version."""

def load_cuda_libraries(cublas: bytes, nvrtc: bytes, cache_folder: bytes, /) -> None: ...
def launched_graphs() -> int:
    """How many op lists this process has launched as CUDA graphs."""

def gpu_uuid(ordinal: int, /) -> bytes: ...
def load_nccl(path: bytes, /) -> None: ...
def new_nccl_id() -> bytes: ...
def place_units(
    units: tuple[tuple[str, int, float, int, int, int, int, bool], ...],
    specs: tuple[_DeviceSpec, ...],
    balance: Balance,
    step: tuple[int, Schedule],
    head_returns: bool,
    /,
) -> list[int]:
    """Returns each unit's device.

    A unit is its name, its item in the row, and bs_totals' fields. A step is its micro-batches,
    which are 0 for an unknown workload, and its schedule.
    """

def count_held(stage_count: int, step: tuple[int, Schedule], /) -> list[int]:
    """Returns how many micro-batches each stage keeps at once."""

def schedule_actions(
    stages: tuple[tuple[int, float, float, float], ...], micro_batches: int, kind: Schedule, /
) -> list[tuple[int, int, int, int]]:
    """Returns every device's actions in order, each as device, stage, phase and micro-batch.

    A stage is given as its device and its seconds in each `Phase`.
    """

def pin_openmp_threads(gomp_parallel: int, cores: tuple[int, ...], /) -> None:
    """Pins this thread and its OpenMP team to `cores`. `gomp_parallel` is an address, or 0."""

def wrap(array: NDArray[Any], dtype: str, /) -> Tensor:
    """Borrows a contiguous array. A type that NumPy lacks comes as its raw bits."""

def from_capsule(capsule: object, /) -> Tensor: ...
def to_float32(tensor: Tensor, /) -> NDArray[np.float32]:
    """A flat float32 copy of a compact float tensor on the host."""

def to_half(values: NDArray[np.float32], dtype: str, /) -> NDArray[Any]:
    """Rounds to "float16", or to the raw bits of "bfloat16"."""

# See csrc/base/quantize.h for these. A flat matrix is its type, rows, width, codes and scales.
_Flat: TypeAlias = tuple[str, int, int, NDArray[np.uint8], NDArray[np.float32]]

def row_bytes(dtype: str, width: int, /) -> int: ...
def phase_offset(dtype: str, width: int, /) -> int:
    """The byte at which a ragged row has its phase, or 0 if rows have none."""

def levels(dtype: str, /) -> NDArray[np.float32]: ...
def quantize(values: Tensor, dtype: str, width: int, model_dtype: str, /) -> _Flat: ...
def round_scales(scales: NDArray[np.float32], /) -> NDArray[np.float32]: ...
def pack(flat: _Flat, /) -> NDArray[np.uint8]: ...
def unpack(packed: NDArray[np.uint8], dtype: str, width: int, /) -> _Flat: ...
def dequantize(packed: NDArray[np.uint8], dtype: str, width: int, /) -> NDArray[np.float32]: ...
def pack_sequences(lengths: NDArray[np.int32], capacity: int, /) -> NDArray[np.int32]: ...
def copy(
    to: Tensor,
    to_device: Device | None,
    source: Tensor,
    source_device: Device | None,
    direct: bool,
    /,
) -> None:
    """Copies between compact tensors. A tensor on a GPU must come with a device on that GPU."""

@final
class Tensor:
    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def strides(self) -> tuple[int, ...]:
        """The strides, in elements."""

    @property
    def dtype(self) -> str: ...
    @property
    def gpu(self) -> int | None:
        """The CUDA ordinal, or None on the host."""

    @property
    def compact(self) -> bool:
        """Whether the tensor is aligned, row-major and without gaps."""

    def array(self) -> NDArray[Any]:
        """A view of a host tensor. A type that NumPy lacks comes as its raw bits."""

    def view(self, offset: int, shape: Sequence[int], strides: Sequence[int], /) -> Tensor:
        """A view of the same memory. Bounds are not checked."""

    def to_capsule(self, versioned: bool, copied: bool, /) -> object: ...

@final
class Link:
    """Copies between two GPUs, ordered by events. The integers are ordinals and stream handles."""

    def __new__(
        cls, source: int, sending: int, target: int, receiving: int, direct: bool
    ) -> Link: ...
    def send(self, to: Tensor, source: Tensor, producer: int, holds_producer: bool, /) -> object:
        """Queues a copy, as csrc/backends/cuda/runtime/link.h describes. Returns its arrival."""

    def wait(self, arrival: object, consumer: int, /) -> None:
        """Makes a stream of the target GPU wait for a copy."""

@final
class Device:
    def __new__(
        cls, name: str, kind: DeviceKind, ordinal: int, cores: tuple[int, ...], limit: int = ...
    ) -> Device: ...
    @property
    def stream(self) -> int: ...
    @property
    def held_bytes(self) -> int: ...
    @property
    def peak_bytes(self) -> int: ...
    def describe(self) -> tuple[str, int, int, float, float]:
        """Model, total bytes, free bytes, FLOP/s, bytes/s."""

    def empty(self, shape: Sequence[int], dtype: str, /) -> Tensor: ...
    def zeros(self, shape: Sequence[int], dtype: str, /) -> Tensor: ...
    def route(self, peer: Device, /) -> tuple[bool, bool]:
        """Whether direct copies to `peer` work, and whether a test copy delivered wrong data."""

    def run(
        self,
        op: str,
        outputs: tuple[Tensor | None, ...],
        # A quantized input is its packed rows, its type and its width.
        inputs: tuple[Tensor | tuple[Tensor, str, int] | None, ...],
        settings: dict[str, float],
        queries: _Sequences = ...,
        keys: _Sequences = ...,
        /,
    ) -> None:
        """Runs one op of csrc/graph/ops.h. Shapes and ids are not checked."""

    def synchronize(self) -> None: ...

class _Traits(TypedDict):
    """The fields of these names in a bs_model and its parts; see csrc/models/family.h."""

    section: str | None
    filled: dict[str, Any]
    settings: dict[str, Any]
    # The key, its value (Ellipsis removes it), and the key to copy instead.
    edits: list[tuple[str, Any, str | None]]
    # The names of the stack, its token embedding and any stored sinusoids; `weightless` and
    # `weightless_unit`.
    stacks: list[tuple[str, str, str | None, str | None, str | None]]
    # The names of the transform's dense layer and norm, and of the last linear layer.
    head: tuple[str | None, str | None, str | None]
    bias_alias: str | None
    bias_buffer: str | None
    prefix: str | None
    foreign_prefix: str | None
    shared_embedding: str | None
    junk: list[str]
    carried: list[str]
    renames: list[tuple[str, str, bool]]
    expert_parts: tuple[str | None, str | None, str | None]
    transposed: list[str]
    lora_targets: list[str]
    unquantized: list[str]
    tensors_decide_ties: bool
    vocabulary: int
    classes: int
    token_types: int
    languages: int
    source_vocabulary: int
    short_positions: int
    counts_padding: bool
    experts: int
    balances: bool
    balance_weight: float
    pools_last_token: bool
    untied_by: str | None
    untrainable_by: str | None
    init_rules: list[tuple[str, float, float, int]]
    decodes_source: bool
    starts_with_last: bool
    masks_by_length: bool
    refuses_token_types: bool
    token_types_mark_images: bool
    has_relative_positions: bool
    tensor_parallel_sizes: list[int]
    positions: float

def families() -> dict[str, tuple[str, dict[str, str]]]:
    """For each model_type, the stem of transformers' class names, and each task's ending."""

def fill_sinusoids(table: NDArray[np.float32], kind: int, /) -> None:
    """`kind` is a bs_sinusoids."""

def read_model(config: dict[str, Any], task: str, /) -> tuple[object, _Traits]:
    """Checks a config, and returns a capsule for `Graph` and the model's traits."""

@final
class Graph:
    def __new__(
        cls,
        model: object,
        ties: dict[str, str],
        tunings: dict[str, tuple[bool, str | None, int, float, float, int, int]],
        dtype: str,
        recomputes: bool,
        half_precision_residual: bool,
        offloads_state: bool,
        offloads_weights: bool,
        data_count: int = ...,
        zero: int = ...,
        shards_whole: bool = ...,
        tensor_parallel: int = ...,
    ) -> Graph:
        """`model` comes from `read_model`.

        `tunings` has bs_tuning's fields for each weight that is frozen, quantized or adapted.
        """

    def units(self) -> list[tuple[str, str]]:
        """Each unit's name and kind, in running order.

        The kind is "block", "mlp" (a block's MLP sub-layer, which can be placed apart from it),
        "head", "embedding", "pre_block" or "post_block".
        """

    def weights(self) -> list[tuple[str, tuple[int, ...], str]]:
        """Each weight's name, shape and use: embedding, projection, experts, head or other."""

    def find_placement(
        self, search: _Search, workload: _Workload, before: Sequence[int] | None, /
    ) -> _Placement:
        """Finds the best placement for a workload; see bs_search_placement."""

    def find_fitting(self, search: _Search, workload: _Workload, /) -> _Placement | None:
        """Any placement that fits the workload; see bs_search_fitting."""

    def find_faster(
        self,
        search: _Search,
        typical: _Workload,
        largest: _Workload,
        before: list[int],
        least_seconds: float,
        interleaves: bool,
        /,
    ) -> _Placement:
        """A clearly faster placement, or else `before`; see bs_search_faster."""

    def find_slowdowns(
        self,
        search: _Search,
        placement: list[int],
        steps: tuple[tuple[_Workload, list[dict[tuple[str, bool], float]]], ...],
        /,
    ) -> list[list[float]]:
        """Each device's slowdowns, from its seconds in each op; see bs_find_slowdowns."""

    def place_weights(
        self, search: _Search, trains: bool, before: Sequence[int] | None, /
    ) -> _Placement:
        """Finds a placement from the weights alone; see bs_search_without_workload."""

    def nccl_bytes(
        self,
        search: _Search,
        workload: _Workload,
        processes: Sequence[int],
        always_communicates: bool,
        /,
    ) -> tuple[int, ...]:
        """Estimates NCCL's memory on each device. `processes` has each device's process."""

@final
class RequestQueue:
    """The jobs that the core leaves for MPI's progress thread; see csrc/comm/request_queue.h."""

    def take(self, seconds: float, /) -> tuple[list[_Job], int, int, float]:
        """Waits up to `seconds` for work, and returns the fields of bs_request_queue_news."""

    def complete(self, job: int, /) -> None: ...
    def stop(self, reason: str, /) -> None: ...
    def reason(self) -> str | None: ...

@final
class PlacedModel:
    def __new__(
        cls,
        graph: Graph,
        devices: tuple[Device, ...],
        unit_devices: Sequence[int],
        through_host: bool,
        host: Device | None,
        always_communicates: bool = ...,
        mesh: _Mesh | None = ...,
    ) -> PlacedModel:
        """`devices` are this process's own. Device indices refer to the whole pipeline."""

    def close(self) -> None: ...
    def connect(self, nccl_ids: bytes, channels: Sequence[int], /) -> tuple[int, ...]:
        """Opens the communicators, and returns the bytes that NCCL took on each device's GPU.

        Without `nccl_ids`, all data goes through MPI.
        """

    def set_capacities(self, specs: tuple[_DeviceSpec, ...], /) -> None:
        """Sets the capacities that steps plan memory for. Until then, only the caps apply."""

    def is_disconnected(self) -> bool: ...
    def indirect_routes(self) -> list[tuple[int, int, bool]]:
        """Each indirect route's source and target, and whether a direct copy gave wrong data."""

    def vacate(self) -> None:
        """Reduces the gradients, and frees the activations and NCCL's communicators before a move.

        The model can run again after `connect`.
        """

    def take_over(
        self, old: PlacedModel, origins: NDArray[np.intc], /
    ) -> list[tuple[int, int, int]]:
        """Moves every parameter buffer from `old`; see bs_param_buffers_move.

        Close `old` if this succeeds. Returns the buffer id, weight and element count of each tensor
        that is still missing.
        """

    def shard_ranges(
        self, buffer_id: int, weight: int, /
    ) -> tuple[tuple[int, int], tuple[int, int]]:
        """The range that this rank owns and the range that it holds, each as start and count."""

    def read(
        self, buffer_id: int, weight: int, first: int, values: NDArray[np.float32], /
    ) -> None: ...
    def write(
        self, buffer_id: int, weight: int, first: int, values: NDArray[np.float32], /
    ) -> None: ...
    def refine(
        self, buffer_id: int, weight: int, first: int, values: NDArray[np.float32], /
    ) -> None:
        """`read`, `write` and `refine` are described in csrc/pipeline/state/access.h."""

    def zero_grad(self) -> None: ...
    def has_gradients(self) -> bool: ...
    def has_incomplete_gradients(self) -> bool: ...
    def sum_gradients(self) -> None: ...
    def allocate(self, buffer_id: int, /) -> None: ...
    def add_param_buffer(self, buffer_id: int, factored: bool, /) -> None:
        """Allocates zeros for each trained weight, as optimizer state."""

    def mark_incomplete(self, buffer_id: int, call: str, /) -> None:
        """Marks a buffer as half written by `call`, so that it is refused. "" clears the mark.

        The gradients are accepted again only after `zero_grad`.
        """

    def additions(self) -> int:
        """How many steps have begun to add to the gradients."""

    def updates(self, buffer_id: int, counts: NDArray[np.int64], writes: bool, /) -> None:
        """Reads or writes each weight's count of updates in a buffer of optimizer state."""

    def free_param_buffer(self, buffer_id: int, /) -> None: ...
    def measure_peaks(self) -> list[tuple[float, float]]:
        """The best FLOP/s and bytes a second of each of this process's devices."""
    def step(
        self,
        batch: _Batch,
        backward: bool,
        logits: bool,
        states: bool,
        routers: bool,
        dropout: bool,
        schedule: int,
        micro_batches: int,
        seed: int,
        loss: int,
        label_smoothing: float,
        z_loss: float,
        gradient_scale: float,
        balance_scale: float,
        output_device: int,
        trace: TraceDetail,
        explain: bool,
        first_sample: int = ...,
        leaves_results: bool = ...,
        hidden: bool = ...,
        without_adapters: bool = ...,
    ) -> Any:
        """Returns [spans, losses, balancing loss, (kind, tensor), ...], or the plan as text."""

    def generate(
        self,
        sequences: NDArray[np.int64],
        batch: _Batch,
        options: dict[str, Any],
        steps: tuple[int, int],
        first_row: int,
        record: tuple[NDArray[Any] | None, ...] | None,
        on_token: Callable[[int], None] | None,
        trace: TraceDetail,
    ) -> tuple[int, _Traced]:
        """Fills `sequences`, and returns their length and the traced spans.

        `options` has bs_generation's fields, and `steps` the fewest and the most new tokens.
        """

    def generate_batch(
        self,
        prompts: tuple[NDArray[np.int64], NDArray[np.int64]],
        options: dict[str, Any],
        steps: tuple[NDArray[np.int32], NDArray[np.int32]],
        decoder_start: int,
        bounds: tuple[int, int],
        on_result: Callable[[int, list[list[int]]], None],
        trace: TraceDetail,
    ) -> _Traced:
        """See bs_ragged_prompts. `prompts` is all the ids, and where each prompt starts."""

    def update(
        self,
        op: str,
        settings: dict[str, float],
        max_norm: float,
        weight_decay: NDArray[np.float64],
        steps: NDArray[np.int64],
        param_buffers: tuple[int, int],
        trace: TraceDetail,
        decay_rate: float = ...,
        relative_step: bool = ...,
        warmup_init: bool = ...,
    ) -> tuple[float, _Traced]:
        """Returns the gradient norm. If it is finite, also updates and adds 1 to steps[0]."""

@final
class Scope(Generic[_T]):
    """Enters by running a generator to its one `yield`, and exits by running it to its end."""

    def __new__(cls, generator: Iterator[_T]) -> Scope[_T]: ...
    def __enter__(self) -> _T: ...
    def __exit__(self, *exception: object) -> bool | None: ...
