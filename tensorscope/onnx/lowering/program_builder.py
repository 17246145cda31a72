"""A program while it is being written."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import onnx_ir as ir

from tensorscope.onnx.lowering.program import CodeBlock, SourceNode, Statement
from tensorscope.onnx.lowering.symbols import Symbol

TRAINABLE = {ir.DataType.FLOAT, ir.DataType.DOUBLE, ir.DataType.FLOAT16, ir.DataType.BFLOAT16}


class ProgramBuilder:
    """The statements, values and copied functions so far."""

    def __init__(self, weights: Iterable[ir.TensorProtocol | None] = ()) -> None:
        """`weights` are the tensors of Constant nodes that train as initializers do."""
        self._weights = set(map(id, weights))
        self.body: list[Statement | CodeBlock] = []
        self.values: dict[int, Symbol] = {}
        self.functions: dict[Callable[..., Any], None] = {}
        self.makers: dict[Symbol, SourceNode] = {}

    def add(self, value: Symbol) -> Symbol:
        self.values[value.number] = value
        return value

    def note_maker(self, outputs: list[Symbol], origin: SourceNode) -> None:
        """A value that a node only passes on keeps the maker that it has."""
        for output in outputs:
            self.makers.setdefault(output, origin)

    def weight(self, name: str, tensor: ir.TensorProtocol, *, trainable: bool) -> Symbol:
        shape = ir.Shape(tensor.shape.numpy())
        value = Symbol(name, "buffer", ir.TensorType(tensor.dtype), shape, tensor)
        if (trainable or id(tensor) in self._weights) and tensor.dtype in TRAINABLE:
            value.kind = "parameter"
        return self.add(value)

    @functools.cached_property
    def anchor(self) -> Symbol:
        """An empty buffer that follows the model, to tell its device where no tensor does."""
        return self.weight("anchor", ir.tensor(np.empty(0, np.float32)), trainable=False)

    def assign(
        self,
        targets: tuple[Symbol, ...],
        expression: str,
        origin: SourceNode,
        *,
        unpacks: bool = False,
    ) -> None:
        self.body.append(Statement(targets, str(expression), origin, unpacks))

    @contextlib.contextmanager
    def block(self, header: str, origin: SourceNode) -> Iterator[None]:
        """What is written meanwhile goes under `header`."""
        outer, self.body = self.body, []
        try:
            yield
        finally:
            outer.append(CodeBlock(header, self.body, origin))
            self.body = outer
