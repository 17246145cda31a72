"""What a pattern sees: the node that is being written, and the nodes before it."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TypeVar

from tensorscope.onnx.lowering.node import Node
from tensorscope.onnx.lowering.program import SourceNode
from tensorscope.onnx.lowering.program_builder import Draft
from tensorscope.onnx.lowering.symbols import Value

_Made = TypeVar("_Made", bound=Value)


@dataclass
class History:
    """What has been written so far."""

    exact_symbols: bool
    """Axes with one name are sure to have one size. Only torch.export proves that."""
    tables: list[Value] = field(default_factory=list)
    """The weights of embeddings."""


@dataclass(frozen=True)
class Site:
    """A node with one output. A pattern is matched backwards from its last node.

    The pattern's earlier nodes have been written already, and go as dead code if nothing else
    reads them.
    """

    node: Node
    origin: SourceNode
    output: Value
    """Not assigned yet. It has the type and shape that the result must have."""
    unshared: frozenset[Value]
    """The inputs that no other node reads."""
    draft: Draft
    history: History

    def define(self, value: _Made, expression: str) -> _Made:
        self.draft.assign((self.draft.add(value),), expression, self.origin)
        return value

    def operands(self, value: Value | None, op_type: str) -> list[Value]:
        """The inputs of the node that made `value`, or none if it is not an `op_type`."""
        maker = self.node.maker(value, op_type)
        return list(filter(None, maker.inputs)) if maker else []

    def beside(self, value: Value | None, op_type: str, number: float) -> Value | None:
        """The `x` where `value` is `x` with this number, such as `x + 1` or `x / 2`."""
        operands = self.operands(value, op_type)
        pairs = list(either_way(operands))[: 2 if op_type in ("Add", "Mul") else 1]
        return next((x for x, other in pairs if is_close(other, number)), None)


def either_way(operands: list[Value]) -> Iterator[tuple[Value, Value]]:
    if len(operands) == 2:
        yield operands[0], operands[1]
        yield operands[1], operands[0]


def is_close(value: Value, number: float) -> bool:
    """Whether `value` is this constant, as nearly as its dtype can hold it."""
    is_half = value.dtype is not None and value.dtype.itemsize == 2 and number % 0.5 != 0
    return value.is_number and abs(value.const - number) <= abs(number) * (
        4e-3 if is_half else 1e-6
    )
