"""The calls into which the fault sweeps inject faults, and what must hold after each fault."""

import contextlib
import dataclasses
import functools
import io
import shutil
import warnings
from collections.abc import Callable

import numpy as np

import blockspread as bs
from support import injection, models, tuning

_SIZES = {"vocab_size": 11, "d_model": 8, "d_kv": 4, "num_heads": 2, "d_ff": 8}
CONFIG = models.config(**_SIZES, num_layers=1, num_decoder_layers=1)
BATCH = models.batch((3, 2), (2, 3), vocab_size=11)
PROMPTS = {"input_ids": BATCH["input_ids"], "max_new_tokens": 2, "eos_token_id": []}

_LAYERS = {"vocab_size": 11, "hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 2}
_LAYERS |= {"num_attention_heads": 2, "max_position_embeddings": 16, "initializer_range": 0.3}
_DECODER = {**_LAYERS, "num_key_value_heads": 2, "attention_dropout": 0.1}
_LLAMA = {**_DECODER, "model_type": "llama", "tie_word_embeddings": True}
_MIXTRAL = {**_DECODER, "model_type": "mixtral", "num_local_experts": 3, "sliding_window": 3}
_BERT = {**_LAYERS, "model_type": "bert", "architectures": ["BertForSequenceClassification"]}
_TEXTS = {"input_ids": np.array([[3, 4, 5], [6, 7, 8]])}
_TEXTS["labels"] = _TEXTS["input_ids"]


@dataclasses.dataclass(frozen=True)
class _Model:
    config: dict
    batch: dict
    lora: dict
    quantize: str | None = None


_Q = {"target_modules": ["q_proj"]}
_MODELS = {
    "t5": _Model(CONFIG, BATCH, {"target_modules": ["q"]}),
    "llama": _Model(_LLAMA, _TEXTS, _Q),
    "nf4": _Model(_LLAMA, _TEXTS, _Q, "nf4"),
    "mixtral": _Model(
        {**_MIXTRAL, "output_router_logits": True},  # which adds the balancing pass
        _TEXTS,
        {**_Q, "target_parameters": ["experts.down_proj"]},
    ),
    "bert": _Model(_BERT, {**_TEXTS, "labels": [0, 1]}, {"target_modules": ["query"]}),
}
_OPTIMIZERS = {
    "adamw": functools.partial(bs.AdamW, lr=0.05, eps=1e-3, max_grad_norm=1.0),
    "sgd": functools.partial(bs.SGD, lr=0.05, momentum=0.5),
    "adafactor": functools.partial(bs.Adafactor, beta1=0.5, eps=(1e-6, 1e-3)),
}

# With two stages, the embedding has a copy on each device, and generation uses two row groups.
_TWO_STAGES = {"device_map": {"encoder": 0, "decoder": 1, "decoder.embed_tokens": 0, "lm_head": 1}}
_CPUS = {"devices": ["cpu", "cpu"], "device_map": "even"}
_GPUS = {"devices": [0, 1], "device_map": "even"}
# The options of `spread_on_devices`, and the model, its dtype and its optimizer.
LAYOUTS = {
    "cpu": {"devices": ["cpu"]},
    "cpus": {"devices": ["cpu", "cpu"], **_TWO_STAGES},
    "gpus": {"devices": [0, 1], **_TWO_STAGES},
    "nccl": {"devices": [0, 1], "transport": "nccl", **_TWO_STAGES},
    "offloaded": {
        "devices": [0, 1],
        "dtype": "bfloat16",
        "transport": "host",
        "offload": "optimizer",
        **_TWO_STAGES,
    },
    "decoder on cpus": {"model": "llama", **_CPUS},
    "experts on cpus": {"model": "mixtral", "optimizer": "adafactor", **_CPUS},
    "classifier on cpus": {"model": "bert", "optimizer": "sgd", **_CPUS},
    "quantized on cpus": {"model": "nf4", **_CPUS},
    "quantizing on cpus": {"model": "llama", "quantize": "int8", **_CPUS},
    "a group of cpus": {"model": "llama", "devices": ["cpu", "cpu"], "tensor_parallel": 2},
    "decoder on gpus": {"model": "llama", **_GPUS},
    "experts on gpus": {"model": "mixtral", **_GPUS},
    "quantized on gpus": {"model": "nf4", **_GPUS},
}


class Scenario:
    """A model and its optimizer, after the methods named in `calls` have been run in order."""

    def __init__(self, folder, layout, calls):
        self._options = dict(LAYOUTS[layout])
        name = self._options.pop("model", "t5")
        self._kind, self.folder = _MODELS[name], folder / name
        self._dtype = self._options.pop("dtype", "float32")
        self._make_optimizer = _OPTIMIZERS[self._options.pop("optimizer", "adamw")]
        self.model = self.optimizer = None
        if not self.folder.exists():
            self._prepare(folder, name)
        for call in calls:
            getattr(self, call)()

    def _prepare(self, root, model):
        """Writes the model, and the checkpoints and the adapter that the scenarios load."""
        bs.init(self._kind.config, quantize=self._kind.quantize).save_pretrained(self._at("source"))
        tuning.write_tokenizer(self._at("source"), tuning.VOCABULARY[:11])
        layout = next(key for key, each in LAYOUTS.items() if each.get("model", "t5") == model)
        for name, calls in {"checkpoint": _TRAINED, "adapted": _ADAPTED}.items():
            scenario = Scenario(root, layout, (*calls, "step"))
            bs.save_checkpoint(self._at(name), scenario.model, scenario.optimizer)
        scenario.resize()
        scenario.model.save_adapter(self._at("adapter"))

    def _at(self, name):
        return self.folder / name

    def load(self):
        self.model = bs.load(self._at("source"), dtype=self._dtype).train(seed=1)

    def init(self):
        self.model = bs.init(self._kind.config, quantize=self._kind.quantize).train(seed=1)

    def open_adapter(self):
        self.model = bs.load(self._at("adapter")).train(seed=1)

    def open_checkpoint(self):
        self.model = bs.load(self._at("adapted")).train(seed=1)

    def plan(self):
        options = {**self._options, "max_memory": "1GiB", "workload": bs.Workload(2, 3)}
        return len(bs.plan(self._at("source"), **options).to_dict())

    def spread(self):
        # A second call cannot quantize, and has no need to.
        options = self._options | ({"quantize": None} if self.model._state.placed else {})
        bs.spread_on_devices(self.model, **options)

    # An adapter's or a checkpoint's weights are read only when the model is spread.
    spread_adapter = spread_checkpoint = spread

    def move(self):
        changes = {"device_map": "sequential", "tensor_parallel": 1}
        self.model.spread_on_devices(**self._options | changes)

    def forward(self):
        self._logits = self.model(**self._kind.batch, micro_batches=2).logits
        return self._logits

    def read(self):
        return self._logits.numpy()

    def use_tensors(self):
        moved = bs.transfer(self._logits, "cpu").to("cpu")
        rows, labels = np.from_dlpack(moved)[0], np.arange(moved.shape[1])
        loss, gradient = bs.cross_entropy(rows, labels, return_grad=True)
        fused = bs.linear_cross_entropy(rows, rows, labels)
        return np.hstack([loss.item(), float(fused), *np.asarray(gradient), moved.tolist()[0][0]])

    def inspect(self):
        model = self.model
        sizes = [model.state_dict(), model.grads(), model.peak_bytes(), bs.get_block_list(model)]
        sizes += [model.norm_and_bias_names(), bs.devices()]
        return [*map(len, sizes), model.num_parameters()]

    def score(self):
        return self.model.score([[3, 4], [5]], [[6], [7, 8]])

    def disable_adapter(self):
        with self.model.disable_adapter():
            return bs.forward(self.model, **self._kind.batch).logits

    def forward_backward(self):
        return bs.forward_backward(self.model, **self._kind.batch, micro_batches=2).loss

    def explain(self):
        """Returns the schedule alone, since a step that is short of memory keeps other values."""
        text = self.model.explain(**self._kind.batch, micro_batches=2, schedule="1f1b")
        return text.split("\n# ")[-2].partition("\n")[2].encode()

    def make_optimizer(self):
        if self.model.quantization:
            self.add_lora()
        self.optimizer = self._make_optimizer(self.model)

    def step(self):
        with bs.trace():
            return self.optimizer.step()

    def trace_ops(self):
        with bs.trace(ops=True) as trace:
            self.generate()
        trace.save(self._at("trace.json"))
        return len(trace.by_op)

    def zero_grad(self):
        self.optimizer.zero_grad()

    def generate(self):
        return self.model.generate(**PROMPTS, num_beams=2)

    def generate_in_chunks(self):
        long = {"input_ids": np.arange(14).reshape(2, 7) % 8 + 3, "prefill_chunk_size": 3}
        return self.model.generate(**PROMPTS | long)

    def generate_text(self):
        tokenizer, text = self._tokenizer, io.StringIO()
        options = {"stop_strings": "nine one", "tokenizer": tokenizer, "max_new_tokens": 3}
        streamer = bs.TextStreamer(tokenizer, file=text)
        self.model.generate(**tokenizer("one two"), **options, streamer=streamer)
        return text.getvalue().encode()

    def load_tokenizer(self):
        self._tokenizer = bs.load_tokenizer(self._at("source"))

    def generate_batch(self):
        settings = {"max_new_tokens": [2, 1, 2], "max_rows": 2, "eos_token_id": []}
        return np.hstack(self.model.generate_batch([[3, 4], [5], [6, 7]], **settings, num_beams=2))

    def freeze_embeds(self):
        bs.freeze_embeds(self.model)

    def freeze(self):
        self.model.freeze("*norm*")

    def unfreeze(self):
        self.model.unfreeze()

    def recompute(self):
        self.model.gradient_checkpointing_enable()

    def stop_recomputing(self):
        self.model.gradient_checkpointing_disable()

    def resize(self):
        self.model.resize_token_embeddings(13)

    # Over an adapter, the new tokens get an adapter of their own.
    add_tokens = resize

    def add_lora(self):
        if not self.model.has_adapter:
            self.model.add_lora(r=2, **self._kind.lora)

    def load_adapter(self):
        self.model.load_adapter(self._at("adapter"))

    def merge_adapter(self):
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "merging must quantize")
            self.model.merge_adapter()

    def save_adapter(self):
        self.model.save_adapter(self._at("saved"))

    def save_pretrained(self):
        self.model.save_pretrained(self._at("saved"))

    # Without an adapter to merge, quantized weights are saved as they are.
    save_base = save_pretrained

    def save_checkpoint(self):
        bs.save_checkpoint(self._at("saved"), self.model, self.optimizer)

    # It names its base, and so is of version 3.
    save_adapted_checkpoint = save_checkpoint

    def load_checkpoint(self):
        bs.load_checkpoint(self._at("checkpoint"), self.model, self.optimizer)

    def load_adapted_checkpoint(self):
        bs.load_checkpoint(self._at("adapted"), self.model, self.optimizer)

    def numbers(self):
        """The weights, gradients and step count. A part that the model refuses to give is None."""
        if self.model is None or self.model._state.placed is None:
            return {}
        return {
            "weights": _unless_refused(self.model.state_dict, "stopped half way"),
            "gradients": _unless_refused(self.model.grads, "only part of a batch"),
            "steps": self.optimizer.steps if self.optimizer else 0,
        }

    def masks_drawn(self):
        return self.model and self.model._state.dropout.steps

    def saved(self):
        return {path.name: path.read_bytes() for path in (self.folder / "saved").glob("*")}

    def carry_on(self):
        """Runs one more update, whose result depends on the optimizer's and dropout's state."""
        if self.optimizer and self.model._state.definition.trained:
            self.forward_backward()
            self.step()
        return self.numbers()


