"""A model before it is on any device: its config, its graph, and where each weight comes from."""

import dataclasses
import fnmatch
import math
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

from .. import _core
from .._io import bitsandbytes_tensors
from .._io.repository import Repository
from .._io.stored import Stored
from .._util import limits
from .._util.arguments import listing
from ..errors import CheckpointError, warn
from . import experts, quantization_config
from .base import Base
from .family import Family

# A model can lack thousands of tensors, and the first few show why.
_MOST_LISTED = 6

_Report = Callable[[str], None]


@dataclasses.dataclass(frozen=True)
class Adapter:
    """One projection's LoRA adapter."""

    rank: int
    scale: float
    dropout: float


_NO_ADAPTER = Adapter(0, 0.0, 0.0)


@dataclasses.dataclass(frozen=True)
class BuildOptions:
    """How a model is computed and trained, beyond what its config says."""

    dtype: str = "float32"
    # The type of each quantized weight, and whether new scales are rounded as double quantization
    # rounds them. A quantized weight is never trained, but is `frozen` only if the user froze it.
    quantized: Mapping[str, str] = dataclasses.field(default_factory=dict)
    rounds_scales: bool = False
    frozen: frozenset[str] = frozenset()
    # Keyed by the name of the adapted weight.
    adapters: Mapping[str, Adapter] = dataclasses.field(default_factory=dict)
    # The contents of adapter_config.json, and the base weights that are saved with the adapter.
    adapter_config: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    beside_adapter: frozenset[str] = frozenset()
    # `add_lora` made the adapter, so the model is meant to be trained.
    has_new_adapter: bool = False
    # The ids whose rows the adapter trains, by the name of an embedding or a head.
    trained_tokens: Mapping[str, range] = dataclasses.field(default_factory=dict)
    # If the vocabulary was resized, how many of its tokens are still the base model's.
    kept_tokens: int | None = None
    # Names that the model's files tie, but that `modules_to_save` gave weights of their own.
    untied: frozenset[str] = frozenset()
    recomputes: bool = False
    # Any of "optimizer" and "weights".
    offload: frozenset[str] = frozenset()
    # See bs_graph_options.
    half_precision_residual: bool = False
    data_parallel: int = 1
    zero: int = 0
    shards_whole: bool = False
    tensor_parallel: int = 1

    def tunings(self) -> dict[str, tuple[bool, str | None, int, float, float, int, int]]:
        fixed, found = {*self.frozen, *self.quantized}, {}
        for name in (*fixed, *self.adapters, *self.trained_tokens):
            a, ids = self.adapters.get(name, _NO_ADAPTER), self.trained_tokens.get(name, range(0))
            lora = a.rank, a.scale, a.dropout
            found[name] = name in fixed, self.quantized.get(name), *lora, ids.start, len(ids)
        return found


