"""Reads all that a node is set to do, however its opset has it written down."""

import functools
from collections.abc import Mapping

import onnx
import onnx_ir as ir

from tensorscope.onnx.graph_walk import constant
from tensorscope.onnx.lowering.schemas import defaults, plain
from tensorscope.onnx.reader.weights import to_numpy
from tensorscope.record.graph import Attribute

_MAX_ELEMENTS = 8
_PLAIN = ("INT", "INTS", "FLOAT", "FLOATS", "STRING")


def settings_of(node: ir.Node, opsets: Mapping[str, int]) -> dict[str, Attribute]:
    """Its attributes with their defaults, its small constant inputs under the standard's names
    for them, and `opset`."""
    opset = opsets.get(node.domain, 1)
    schema = _schema(node.op_type, opset, node.domain)
    attributes = {**(defaults(schema) if schema else {}), **node.attributes}
    found = {key: plain(x) for key, x in attributes.items() if x.type.name in _PLAIN}
    for formal, value in zip(schema.inputs if schema else (), node.inputs, strict=False):
        stored = None if value is None else constant(value)
        if stored is None or stored.dtype == ir.DataType.STRING:
            continue
        if stored.size == 1 or (len(stored.shape) == 1 and 0 < stored.size <= _MAX_ELEMENTS):
            found[formal.name] = to_numpy(stored).tolist()
    return {"opset": opset} | {k: tuple(x) if isinstance(x, list) else x for k, x in found.items()}


@functools.lru_cache(maxsize=256)
def _schema(op: str, opset: int, domain: str) -> onnx.defs.OpSchema | None:
    return onnx.defs.get_schema(op, opset, domain) if onnx.defs.has(op, opset, domain) else None
