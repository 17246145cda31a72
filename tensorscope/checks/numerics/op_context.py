"""Looks at the live elements around a non-finite result."""

from dataclasses import dataclass
from typing import Any

import torch

from tensorscope.checks.numerics.zeros import ZeroSearch
from tensorscope.checks.operands import widened
from tensorscope.record.op_traits import CASTS, ELEMENTWISE
from tensorscope.record.steps import Step, Value


def nonfinite_at(tensor: torch.Tensor, kind: str) -> torch.Tensor:
    """Where the tensor is "nan" or "inf"."""
    tensor = widened(tensor)
    return tensor.isnan() if kind == "nan" else tensor.isinf()


@dataclass(frozen=True)
class OpContext:
    """One non-finite output, with the live tensors around it."""

    step: Step
    args: list[Any]  # in written order, None for those that the op overwrote
    intact: dict[Value, torch.Tensor]
    overwrote: bool
    value: Value
    output: torch.Tensor
    kind: str
    zeros: ZeroSearch

    @property
    def is_elementwise(self) -> bool:
        """Whether the operands can be laid over the output, to compare them element by element."""
        devices = {x.device for x in self.intact.values() if x.ndim}
        if self.step.op in CASTS and (
            len(self.step.operands) > 1 or devices - {self.output.device}
        ):
            return False
        return self.step.op in ELEMENTWISE

    def takes(self, operand: Value, kind: str) -> bool:
        """Whether this operand's bad elements can be among the output's."""
        if self.step.op in CASTS:  # any second tensor only lends its dtype
            return operand is self.step.operands[0]
        tensor = self.intact.get(operand)
        if tensor is None or not self.is_elementwise:
            return True
        shared = nonfinite_at(tensor, kind) & nonfinite_at(self.output, self.kind)
        return bool((shared & self.selects(tensor)).any())

    def new_infinities(self) -> torch.Tensor | None:
        """Those that no operand had, as when `exp` overflows beside masked positions."""
        op = self.step.op.rstrip("_")
        if op in ("addmm", "baddbmm") and self.args[0] is not None:
            where = self.output.isinf() & ~self.args[0].isinf()
        elif self.overwrote or not self.is_elementwise or op in ("masked_fill", "where"):
            return None
        elif op == "add" and self.output.element_size() > 2:
            return None  # how nearly every mask is applied, and wide sums do not overflow
        else:
            where = self.output.isinf()
            for tensor in self.intact.values():
                if tensor.ndim <= where.ndim:
                    where = where & ~tensor.isinf()
        return where if where.any() else None

    def new_nans(self) -> torch.Tensor | None:
        """Those at places where every operand was finite."""
        if self.overwrote or not self.is_elementwise or self.step.op in ("where", "masked_fill"):
            return None
        where = self.output.isnan()
        for tensor in self.intact.values():
            if tensor.ndim <= where.ndim:
                where = where & tensor.isfinite()
        return where if where.any() else None

    def arguments_at(self, position: tuple[int, ...]) -> list[float | None]:
        """What each argument brings to one position of the output; None where that is unknown."""
        return [self._element(x, position) for x in self.args] if self.is_elementwise else [None]

    def operands_at(self, position: tuple[int, ...]) -> tuple[tuple[int, float], ...]:
        """The same for the tensors alone, each with its index among the operands."""
        tensors = map(self.intact.get, self.step.operands if self.is_elementwise else ())
        elements = enumerate(self._element(tensor, position) for tensor in tensors)
        return tuple((index, element) for index, element in elements if element is not None)

    def selects(self, operand: torch.Tensor) -> torch.Tensor | bool:
        """Where the output is taken from this operand. Most ops take all of each."""
        op, args = self.step.op, self.args
        if op == "masked_fill" and len(args) > 1:
            condition, if_true = ~args[1], args[0]
        elif op == "where" and len(args) == 3:
            is_method = getattr(self.step.func, "__qualname__", "").startswith("Tensor")
            condition, if_true = (args[1], args[0]) if is_method else (args[0], args[1])
        else:
            return True
        chosen: torch.Tensor = condition.bool()
        return chosen if operand is if_true else ~chosen

    def _element(self, argument: Any, position: tuple[int, ...]) -> float | None:
        if not isinstance(argument, torch.Tensor):
            return float(argument) if isinstance(argument, int | float) else None
        try:
            return float(argument.expand(self.output.shape)[position])
        except RuntimeError:  # it is complex, or only lends its dtype
            return None
