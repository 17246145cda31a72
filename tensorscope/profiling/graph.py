"""The graph of a profiled call, whose nodes carry their costs."""

from dataclasses import replace

from tensorscope.graph.from_record import run_graph
from tensorscope.graph.stored import parameters_of
from tensorscope.profiling.result import Cost, Measurements
from tensorscope.record.graph import Node, Structure
from tensorscope.tracing.module_names import Names

_COSTS = ("backward_seconds", "flops", "saved_bytes")


def cost_graph(found: Measurements, names: Names) -> Structure:
    structure = run_graph(found.name, found.record, parameters_of(names, ())).structure
    pairs = zip(structure.nodes, found.costs, strict=False)
    return replace(structure, nodes=tuple(_with_cost(found, *pair) for pair in pairs))


def _with_cost(found: Measurements, node: Node, cost: Cost) -> Node:
    costs = {x: getattr(cost, x) for x in _COSTS if getattr(found, x) is not None}
    return replace(node, seconds=None if found.seconds is None else cost.seconds, costs=costs)
