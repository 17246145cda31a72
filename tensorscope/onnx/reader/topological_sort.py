"""Names every node, checks that each value has one definition, and puts nodes in running order."""

from collections import ChainMap
from graphlib import CycleError, TopologicalSorter

import onnx

from tensorscope.codegen.names import UniqueNames
from tensorscope.errors import LoadError
from tensorscope.onnx.graph_walk import Body, proto_bodies, proto_subgraphs
from tensorscope.onnx.reader.text import text
from tensorscope.record.notation import listed

_INVALID = "The file is invalid: export it again, or fix the tool that edited it."
_GIVEN = -1  # in place of the defining node's index, for an input or an initializer


def sort_topologically(model: onnx.ModelProto) -> None:
    """Nodes keep their names and their order wherever those are already sound."""
    names, nameless = UniqueNames(), []
    for body in proto_bodies(model):
        for node in body.node:
            if node.name and isinstance(node.name, str) and names.is_free(node.name):
                names.claim(node.name)
            else:
                nameless.append(node)
    for node in nameless:
        node.name = names.claim(text(node.name) or text(node.op_type))
    _order(model.graph, ChainMap(), names)
    for function in model.functions:
        _order(function, ChainMap(), names)


def _order(body: Body, outer: ChainMap[str, int], names: UniqueNames) -> set[str]:
    """Sorts one body, and returns the values that it reads from the graphs around it."""
    if isinstance(body, onnx.GraphProto):
        _copy_outer_outputs(body, outer, names)
    local = _definitions(body)
    visible = outer.new_child(local)
    captured: set[str] = set()
    needs: list[list[int]] = []
    for node in body.node:
        reads = [name for name in node.input if name]
        for subgraph in proto_subgraphs(node):
            reads += sorted(_order(subgraph, visible, names))
        needs.append([local[name] for name in reads if local.get(name, _GIVEN) != _GIVEN])
        for name in reads:
            if name in local:
                continue
            if name not in outer:
                raise LoadError(
                    f"node {node.name!r} reads {name!r}, which is undefined. {_INVALID}"
                )
            captured.add(name)
    for output in body.output:
        if (
            name := output.name if isinstance(output, onnx.ValueInfoProto) else output
        ) not in local:
            raise LoadError(f"the output {name!r} of {body.name!r} is undefined. {_INVALID}")
    if any(need >= index for index, earlier in enumerate(needs) for need in earlier):
        _sort(body, needs)
    return captured


def _definitions(body: Body) -> dict[str, int]:
    if isinstance(body, onnx.FunctionProto):
        inputs, stored = list(body.input), []
    else:
        inputs = [value.name for value in body.input]
        stored = [tensor.name for tensor in body.initializer]
        stored += (sparse.values.name for sparse in body.sparse_initializer)
    local: dict[str, int] = {}
    defaults: dict[str, int] = {}  # an initializer may share its name with an input

    def define(name: str, index: int, among: dict[str, int]) -> None:
        if not isinstance(name, str) or not name:
            raise LoadError(f"the name of a value, {name!r}, is empty or not UTF-8. {_INVALID}")
        if name in among:
            places = (
                "as an input or weight" if i == _GIVEN else f"by node {body.node[i].name!r}"
                for i in (among[name], index)
            )
            raise LoadError(f"the value {name!r} is defined twice, {listed(places)}. {_INVALID}")
        among[name] = index

    for name in inputs:
        define(name, _GIVEN, local)
    for name in stored:
        define(name, _GIVEN, defaults)
    local |= defaults
    for index, node in enumerate(body.node):
        if not (isinstance(node.op_type, str) and isinstance(node.domain, str) and node.op_type):
            raise LoadError(f"node {node.name!r} has no readable operator. {_INVALID}")
        for name in filter(None, node.output):
            define(name, index, local)
    return local


def _copy_outer_outputs(
    graph: onnx.GraphProto, outer: ChainMap[str, int], names: UniqueNames
) -> None:
    """A branch may return a value from outside as it is, which the IR cannot express."""
    if borrowed := [output for output in graph.output if output.name in outer]:
        local = _definitions(graph)
        for output in borrowed:
            if output.name not in local:
                name = copy = names.claim("Identity")
                while copy in local or copy in outer:
                    copy += "_output"
                graph.node.add(name=name, op_type="Identity", input=[output.name], output=[copy])
                output.name = copy


def _sort(body: Body, needs: list[list[int]]) -> None:
    try:
        order = TopologicalSorter(dict(enumerate(needs))).static_order()
        rank = {body.node[index].name: place for place, index in enumerate(order)}
    except CycleError as error:
        cycle = listed(repr(body.node[index].name) for index in error.args[1][1:])
        raise LoadError(f"its graph has a cycle, through {cycle}. {_INVALID}") from None
    body.node.sort(key=lambda node: rank[node.name])