class ModelDefinition:
    """A model's family, build options, graph and weight sources.

    Only `sources`, `unrounded`, `base`, `unchanged` and `build_options.beside_adapter` change in
    place. Any other change needs a new definition.
    """

    def __init__(self, family: Family, tied: Iterable[str], build_options: BuildOptions) -> None:
        self.family, self.build_options = family, build_options
        # Maps each tied name to the name of the weight that it is tied to.
        self._all_ties = dict.fromkeys(tied, family.embedding) | family.bias_ties
        self.ties = {
            name: to for name, to in self._all_ties.items() if name not in build_options.untied
        }
        self.graph = _core.Graph(
            family.core_model,
            self.ties,
            build_options.tunings(),
            build_options.dtype,
            build_options.recomputes,
            build_options.half_precision_residual,
            "optimizer" in build_options.offload,
            "weights" in build_options.offload,
            build_options.data_parallel,
            build_options.zero,
            build_options.shards_whole,
            build_options.tensor_parallel,
        )
        weights = self.graph.weights()
        # The graph's weights, in order, with the shapes that checkpoints give them.
        self.shapes = {
            name: shape[::-1] if family.is_transposed(name) else shape for name, shape, _ in weights
        }
        if (count := sum(map(math.prod, self.shapes.values()))) > limits.PARAMETERS:
            raise CheckpointError(
                f"the model would have {count:,} parameters; the most is {limits.PARAMETERS:,}"
            )
        self.numbers = {name: number for number, name in enumerate(self.shapes)}
        self.uses = {name: use for name, _, use in weights}
        untrained = {*build_options.frozen, *build_options.quantized, *family.buffers}
        self.trained = [name for name in self.shapes if name not in untrained]
        # The weights that have yet to be written to the devices.
        self.sources: dict[str, Stored] = {}
        # The sources of weights that were rounded to half precision, kept for their master weights.
        self.unrounded: dict[str, Stored] = {}
        # Tensors that the model does not use, but that a saved model must have.
        self.carried: Mapping[str, Stored] = {}
        # The weights of a classifier that the model's files lacked.
        self.drawn: frozenset[str] = frozenset()
        # The files that the model came from, and the weights on the devices that still equal them.
        self.base: Base | None = None
        self.unchanged: set[str] = set()

    def dtype_of(self, name: str) -> str:
        floats = "float32" if self.uses[name] == "other" else self.build_options.dtype
        return self.build_options.quantized.get(name, floats)

    def matching(self, pattern: str) -> set[str]:
        """The weights whose names, or whose modules' names, match a glob. Tied names count too."""
        names = {name: name for name in self.shapes} | self.ties
        found = [*fnmatch.filter(names, pattern), *fnmatch.filter(names, f"{pattern}.*")]
        return {names[name] for name in found}

    def matrix_shape(self, name: str) -> tuple[int, int]:
        """A large weight's rows and width in the core, where a row is one output of one expert."""
        *rows, width = self.shapes[name][:: -1 if self.family.is_transposed(name) else 1]
        return math.prod(rows), width

    def draw(self, name: str, seed: int) -> Stored:
        return self.family.draw(name, self.shapes[name], (seed, self.numbers[name]))

    def changed(self, family: Family | None = None, **build_options: Any) -> "ModelDefinition":
        """A copy with changes. The caller adds `sources` for weights that are new or resized."""
        new = ModelDefinition(
            family or self.family,
            self._all_ties,
            dataclasses.replace(self.build_options, **build_options),
        )
        kept = {name for name, shape in new.shapes.items() if self.shapes.get(name) == shape}
        new.sources = {name: source for name, source in self.sources.items() if name in kept}
        new.unrounded = {name: source for name, source in self.unrounded.items() if name in kept}
        new.carried, new.drawn = self.carried, self.drawn
        new.base, new.unchanged = self.base, self.unchanged & kept
        return new

    def updated(self, **build_options: Any) -> "ModelDefinition":
        """Like `changed`, but returns this definition if it has these build options already."""
        is_same = all(
            getattr(self.build_options, key) == value for key, value in build_options.items()
        )
        return self if is_same else self.changed(**build_options)

    def holds_base(self, name: str) -> bool:
        """Whether a weight has the base's values, or will have once the model is placed."""
        if name in self.sources:
            return self.base is not None and self.base.gave(name, self.sources[name])
        return name in self.unchanged

    def adopt(self, base: Base, sources: Mapping[str, Stored]) -> None:
        """Records that the devices hold these weights of `base`, and no others."""
        self.unchanged = set()  # so that Ctrl-C cannot pair the old names with the new base
        self.base = base
        self.unchanged = set(sources)
        self._keep_unrounded(sources)

    def _keep_unrounded(self, sources: Mapping[str, Stored]) -> None:
        for name, source in sources.items():
            self.unrounded.pop(name, None)
            if source.lasts and self.dtype_of(name) in {"float16", "bfloat16"} - {source.dtype}:
                self.unrounded[name] = source

    def note_written(self) -> None:
        self.unchanged.update(filter(self.holds_base, list(self.sources)))
        self._keep_unrounded(self.sources)
        self.sources = {}


def own_dtype(family: Family, tensors: Iterable[Stored] = ()) -> str:
    """The dtype that the config names, or else the dtype of the first stored matrix."""
    matrices = (each.dtype for each in tensors if len(each.shape) == 2 and "float" in each.dtype)
    named = family.config.get("dtype") or family.config.get("torch_dtype") or next(matrices, "")
    name = str(named).removeprefix("torch.")
    return name if name in ("bfloat16", "float16") else "float32"


def fresh(family: Family, seed: int, dtype: str) -> ModelDefinition:
    definition = ModelDefinition(family, family.default_ties(), BuildOptions(dtype))
    definition.sources = {name: definition.draw(name, seed) for name in definition.shapes}
    return definition


def _is_weight(tensor: Stored) -> bool:
    return "float" in tensor.dtype and len(tensor.shape) > 0


def _is_embedding(tensor: Stored) -> bool:
    return _is_weight(tensor) and len(tensor.shape) == 2 and all(tensor.shape)


def _check_head(family: Family, stored: Collection[str], origin: str, report: _Report) -> None:
    """An untied model must store both a head and an embedding. Tying silently would change it."""
    head = family.head_weight
    if not family.has_own_head or not stored or (head in stored and len(stored) > 1):
        return
    absent = family.embedding if head in stored else head
    problem = (
        f"the config suggests a separate head ({family.untied_by}), but {origin} has no {absent}"
    )
    if absent != head and family.config.get("tie_word_embeddings") is False:
        raise CheckpointError(f"{problem}: it is incomplete")
    report(
        f"{problem}; the head and the embedding are tied instead. If the model has its own head, "
        f"load a checkpoint that holds both. If the two are meant to be tied, store the same "
        f"values as {absent} to end this warning"
    )


