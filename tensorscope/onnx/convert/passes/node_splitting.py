"""Splits the flat program into each node's lines, which later passes move between modules."""

import itertools

from tensorscope.onnx.convert.conversion import RETURN, Conversion
from tensorscope.onnx.convert.node_code import NodeCode, is_inside, path_of, split
from tensorscope.onnx.hierarchy.scopes import Calls
from tensorscope.onnx.lowering.program import Statement, assigned, walk
from tensorscope.onnx.lowering.symbols import literal
from tensorscope.record.graph import Cluster


def split_by_node(conversion: Conversion) -> None:
    program, nodes = conversion.program, conversion.nodes
    known = set(program.inputs.values())
    for origin, lines in itertools.groupby(program.body, lambda line: line.origin):
        body = list(lines)
        read = dict.fromkeys(value for line in walk(body) for value in program.reads(line))
        reads = [value for value in read if value in known]
        attributes = [value for value in read if value.kind != "variable"]
        nodes.append(NodeCode(body, _nested(origin.scope), reads, assigned(body), attributes))
        known.update(nodes[-1].writes)


def append_return(conversion: Conversion) -> None:
    """The model's `return` is one more node, which no earlier pass has counted as a reader."""
    outputs = tuple(conversion.program.outputs)
    reads = [value for value in dict.fromkeys(outputs) if value.kind == "variable"]
    attributes = [value for value in dict.fromkeys(outputs) if value.kind != "variable"]
    body = [Statement((), literal(outputs), RETURN)]
    conversion.nodes.append(NodeCode(body, (), reads, [], attributes))


def _nested(scope: Calls) -> Calls:
    """Leaves out the call of a module that its caller does not own."""
    kept: tuple[Cluster, ...] = ()
    for call in scope:
        if is_inside(split(call.module), path_of(kept)):
            kept += (call,)
    return kept