def _unless_refused(read, reason):
    try:
        return read()
    except ValueError as error:
        if reason not in str(error):
            raise
        return None


def is_close(found, expected, tolerance=1e-5):
    """Compares nested results. A step that is short of memory may round differently."""
    if isinstance(found, dict) and isinstance(expected, dict):
        return found.keys() == expected.keys() and all(
            is_close(found[key], expected[key], tolerance) for key in found
        )
    if found is None or expected is None or isinstance(found, bytes):
        return type(found) is type(expected) and found == expected
    if np.array_equal(found, expected):  # the usual case, and much faster
        return True
    is_alike = np.shape(found) == np.shape(expected)
    return is_alike and np.allclose(found, expected, rtol=tolerance, atol=tolerance)


_PLACED = ("load", "spread")
_STEPPED = ("make_optimizer", "forward_backward", "step", "zero_grad", "forward_backward")
_TRAINED, _ADAPTED = (*_PLACED, *_STEPPED), (*_PLACED, "add_lora", *_STEPPED)
_DRAWING = ("forward", "disable_adapter")
# Each call under test, with the calls that must precede it.
CALLS = {
    "load": (),
    "init": (),
    "open_adapter": (),
    "open_checkpoint": (),
    "load_tokenizer": (),
    "plan": (),
    "spread": ("load",),
    "spread_adapter": ("open_adapter",),
    "spread_checkpoint": ("open_checkpoint",),
    "forward": _PLACED,
    "read": (*_PLACED, "forward"),
    "use_tensors": (*_PLACED, "forward"),
    "inspect": (*_PLACED, "forward_backward"),
    "score": _PLACED,
    "disable_adapter": _ADAPTED,
    "forward_backward": (*_PLACED, "forward_backward"),
    "explain": _PLACED,
    "make_optimizer": _PLACED,
    "zero_grad": (*_PLACED, *_STEPPED[:2]),
    "step": (*_PLACED, *_STEPPED[:2]),
    "generate": _PLACED,
    "generate_in_chunks": _PLACED,
    "generate_text": (*_PLACED, "load_tokenizer"),
    "generate_batch": _PLACED,
    "trace_ops": _PLACED,
    "move": _TRAINED,
    "freeze": _TRAINED,
    "freeze_embeds": _TRAINED,
    "unfreeze": (*_PLACED, "freeze", *_STEPPED),
    "recompute": _TRAINED,
    "stop_recomputing": (*_PLACED, "recompute", *_STEPPED),
    "resize": _TRAINED,
    "add_tokens": _ADAPTED,
    "add_lora": _TRAINED,
    "load_adapter": _TRAINED,
    "save_adapter": (*_PLACED, "add_lora", "add_tokens", *_STEPPED),
    "save_base": _PLACED,
    "save_adapted_checkpoint": _ADAPTED,
    "merge_adapter": _ADAPTED,
    "save_pretrained": _ADAPTED,
    "save_checkpoint": _TRAINED,
    "load_checkpoint": (*_PLACED, "make_optimizer"),
    "load_adapted_checkpoint": _TRAINED,
}