def _find_ties(
    family: Family, tensors: dict[str, Stored], origin: str, report: _Report
) -> list[str]:
    """The names that are not stored, or are stored with the embedding's values.

    The embedding may be stored under any of its names, and is added to `tensors` under its own.
    """
    if family.trusts_config_on_ties and family.has_own_head:
        return []
    stored = [name for name in (family.embedding, *family.tied_names) if name in tensors]
    _check_head(family, stored, origin, report)
    if not stored or not all(_is_embedding(tensors[name]) for name in stored):
        return [name for name in family.tied_names if name not in stored]
    embedding = tensors[family.embedding] = tensors[stored[0]]
    return [
        name
        for name in family.tied_names
        if name not in stored[1:] or tensors[name].equals(embedding)
    ]


def check_shapes(
    expected: Mapping[str, tuple[int, ...]], tensors: Mapping[str, Stored], complaint: str
) -> None:
    """Raises one error, which opens with `complaint`, for all missing or wrong tensors."""
    missing = [name for name in expected if name not in tensors]
    problems = [f"{len(missing)} missing: {listing(missing, _MOST_LISTED)}"] if missing else []
    wrong = [
        f"{name} is {tensors[name].dtype} {list(tensors[name].shape)}, not float {list(shape)}"
        for name, shape in expected.items()
        if name in tensors and (tensors[name].shape != shape or not _is_weight(tensors[name]))
    ]
    if wrong:
        problems.append(f"{len(wrong)} of the wrong shape or type: {listing(wrong, _MOST_LISTED)}")
    if problems:
        raise CheckpointError(". ".join([complaint, *problems]))


def _join_experts(definition: ModelDefinition, tensors: dict[str, Stored], complaint: str) -> None:
    separate = experts.find_separate(definition.family, definition.shapes, tensors)
    shapes = {part: shape for parts in separate.values() for part, shape in parts.items()}
    check_shapes(shapes, tensors, complaint)
    for name, parts in separate.items():
        tensors[name] = experts.stack(
            [tensors.pop(part) for part in parts], definition.shapes[name]
        )


def _describe_prefix(
    definition: ModelDefinition, stored: Collection[str], found: Collection[str]
) -> str:
    """Names the cause if a missing weight is stored, but as part of some larger module."""
    layers = (name for name, use in definition.uses.items() if use == "projection")
    if (wanted := next(layers, None)) is None or wanted in found:
        return ""
    longer = next((name for name in stored if name.endswith(f".{wanted}")), None)
    prefix = longer and longer.removesuffix(wanted)
    return f", since its names start with {prefix!r}; remove that from each" if prefix else ""


def _fresh_names(
    definition: ModelDefinition, stored: Collection[str], origin: str, report: _Report
) -> list[str]:
    """The buffers that are not stored, and the weights of a classifier's missing modules."""
    family = definition.family
    names = [name for name in family.buffers if name not in stored]
    missing = []
    for module in family.head_modules if family.classifies else ():
        own = [name for name in definition.shapes if name.rpartition(".")[0] == module]
        if not any(name in stored for name in own):
            missing.append(module)
            names += own
    if missing:
        what = "classifier" if missing[-1] == family.head_modules[-1] else listing(missing)
        report(f"{origin} has no {what}, so it starts from random weights and must be trained")
    return names


def from_tensors(
    family: Family, stored: Mapping[str, Stored], origin: str, dtype: str, report: _Report = warn
) -> ModelDefinition:
    """`origin` says where the tensors came from, for messages. `report` takes the warnings."""
    quantization_config.refuse_foreign_tensors(stored, origin)
    joined = bitsandbytes_tensors.join(stored, origin)
    tensors = {family.full_name(name): tensor for name, tensor in joined.items()}
    for name, tensor in tensors.items():
        if tensor.packed and family.is_transposed(name):  # bitsandbytes has undone that
            tensors[name] = tensor.transposed()
    if bias := next((tensors[name] for name in family.bias_names if name in tensors), None):
        tensors |= dict.fromkeys(family.bias_names, bias)
    definition = ModelDefinition(
        family, _find_ties(family, tensors, origin, report), BuildOptions(dtype)
    )
    fresh_names = _fresh_names(definition, tensors, origin, report)
    tensors |= {name: definition.draw(name, seed=0) for name in fresh_names}
    complaint = f"{origin} does not have the weights that the config needs"
    complaint += _describe_prefix(definition, joined, tensors)
    _join_experts(definition, tensors, complaint)
    check_shapes(definition.shapes, tensors, complaint)

    definition.sources = {name: tensors[name] for name in definition.shapes}
    definition.drawn = frozenset(fresh_names).difference(family.buffers)
    definition.carried = {
        name: tensor
        for name, tensor in tensors.items()
        if family.is_carried(name) and _is_weight(tensor)
    }
    known = {*definition.shapes, *definition.ties, *definition.carried, family.embedding}
    if unused := [name for name in tensors if name not in known and not family.is_junk(name)]:
        report(f"{origin} holds tensors that the config has no use for: {listing(unused)}")
    return definition


def note_base(definition: ModelDefinition, repository: Repository) -> None:
    """Records that a new definition's weights come from `repository`, unless they were made up."""
    read = {
        name: source
        for name, source in definition.sources.items()
        if source.lasts and name not in definition.drawn
    }
    definition.base = Base(repository, definition.family, read)
