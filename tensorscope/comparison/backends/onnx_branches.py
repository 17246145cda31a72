"""Puts the branch that an `If` takes in its place, so that the nodes inside it can be paired."""

import onnx_ir as ir

from tensorscope.onnx.graph_walk import subgraphs


def is_if(node: ir.Node) -> bool:
    return node.op_type == "If" and node.domain in ("", "ai.onnx")


def inline_branch(node: ir.Node, condition: bool) -> None:
    """Changes the graph that holds `node`. Its readers and the graph's outputs keep their names."""
    graph, branch = node.graph, node.attributes["then_branch" if condition else "else_branch"].value
    assert graph is not None
    inner, results = list(branch), list(branch.outputs)
    branch.outputs.clear()
    branch.remove(inner)
    for name in list(branch.initializers):
        stored = branch.initializers.pop(name)
        stored.name = f"{node.name}/{name}" if name in graph.initializers else name
        graph.register_initializer(stored)
    for position, result in enumerate(results):
        if result.producer() not in inner or result in results[:position]:
            inner.append(ir.node("Identity", [result], name=f"{node.name}/Identity_{position}"))
            results[position] = inner[-1].outputs[0]
        results[position].name = node.outputs[position].name
    for each in inner:
        if not each.metadata_props:
            each.metadata_props.update(node.metadata_props)
    graph.insert_before(node, inner)
    ir.convenience.replace_all_uses_with(node.outputs, results, replace_graph_outputs=True)
    for other in (x for _, body in subgraphs(node) for x in body.all_nodes()):
        for position in range(len(other.inputs)):  # or they would still count as readers
            other.replace_input_with(position, None)
    graph.remove(node, safe=True)