def _calls_before(layout, call):
    """A group of devices cannot train, and a quantized model trains only an adapter."""
    options, calls = LAYOUTS[layout], CALLS[call]
    is_quantized = options.get("model") == "nf4" or "quantize" in options
    if "tensor_parallel" in options or (is_quantized and call in ("add_lora", "load_adapter")):
        return tuple(each for each in calls if each not in _STEPPED)
    if is_quantized and call == "forward_backward":
        return (*_PLACED, "add_lora", call)
    return calls


@dataclasses.dataclass
class Sweep:
    """Injects a fault into a call at one injection point after another, in fresh scenarios."""

    folder: object
    simulator: object
    layout: str
    call: str
    fault: Callable
    errors: tuple
    # Whether the fault may leave a half-updated model, which is unusable until it is restored.
    may_tear: bool
    # How many runs have met the fault and still given the right answer.
    survived: int = 0

    def run(self, sample, thorough=None, last=False):
        """Returns how many runs raised. With `last`, samples only the final injection points."""
        self._calls = _calls_before(self.layout, self.call)
        with injection.hooked():
            points = self._record_expected()
            held, raised = injection.holdings(self.simulator), 0
            assert points
            spaced = injection.choose(points, sample, f"{self.layout} {self.call}", thorough)
            for after in points[-sample:] if last else spaced:
                try:
                    raised += self._inject(after)
                    assert (left := injection.holdings(self.simulator)) == held, (left, held)
                    violations = self.simulator and self.simulator.take_violations()
                    assert not violations, violations
                except BaseException as error:
                    raise AssertionError(f"at injection point {after} of {len(points)}") from error
        return raised

    @contextlib.contextmanager
    def _scenario(self):
        scenario = Scenario(self.folder, self.layout, self._calls)
        shutil.rmtree(scenario.folder / "saved", ignore_errors=True)
        try:
            yield scenario
        finally:
            if scenario.model:
                scenario.model.close()

    def _record_expected(self):
        """Records the results of the call without a fault, and returns its injection points."""
        with self._scenario() as scenario:
            self._before, self._masks_drawn = scenario.numbers(), scenario.masks_drawn()
            if scenario.optimizer:
                bs.save_checkpoint(self.folder / "before", scenario.model, scenario.optimizer)
            result = getattr(scenario, self.call)()
            self._result = result.numpy() if isinstance(result, bs.Tensor) else result
            self._after, self._saved = scenario.numbers(), scenario.saved()
            self._later = scenario.carry_on()
        # Count on a second run, after the process has done its one-time initialization.
        with self._scenario() as scenario, self.fault(-1) as tally:
            getattr(scenario, self.call)()
        return tally.points

    def _inject(self, after):
        with self._scenario() as scenario:
            error, call = None, getattr(scenario, self.call)
            try:
                with self.fault(after) as tally:
                    result = call()
            except self.errors as caught:
                error = caught  # as a notebook does, keep it and its frames
                assert tally.injected
                assert not (scenario.model and scenario.model._state._lock._is_owned())
                assert isinstance(error, KeyboardInterrupt) or len(str(error)) > 20
                result = call() if self._recover(scenario, error) else self._result
            assert is_close(result, self._result)
            assert is_close(scenario.numbers(), self._after)
            assert scenario.saved() == self._saved
            assert is_close(scenario.carry_on(), self._later)
        self.survived += tally.injected and error is None
        return error is not None

    def _recover(self, scenario, error):
        """Follows the error's advice. Returns whether the call must be repeated."""
        found = scenario.numbers()
        was_late = isinstance(error, KeyboardInterrupt) or "the update was made" in str(error)
        if was_late and is_close(found, self._after) and not is_close(found, self._before):
            return False
        if was_late and self.call in _DRAWING and scenario.masks_drawn() > self._masks_drawn:
            return False  # the call completed, and a second one would draw new masks
        if found and found["weights"] is None:
            assert self.may_tear
            _assert_is_refused(scenario)
            bs.load_checkpoint(self.folder / "before", scenario.model, scenario.optimizer)
            found = scenario.numbers() | {"gradients": None}
        if found and found["gradients"] is None:
            self._run_the_batch_again(scenario)
        if self.call == "merge_adapter":  # it may stop between any two weights
            return True
        # The first update creates master weights, which have more digits than bfloat16.
        refines = self.layout == "offloaded" and self.call == "step"
        assert is_close(scenario.numbers(), self._before, 2**-8 if refines else 1e-5)
        return True

    def _run_the_batch_again(self, scenario):
        scenario.model.zero_grad()
        if batches := self._calls.count("forward_backward"):
            assert scenario.model._state.dropout.steps == batches
            scenario.model._state.dropout.steps -= 1
            scenario.forward_backward()


def _assert_is_refused(scenario):
    calls = (
        scenario.forward,
        scenario.forward_backward,
        scenario.generate,
        scenario.save_checkpoint,
    )
    for call in calls:
        assert _unless_refused(lambda call=call: [call()], "stopped half way") is None
