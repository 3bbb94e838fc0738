"""FSDP on XLA devices such as TPUs, through torch-xla's SPMD mode, for a model of any architecture.

Under SPMD, FSDP is only a set of annotations. Each weight is sharded along its longest axis and
each block's output along the batch axis, and the compiler derives the collectives from those. An
annotation never changes a value. torch-xla is imported at first use.
"""

import contextlib
import functools
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn

from .._util.arguments import suggestion
from . import _blocks
from ._nested import tensors_in

# For each axis of a tensor, the mesh axis that it is sharded over, or None.
PartitionSpec = tuple[str | None, ...]


def _spec(shape: torch.Size, axis: int) -> PartitionSpec:
    return tuple("fsdp" if each == axis else None for each in range(len(shape)))


def output_specs(output: Any) -> list[tuple[torch.Tensor, PartitionSpec]]:
    """The tensors that have a batch axis. A first axis of length 1 is broadcast over the batch."""
    batched = (each for each in tensors_in(output) if each.ndim and len(each) > 1)
    return [(each, _spec(each.shape, 0)) for each in batched]


def weight_specs(model: nn.Module) -> list[tuple[torch.Tensor, PartitionSpec]]:
    weights = (each for each in model.parameters() if each.ndim)
    return [(each, _spec(each.shape, each.shape.index(max(each.shape)))) for each in weights]


def _mark(specs: list[tuple[torch.Tensor, PartitionSpec]], mesh: Any) -> None:
    """Annotates the tensors, except for those that are on the host or are sharded already."""
    import torch_xla
    from torch_xla.distributed import spmd

    for tensor, spec in specs:
        if tensor.is_xla and torch_xla._XLAC._get_xla_sharding_spec(tensor) in ("", "{replicated}"):
            spmd.mark_sharding(tensor, mesh, spec)


def shard_output(output: Any, mesh: Any) -> None:
    """Shards every tensor of a module's output along its first axis, over the mesh's `fsdp` axis.

    `output` is a tensor, or a `ModelOutput`, tuple, list, dict or dataclass, nested in any way.
    Scalars, `None` and tensors with a first axis of length 1 are passed over.

    >>> SpmdFullyShardedDataParallel(model, mesh=mesh, shard_output=bs.torch.shard_output)
    """
    if "fsdp" not in mesh.axis_names:
        raise ValueError(f"the mesh needs an axis named 'fsdp', but has {mesh.axis_names}")
    _mark(output_specs(output), mesh)


def blocks_to_wrap(model: nn.Module, fsdp_config: Mapping[str, Any]) -> list[nn.Module]:
    """The submodules that `fsdp_config` selects, or else those of `bs.get_block_list`."""
    if fsdp_config.get("min_num_params"):
        return _blocks_by_size(model, fsdp_config["min_num_params"])
    if class_names := fsdp_config.get("transformer_layer_cls_to_wrap"):
        return _blocks_by_class(model, class_names)
    return [model.get_submodule(name) for block in _blocks.find(model) for name in block if name]


def _blocks_by_class(model: nn.Module, class_names: list[str]) -> list[nn.Module]:
    submodules = [each for each in model.modules() if each is not model]
    known = {type(each).__name__ for each in submodules}
    for name in class_names:
        if name not in known:
            raise ValueError(
                f"transformer_layer_cls_to_wrap has {name!r}, which is not the class of any of "
                f"this model's layers.{suggestion(name, known)} Leave the setting out to have the "
                "blocks found."
            )
    return [each for each in submodules if type(each).__name__ in class_names]


def _blocks_by_size(model: nn.Module, min_num_params: int) -> list[nn.Module]:
    from torch_xla.distributed.fsdp import wrap

    blocks = []

    def collect(module: nn.Module) -> nn.Module:
        blocks.append(module)
        return module

    policy = functools.partial(wrap.size_based_auto_wrap_policy, min_num_params=min_num_params)
    wrap.recursive_wrap(model, policy, collect, set(), set(), only_wrap_children=True)
    return list(dict.fromkeys(blocks))


def move_keeping_ties(model: nn.Module, device: torch.device) -> None:
    """`model.to` alone gives each user of a tied weight its own parameter on an XLA device."""
    first_names: dict[nn.Parameter, str] = {}
    sources = {
        name: first_names.setdefault(parameter, name)
        for name, parameter in model.named_parameters(remove_duplicate=False)
    }
    model.to(device)
    for name, source in sources.items():
        owner, _, attribute = name.rpartition(".")
        setattr(model.get_submodule(owner), attribute, model.get_parameter(source))


def _shard_output_hook(module: nn.Module, args: Any, output: Any) -> None:
    from torch_xla.distributed import spmd

    shard_output(output, spmd.get_global_mesh())


