"""Tells the nodes that only work out sizes and positions from those that compute."""

from collections.abc import Collection

from tensorscope.record.graph import Port, Structure

_SHAPE_READERS = {"Shape", "Size", "sym_size", "_shape_as_tensor"}


def shape_arithmetic(flat: Structure, kept: Collection[str]) -> set[str]:
    """Those that read a shape, and those that make integers or a scalar from shapes and constants
    alone. The producers of the graph's outputs and the nodes in `kept` are never among them."""
    results = set(flat.outputs)
    ports: set[str] = set()
    nodes: set[str] = set()
    for node in flat.nodes:
        if node.op not in _SHAPE_READERS and not (
            ports.issuperset(node.inputs)
            and node.outputs
            and all(map(_is_index_or_scalar, node.outputs))
            and all(x.category == "constant" for x in node.tensors)
            and (node.inputs or node.outputs[0].dtype or node.op == "Constant")
        ):
            continue
        names = [port.name for port in node.outputs]
        ports.update(names)
        if node.name not in kept and results.isdisjoint(names):
            nodes.add(node.name)
    return nodes


def _is_index_or_scalar(port: Port) -> bool:
    return port.dtype in ("int64", "int32", "bool", "") or port.shape in ((), (1,))
