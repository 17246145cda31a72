"""Tells when a Reshape failed because the exporter wrote the example input's sizes into it."""

import math
from collections.abc import Sequence
from dataclasses import replace

import onnx_ir as ir

from tensorscope.onnx.graph_walk import graphs
from tensorscope.onnx.reader.weights import to_numpy
from tensorscope.record.findings import Finding
from tensorscope.record.notation import listed
from tensorscope.record.steps import Step

_MAX_DEPTH = 8  # nodes between a constant and the Reshape
_VALUE_PRESERVING = ("Identity", "Cast", "Unsqueeze", "Squeeze", "Reshape")
_HINT = (
    "Run it at the size that it was exported with, or export it again with that axis dynamic. "
    "In the original, take the size from `x.shape` without `int()` or `len()`, or write -1."
)


def with_frozen_sizes(found: Finding, step: Step, model: ir.Model) -> Finding:
    """`step` is a reshape whose sizes do not hold its operand."""
    node = _node_named(step.site.node, model)
    if node is None or node.op_type != "Reshape" or len(node.inputs) < 2:
        return found
    sizes, actual = _constants(node.inputs[1], _MAX_DEPTH), step.operands[0].shape or ()
    written = step.args[1] if isinstance(step.args[1], list | tuple) else step.args[1:]
    if sizes is None or len(sizes) != len(written):
        return found
    stale = _stale(sizes, written, actual)
    if None not in sizes:
        text = "That shape is a constant in the file: it was frozen at export"
    elif stale:
        text = f"The {listed(stale, 'or')} in that shape is a constant: it was frozen at export"
    else:
        return found
    return replace(found, details=f"{found.details} {text}.", hint=_HINT, is_frozen=True)


def _node_named(name: str, model: ir.Model) -> ir.Node | None:
    """A function's node runs under its caller's name, a slash and its own."""
    nodes = [x for graph in graphs(model) for x in graph if f"/{name}".endswith(f"/{x.name}")]
    return max(nodes, key=lambda node: len(node.name or ""), default=None)


def _constants(value: ir.Value | None, depth: int) -> list[int | None] | None:
    """The elements of a small tensor, each None unless it is constant. None if not even the
    number of elements is known."""
    if value is None:
        return None
    node = value.producer()
    if node is None or node.op_type == "Constant":
        if (tensor := ir.convenience.get_const_tensor(value)) is not None:
            return [int(size) for size in to_numpy(tensor).flat]
    elif depth and node.op_type in _VALUE_PRESERVING:
        return _constants(node.inputs[0], depth - 1)
    elif depth and node.op_type == "Concat":
        # Exporters join a shape from single sizes. If this one did not, the count will not fit.
        return [size for x in node.inputs for size in _constants(x, depth - 1) or [None]]
    if value.shape is None or not value.shape.is_static():
        return None
    return [None] * min(math.prod(value.shape.numpy()), 64)


def _stale(sizes: Sequence[int | None], written: Sequence[int], actual: Sequence[int]) -> list[int]:
    """The constants in whose place one of the operand's own sizes would make the shape fit."""
    count, stale = math.prod(actual), []
    for axis, size in enumerate(sizes):
        rest = math.prod(x for other, x in enumerate(written) if other != axis)
        fits = (count == rest * x if rest > 0 else not count % (rest * x or 1) for x in actual)
        if size is not None and size > 0 and size not in actual and any(fits):
            stale.append(size)
    return stale
