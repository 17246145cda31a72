"""What a pattern sees: the node that is being written, and the nodes before it."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TypeVar

from tensorscope.onnx.lowering.node import OpNode
from tensorscope.onnx.lowering.program import SourceNode
from tensorscope.onnx.lowering.program_builder import ProgramBuilder
from tensorscope.onnx.lowering.symbols import Symbol

_Made = TypeVar("_Made", bound=Symbol)


@dataclass
class ModelFacts:
    """What patterns know about the whole model."""

    exact_dim_names: bool
    """Axes with one name are sure to have one size. Only torch.export proves that."""
    tables: list[Symbol] = field(default_factory=list)
    """The weights of embeddings."""


@dataclass(frozen=True)
class PatternContext:
    """A node with one output. A pattern is matched backwards from its last node.

    The pattern's earlier nodes have been written already, and go as dead code if nothing else
    reads them.
    """

    node: OpNode
    origin: SourceNode
    output: Symbol
    """Not assigned yet. It has the type and shape that the result must have."""
    unshared: frozenset[Symbol]
    """The inputs that no other node reads."""
    builder: ProgramBuilder
    facts: ModelFacts

    def define(self, value: _Made, expression: str) -> _Made:
        self.builder.assign((self.builder.add(value),), expression, self.origin)
        return value

    def operands(self, value: Symbol | None, op_type: str) -> list[Symbol]:
        """The inputs of the node that made `value`, or none if it is not an `op_type`."""
        maker = self.node.maker(value, op_type)
        return list(filter(None, maker.inputs)) if maker else []

    def other_operand(self, value: Symbol | None, op_type: str, number: float) -> Symbol | None:
        """The `x` where `value` is `x` with this number, such as `x + 1` or `x / 2`."""
        operands = self.operands(value, op_type)
        pairs = list(both_orders(operands))[: 2 if op_type in ("Add", "Mul") else 1]
        return next((x for x, other in pairs if is_close(other, number)), None)


def both_orders(operands: list[Symbol]) -> Iterator[tuple[Symbol, Symbol]]:
    if len(operands) == 2:
        yield operands[0], operands[1]
        yield operands[1], operands[0]


def is_close(value: Symbol, number: float) -> bool:
    """Whether `value` is this constant, as nearly as its dtype can hold it."""
    is_half = value.dtype is not None and value.dtype.itemsize == 2 and number % 0.5 != 0
    return value.is_number and abs(value.const - number) <= abs(number) * (
        4e-3 if is_half else 1e-6
    )
