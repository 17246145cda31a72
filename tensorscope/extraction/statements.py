"""Steps of a run as straight-line code."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from tensorscope.record.steps import Step, Value
from tensorscope.replay.saved_tensors import Saved
from tensorscope.torch_compat.global_state import Modes, inference_mode
from tensorscope.torch_compat.internals import no_torch_function, unobserved_for
from tensorscope.torch_compat.nesting import Arguments


class Variable:
    """One tensor object, whatever is written to it. It is no dataclass, so `mapped` stays out."""

    __slots__ = ("base", "captured", "hint", "value")

    def __init__(
        self,
        hint: str,
        value: Value,
        base: Variable | None = None,
        captured: CapturedTensor | None = None,
    ) -> None:
        self.hint = hint  # what to call it
        self.value = value  # as it first was
        self.base = base  # what it is a view of
        self.captured = captured  # if no statement makes it

    @property
    def root(self) -> Variable:
        return self.base or self


@dataclass(frozen=True)
class CapturedTensor:
    """A tensor from outside the statements, as they found it."""

    tensor: torch.Tensor  # a copy, but for a parameter
    origin: str  # "parameter", "buffer", "input", or "" for any other constant
    requires_grad: bool
    is_leaf: bool
    is_inference: bool

    @classmethod
    def of(cls, tensor: torch.Tensor, origin: str) -> CapturedTensor:
        kept = tensor if isinstance(tensor, torch.nn.Parameter) else copied(tensor)
        return cls(kept, origin, tensor.requires_grad, tensor.is_leaf, tensor.is_inference())


@dataclass(eq=False)
class OpStatement:
    """One op of a replay, in terms of variables."""

    step: Step  # in the user's trace
    func: Callable[..., Any]  # or the class of a custom autograd function
    arguments: Arguments  # with a variable for each tensor
    reads: list[Variable]
    modes: Modes
    writes: set[Variable] = field(default_factory=set)  # roots
    result: Any = None  # likewise, in containers
    makes: list[Variable] = field(default_factory=list)
    # The state before it of each generator that it drew from, by the generator's device.
    drawn: dict[str, torch.Tensor] = field(default_factory=dict)


@dataclass(eq=False, kw_only=True)
class Guard(OpStatement):
    """A read by Python, as a condition that has to hold for the statements after it to be right."""

    condition: str  # code, with a numbered field for each of the arguments


def needed(statements: Sequence[OpStatement], wanted: Iterable[Variable]) -> list[OpStatement]:
    """Those that bear on the wanted variables or on a guard, or that write to the model's state."""
    live = {x for variable in wanted for x in (variable, variable.root)}
    kept = []
    for statement in reversed(statements):
        updates = any(
            x.captured and x.captured.origin in ("parameter", "buffer") for x in statement.writes
        )
        # Without a draw that nothing reads, the later ones would get other numbers.
        stays = updates or statement.drawn or isinstance(statement, Guard)
        if stays or not live.isdisjoint((*statement.makes, *statement.writes)):
            kept.append(statement)
            live.update(x for variable in statement.reads for x in (variable, variable.root))
    return kept[::-1]


def outside(statements: Iterable[OpStatement], results: Iterable[Variable] = ()) -> list[Variable]:
    """The variables that no statement makes, in order of first use."""
    used = [*(x for statement in statements for x in statement.reads), *results]
    return [variable for variable in dict.fromkeys(used) if variable.captured]


def copied(tensor: torch.Tensor) -> torch.Tensor:
    """A plain tensor with the same elements and strides, in whatever mode the model is."""
    with no_torch_function(), inference_mode(False), unobserved_for(tensor):
        if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_quantized:
            return tensor.detach().clone()
        saved = Saved(tensor.detach(), "")
        return saved.restored() if saved.copy() else tensor.detach().clone()
