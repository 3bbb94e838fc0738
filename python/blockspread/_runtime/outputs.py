"""`Output`, the result of `forward` and `forward_backward`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from .._devices.tensor import Tensor


class NamedResults:
    """Lets a dataclass be read by its fields' names, as transformers' outputs can be."""

    def __getitem__(self, name: str) -> Any:
        if not isinstance(name, str):
            names = ", ".join(key for key in vars(self) if key in self)
            raise TypeError(f"these results are read by name, not by position; they have {names}")
        return vars(self)[name]

    def __contains__(self, name: str) -> bool:
        return vars(self).get(name) is not None


@dataclass(frozen=True)
class Output(NamedResults):
    """The results of a call, under transformers' names. Anything that was not computed is None."""

    # A `Tensor`, or a PyTorch tensor if the model is a PyTorch module.
    loss: Any = None
    num_tokens: int | None = None
    logits: Tensor | None = None
    last_hidden_state: Tensor | None = None
    encoder_last_hidden_state: Tensor | None = None
    # Each block's input, and then the stack's output.
    hidden_states: tuple[Tensor, ...] | None = None
    encoder_hidden_states: tuple[Tensor, ...] | None = None
    decoder_hidden_states: tuple[Tensor, ...] | None = None
    # With `output_router_logits`: the balancing loss, and from `forward` each router's logits.
    aux_loss: Tensor | None = None
    router_logits: tuple[Tensor, ...] | None = None


def make_output(
    loss: Tensor | None,
    count: int | None,
    aux_loss: Tensor | None,
    results: Sequence[tuple[str, Tensor]],
) -> Output:
    """Builds an `Output` from the core's results, each of which comes with its kind."""
    last = dict(results)

    def states(kind: str, final: str) -> tuple[Tensor, ...] | None:
        return (
            (*(tensor for each, tensor in results if each == kind), last[final])
            if kind in last
            else None
        )

    has_encoder, own = "encoder_hidden" in last, states("states", "hidden")
    return Output(
        loss=loss,
        num_tokens=count,
        logits=last.get("logits"),
        last_hidden_state=last.get("hidden"),
        encoder_last_hidden_state=last.get("encoder_hidden"),
        hidden_states=None if has_encoder else own,
        encoder_hidden_states=states("encoder_states", "encoder_hidden"),
        decoder_hidden_states=own if has_encoder else None,
        aux_loss=aux_loss,
        router_logits=tuple(each for kind, each in results if kind == "router_logits") or None,
    )