def _shard(model: nn.Module, blocks: list[nn.Module], device: torch.device) -> None:
    """Annotates the model as `SpmdFullyShardedDataParallel` would, and may be called again.

    Hooks take the place of that wrapper, which would put `_orig_module` in the name of every saved
    weight, and would hide the model's class from `Trainer`.
    """
    from torch_xla.distributed import spmd

    for module in model.modules():
        # `from_pretrained` turns the hub's kernels on, and they refuse to work on an XLA device.
        if getattr(module, "use_kernels", False):
            module.use_kernels = False
    move_keeping_ties(model, device)
    _mark(weight_specs(model), spmd.get_global_mesh())
    for module in [model, *blocks]:
        if _shard_output_hook not in module._forward_hooks.values():
            module.register_forward_hook(_shard_output_hook)
            if module is not model:
                spmd.xla_sharding.apply_backward_optimization_barrier(module)


def check_recomputable(block: nn.Module, args: Any, kwargs: dict[str, Any], output: Any) -> None:
    """Refuses a call to which torch-xla's checkpoint would give wrong gradients in silence."""
    from transformers import Cache

    if not torch.is_grad_enabled():
        return
    refusal = f"xla_fsdp_grad_ckpt cannot recompute {type(block).__name__}"
    if any(isinstance(each, Cache) for each in (*args, *kwargs.values())):
        raise ValueError(
            f"{refusal}, which would append to its cache twice. Turn the setting off, or call the "
            "model without a cache and without use_cache=True."
        )
    entries = output if isinstance(output, tuple) else (output,)
    nested = tensors_in([each for each in entries if not isinstance(each, torch.Tensor)])
    if any(each.is_floating_point() for each in nested):
        raise ValueError(
            f"{refusal}, which returns neither a tensor nor a flat tuple. Turn the setting off, or "
            "name other blocks in transformer_layer_cls_to_wrap."
        )


@contextlib.contextmanager
def _checkpointing(model: nn.Module, blocks: list[nn.Module]) -> Iterator[None]:
    from torch_xla.distributed import fsdp

    with contextlib.ExitStack() as undo:
        # A submodule may have a config of its own, as T5's decoder does.
        for config in (getattr(each, "config", None) for each in model.modules()):
            if config is not None and getattr(config, "use_cache", False):
                undo.callback(setattr, config, "use_cache", True)
                config.use_cache = False
        for block in blocks:
            undo.callback(setattr, block, "forward", block.forward)
            fsdp.checkpoint_module(block)
            undo.enter_context(block.register_forward_hook(check_recomputable, with_kwargs=True))
        yield


def _uses_fsdp_v2(args: Any) -> bool:
    return bool(args.fsdp and args.fsdp_config["xla_fsdp_v2"])


class XlaFsdpTrainerMixin:
    """Makes `Trainer` or `Seq2SeqTrainer` work with any model under `xla_fsdp_v2`.

    The model is sharded in place, and keeps its class, its weights' names and its tied weights.
    Without `xla_fsdp_v2` in `fsdp_config`, the mixin changes nothing.

    >>> class TpuTrainer(XlaFsdpTrainerMixin, transformers.Seq2SeqTrainer):
    ...     pass
    >>> TpuTrainer(model=model, args=args, train_dataset=data).train()
    """

    def _wrap_model(
        self: Any, model: nn.Module, training: bool = True, dataloader: Any = None
    ) -> nn.Module:
        trainer: Any = super()
        if not _uses_fsdp_v2(self.args):
            return trainer._wrap_model(model, training, dataloader)
        if training and any(getattr(m, "gradient_checkpointing", False) for m in model.modules()):
            raise ValueError(
                "transformers' gradient checkpointing does not work on XLA devices. Turn it off, "
                "and set xla_fsdp_grad_ckpt in fsdp_config instead."
            )
        self._xla_blocks = blocks_to_wrap(model, self.args.fsdp_config)
        _shard(model, self._xla_blocks, self.args.device)
        return model

    def training_step(self: Any, model: nn.Module, *args: Any, **kwargs: Any) -> torch.Tensor:
        trainer: Any = super()
        recomputes = _uses_fsdp_v2(self.args) and self.args.fsdp_config["xla_fsdp_grad_ckpt"]
        with _checkpointing(model, self._xla_blocks) if recomputes else contextlib.nullcontext():
            return trainer.training_step(model, *args, **kwargs)

    @classmethod
    def get_optimizer_cls_and_kwargs(cls, args: Any, model: Any = None) -> tuple[Any, Any]:
        trainer: Any = super()
        optimizer, options = trainer.get_optimizer_cls_and_kwargs(args, model)
        if _uses_fsdp_v2(args):
            # The default AdamW is a fused kernel, which XLA lacks. Its compiler fuses the update.
            options.pop("fused", None)
        return optimizer, options
