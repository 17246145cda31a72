"""Computes a node whose inputs are all constants, by running the code that was written for it."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import onnx_ir as ir
import torch

from tensorscope.codegen.lines import IMPORTS
from tensorscope.onnx.convert.state_tensors import TINY, content, is_constant
from tensorscope.onnx.lowering.printer import body_lines
from tensorscope.onnx.lowering.program import CodeBlock, SourceNode, Statement, walk
from tensorscope.onnx.lowering.program_builder import ProgramBuilder
from tensorscope.onnx.lowering.symbols import Symbol, mentioned, with_names
from tensorscope.onnx.reader.weights import to_numpy

_BROADCASTING = ("Add", "Sub", "Mul", "Div", "Pow", "Where", "Equal", "Less", "Greater")
_RANDOM = ("Random", "Bernoulli", "Multinomial", "Dropout")


def folded(
    origin: SourceNode,
    body: Sequence[Statement | CodeBlock],
    outputs: list[Symbol],
    builder: ProgramBuilder,
) -> list[Symbol] | None:
    """The outputs as constants, unless they would take more room than the inputs do."""
    inputs = list(filter(None, origin.inputs))
    if not body or origin.op_type.startswith(_RANDOM) or not all(map(is_constant, inputs)):
        return None
    room = max(8 * TINY, sum(value.tensor.nbytes for value in inputs if value.tensor is not None))
    if sum(map(_bytes, outputs)) > room:
        return None
    try:
        results = _run(body, outputs, builder)
        tensors = [
            ir.tensor(result.contiguous().numpy().reshape(result.shape)) for result in results
        ]
    except Exception:  # a faulty node is left to fail when it runs, where it can be debugged
        return None
    pairs = list(zip(outputs, tensors, strict=True))
    if any(output.onnx_dtype != tensor.dtype for output, tensor in pairs):
        return None
    return [builder.weight(output.hint, tensor, trainable=False) for output, tensor in pairs]


def with_numbers(origin: SourceNode, builder: ProgramBuilder) -> SourceNode:
    """The node with a scalar for each constant of one element that is broadcast anyway."""
    if origin.op_type not in _BROADCASTING:
        return origin
    rank = max((x.rank or 0 for x in origin.inputs if x and not is_constant(x)), default=0)

    def number(value: Symbol | None) -> Symbol | None:
        if (
            value
            and is_constant(value)
            and set(value.shape or ()) == {1}
            and (value.rank or 0) <= rank
        ):
            assert value.tensor is not None
            scalar = ir.tensor(to_numpy(value.tensor).reshape(()), value.tensor.dtype)
            return builder.weight(value.hint, scalar, trainable=False)
        return value

    return replace(origin, inputs=tuple(map(number, origin.inputs)))


def _bytes(value: Symbol) -> float:
    if value.shape is None or value.dtype is None or None in value.shape:
        return math.inf
    return math.prod(size or 0 for size in value.shape) * value.dtype.itemsize


def _run(
    body: Sequence[Statement | CodeBlock], outputs: list[Symbol], builder: ProgramBuilder
) -> list[torch.Tensor]:
    code = "\n".join([*IMPORTS.values(), *body_lines(body)])
    names = {number: f"_{number}" for number in mentioned(code)}
    read = [builder.values[n] for line in walk(body) for n in mentioned(line.expression)]
    namespace: dict[str, Any] = {function.__name__: function for function in builder.functions}
    namespace |= {names[value.number]: content(value) for value in read if is_constant(value)}
    exec(with_names(code, names), namespace)
    return [namespace[names[output.number]] for output in outputs]
