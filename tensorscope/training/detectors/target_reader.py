"""Keeps what an audit's losses were asked to predict, and what the model was given for that."""

from dataclasses import dataclass
from typing import Any

import torch

from tensorscope.checks.guard import guarded
from tensorscope.checks.silent.broadcasts import PAIRWISE_LOSSES
from tensorscope.checks.silent.host_copies import host_copy, is_ordinary
from tensorscope.checks.silent.producers import has_weights
from tensorscope.record.steps import Step, Value
from tensorscope.torch_compat.internals import no_torch_function, unobserved
from tensorscope.torch_compat.nesting import Arguments
from tensorscope.tracing.observer import Observer
from tensorscope.tracing.ops import Op
from tensorscope.tracing.tracer import Tracer

CLASS_LOSSES = ("cross_entropy", "nll_loss")
BINARY_LOSSES = ("binary_cross_entropy", "binary_cross_entropy_with_logits")

_LOSSES = frozenset({*CLASS_LOSSES, *BINARY_LOSSES, *PAIRWISE_LOSSES, "sub"})
_LOOKUPS = ("embedding", "one_hot")
_CHECK = "The check of targets"
_MAX_KEPT = 8  # of each kind, in one audit
_MAX_ELEMENTS = 1 << 20
_MAX_WIDTH = 4096  # of the features of one sample


@dataclass(frozen=True)
class Target:
    """A loss op, or a difference that may be one written out.

    Attributes:
        elements: The target's, on the host.
        ignored: The label that does not count.
    """

    step: Step
    prediction: Value
    target: Value
    elements: torch.Tensor
    ignored: int


class TargetReader(Observer):
    """Copies the first few targets, features and tokens of an audit to the host.

    Attributes:
        features: By the layer that was given them, with no gradient of their own.
        tokens: By the embedding that looked them up.
    """

    def __init__(self) -> None:
        self.targets: list[Target] = []
        self.features: list[tuple[Step, torch.Tensor]] = []
        self.tokens: list[tuple[Step, torch.Tensor]] = []

    def op_starts(self, tracer: Tracer, step: Step, op: Op, arguments: Arguments) -> None:
        kept = self.tokens if op.name in _LOOKUPS else self.features
        if op.name in _LOSSES and len(step.operands) > 1:
            with guarded(tracer.record, _CHECK), no_torch_function(), unobserved():
                self._read_target(step, arguments)
        elif len(kept) < _MAX_KEPT and arguments[0] and (op.name in _LOOKUPS or has_weights(step)):
            with guarded(tracer.record, _CHECK), no_torch_function(), unobserved():
                if _is_data(data := arguments[0][0], op.name):
                    kept.append((step, host_copy(data)))

    def _read_target(self, step: Step, arguments: Arguments) -> None:
        pair = prediction_and_target(arguments)
        values = [step.argument(0, "input"), step.argument(1, "target")]
        is_symmetric = step.op not in (*CLASS_LOSSES, *BINARY_LOSSES)
        if is_symmetric and getattr(pair[1], "requires_grad", False):
            pair.reverse()
            values.reverse()
        if not (is_trained_on(*pair) and pair[1].numel() <= _MAX_ELEMENTS):
            return
        if step.op == "sub" and values[0].numel != values[1].numel:
            return
        if sum((x.step.op == "sub") == (step.op == "sub") for x in self.targets) < _MAX_KEPT:
            ignored = step.kwargs.get("ignore_index", -100)
            self.targets.append(Target(step, values[0], values[1], host_copy(pair[1]), ignored))


def prediction_and_target(arguments: Arguments) -> list[Any]:
    args, kwargs = arguments
    return [*args[:2], *(kwargs.get(name) for name in ("input", "target")[len(args) :])]


def is_trained_on(prediction: Any, target: Any) -> bool:
    """Whether only the first of a loss's two operands takes a gradient."""
    if not (is_ordinary(target) and isinstance(prediction, torch.Tensor)):
        return False
    if torch.func.debug_unwrap(prediction) is not prediction:  # so would any copy of the target be
        return False
    return prediction.requires_grad and not target.requires_grad and target.numel() > 0


def _is_data(tensor: Any, op: str) -> bool:
    if not isinstance(tensor, torch.Tensor) or tensor.requires_grad or not is_ordinary(tensor):
        return False
    if not 0 < tensor.numel() <= _MAX_ELEMENTS:
        return False
    if op in _LOOKUPS:
        return tensor.ndim == 2
    return tensor.ndim in (2, 3) and tensor.numel() <= _MAX_WIDTH * len(tensor)
