"""What an operator's function receives."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NoReturn, TypeVar

import numpy as np
import onnx_ir as ir
import torch

from tensorscope.codegen.expressions import Code
from tensorscope.errors import TensorscopeError
from tensorscope.onnx.lowering.program import SourceNode
from tensorscope.onnx.lowering.program_builder import ProgramBuilder
from tensorscope.onnx.lowering.symbols import (
    SMALL,
    WRITER,
    Symbol,
    dtype_in_torch,
    literal,
)
from tensorscope.record.notation import shortened

_Choice = TypeVar("_Choice")


class RefusalError(Exception):
    """A node cannot be written. Refusals are collected, and reported together."""


@contextlib.contextmanager
def refusing_malformed() -> Iterator[None]:
    """Operators are written for sound nodes, so they may trip over one that is not."""
    try:
        yield
    except (TensorscopeError, RefusalError):
        raise
    except Exception as error:  # Python's own, and onnx's from C++
        cause = shortened(f"{type(error).__name__}: {error}", 80)
        raise RefusalError(f"with a malformed attribute or input ({cause})") from error


class OpNode:
    """One ONNX node, and the means to write it as PyTorch.

    Expressions are strings, in which `torch`, `nn`, `F` and `math` are imported. Put data from the
    file into them only through `call` or `literal`.

    >>> @operator("LeakyRelu")
    ... def leaky_relu(node, x):
    ...     return node.call("F.leaky_relu", x, node["alpha"])
    """

    op_type: str
    opset: int
    """The version of the operator's domain that the model imports."""
    outputs: int
    """How many outputs the node has, not counting absent ones at the end."""

    def __init__(
        self,
        origin: SourceNode,
        outputs: int,
        builder: ProgramBuilder,
        inline: Callable[[ir.Graph, list[Symbol]], list[Symbol]],
    ) -> None:
        self.op_type, self.opset, self.outputs = origin.op_type, origin.opset, outputs
        self._origin, self._builder, self._inline = origin, builder, inline

    def __getitem__(self, attribute: str) -> Any:
        """An attribute, or its default at this opset. A node with neither is refused."""
        if attribute not in self._origin.attributes:
            self.refuse(f"without the attribute {attribute!r}")
        return self._origin.attributes[attribute]

    def get(self, attribute: str, default: Any = None) -> Any:
        """An attribute that may be absent, or that other opsets lack."""
        return self._origin.attributes.get(attribute, default)

    def choose(self, attribute: str, choices: Mapping[Any, _Choice]) -> _Choice:
        """What an attribute selects among `choices`. A node with any other value is refused."""
        if self[attribute] not in choices:
            self.refuse(f"with {attribute} {self[attribute]!r}")
        return choices[self[attribute]]

    def axis(self, x: Symbol, attribute: str = "axis") -> int:
        """An attribute that names an axis of `x`. It may count from the end."""
        axis, rank = self[attribute], SMALL if x.rank is None else x.rank
        if not isinstance(axis, int) or not -rank <= axis < rank:
            self.refuse(f"with {attribute} {axis!r}, which its input lacks")
        return axis

    def dtype(self, code: int) -> torch.dtype:
        """The dtype for an ONNX type's number. One that torch lacks is refused."""
        if code not in set(ir.DataType):
            self.refuse(f"to the unknown type {code!r}")
        return dtype_in_torch(ir.DataType(code)) or self.refuse(
            f"to {ir.DataType(code).name.lower()}, which torch lacks"
        )

    def refuse(self, variant: str) -> NoReturn:
        """Give up on this node. `variant` follows the operator's name: "with mode 'cubic'"."""
        raise RefusalError(variant)

    literal = staticmethod(literal)

    def call(self, function: str | Callable[..., Any], /, *args: object, **kwargs: object) -> Code:
        """An expression that calls `function`, with each argument made by `literal`.

        A string is the callee's text, such as "F.pad" or f"{x}.sum". A Python function is copied
        into the generated file, with the functions, constants and imports that it needs.
        """
        if not isinstance(function, str):
            self._builder.functions[function] = None
            function = function.__name__
        return WRITER.call(function, *args, **kwargs)

    def let(self, expression: str, name: str = "") -> Symbol:
        """Compute an expression on a line of its own, to use it more than once."""
        self.assign([value := self.variable(name or self.op_type)], expression)
        return value

    def unpack(self, expression: str, count: int) -> tuple[Symbol, ...]:
        """The `count` results of an expression that gives a tuple or a list."""
        values = tuple(self.variable(self.op_type) for _ in range(count))
        self._builder.assign(values, expression, self._origin, unpacks=True)
        return values

    def variable(
        self, name: str, type: ir.TypeProtocol | None = None, dims: ir.Shape | None = None
    ) -> Symbol:
        """A new variable, for `assign` or a block's header to give its value."""
        return self._builder.add(Symbol(name, "variable", type, dims))

    def assign(self, targets: Sequence[Symbol], expression: str) -> None:
        """Write `targets = expression`. With no targets, the expression is a line of its own."""
        self._builder.assign(tuple(targets), expression, self._origin)

    def block(self, header: str) -> contextlib.AbstractContextManager[None]:
        """What is written meanwhile goes under `header`, such as f"if {x}", which has no colon."""
        return self._builder.block(header, self._origin)

    def inline(self, graph: ir.Graph, inputs: list[Symbol]) -> list[Symbol]:
        """Write a subgraph's nodes here, and return its outputs."""
        return self._inline(graph, inputs)

    def weight(self, data: np.ndarray | ir.TensorProtocol, name: str = "") -> Symbol:
        """A constant tensor, which the model keeps as a buffer."""
        tensor = ir.tensor(data) if isinstance(data, np.ndarray) else data
        return self._builder.weight(name or self.op_type, tensor, trainable=False)

    def maker(self, value: Symbol | None, op_type: str) -> SourceNode | None:
        """The earlier node that made `value`, if it is this operator of the standard."""
        maker = self._builder.makers.get(value) if value else None
        return maker if maker and maker.op_type == op_type else None

    def freeze(self, value: Symbol) -> None:
        """Keep a weight as a buffer and not a parameter, as running statistics must be."""
        if value.kind == "parameter":
            value.kind = "buffer"

    def field(self, expression: str, name: str = "") -> Symbol:
        """An attribute of the model that `__init__` computes once, such as a submodule."""
        return self._builder.add(Symbol(name or self.op_type, "field", constructor=expression))

    @property
    def device(self) -> Code:
        """An expression for the device on which to make a new tensor."""
        for value in self._origin.inputs:
            if value and isinstance(value.type, ir.TensorType) and value.tensor is None:
                return Code(f"{value}.device")
        return Code(f"{self._builder.anchor}.device")
