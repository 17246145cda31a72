"""If, Loop and Scan as Python's `if` and `for`."""

from collections.abc import Sequence

import onnx_ir as ir
import torch

from tensorscope.codegen.expressions import Code
from tensorscope.onnx.lowering.node import OpNode
from tensorscope.onnx.lowering.registry import operator
from tensorscope.onnx.lowering.symbols import Symbol, arguments, literal


@operator("If")
def if_else(node: OpNode, condition: Symbol) -> list[Symbol]:
    outputs = [node.variable("result") for _ in range(node.outputs)]
    for header, branch in (f"if {condition.truth()}", "then_branch"), ("else", "else_branch"):
        with node.block(header):
            results = node.inline(node[branch], [])
            _assign(node, outputs, results[: node.outputs])
    for output, result in zip(outputs, results, strict=False):
        output.type = result.type
    return outputs


@operator("Loop")
def loop(
    node: OpNode, count: Symbol | None = None, condition: Symbol | None = None, *initial: Symbol
) -> list[Symbol | str]:
    body: ir.Graph = node["body"]
    going = node.let(str(condition or node.call("torch.tensor", True, device=node.device)), "going")
    going.type = ir.TensorType(ir.DataType.BOOL)
    carried = _carry(node, initial, body.inputs[2:])
    stacks = [node.let("[]", "steps") for _ in body.outputs[1 + len(initial) :]]
    index = node.variable("index")
    trips = f"range({count.item()})" if count else "itertools.count()"
    with node.block(f"for {index} in {trips}"):
        # Like onnxruntime, this heeds the body's condition even if the node has none.
        with node.block(f"if not {going}"):
            node.assign((), "break")
        iteration = node.let(node.call("torch.tensor", index, device=node.device), "iteration")
        iteration.type, iteration.dims = ir.TensorType(ir.DataType.INT64), ir.Shape([])
        results = node.inline(body, [iteration, going, *carried])
        steps = _end_step(node, [going, *carried], stacks, results)
    return [*carried, *(_stack(node, *pair, 0) for pair in zip(stacks, steps, strict=True))]


@operator("Scan", since=9)
def scan(node: OpNode, *inputs: Symbol) -> list[Symbol | str]:
    body: ir.Graph = node["body"]
    states = len(inputs) - node["num_scan_inputs"]
    carried = _carry(node, inputs[:states], body.inputs)
    stacks = [node.let("[]", "steps") for _ in body.outputs[states:]]
    slices, sources = [], []
    for index, (x, formal) in enumerate(zip(inputs[states:], body.inputs[states:], strict=False)):
        axis, backwards = _axis_and_direction(node, "input", index)
        slices.append(node.variable("item", x.type, formal.shape))
        sources.append(Code(f"{x}.unbind({axis}){'[::-1]' * backwards}"))
    together = sources[0] if len(sources) == 1 else node.call("zip", *sources, strict=True)
    with node.block(f"for {arguments(*slices)} in {together}"):
        steps = _end_step(node, carried, stacks, node.inline(body, [*carried, *slices]))
    outputs: list[Symbol | str] = [*carried]
    for index, (stack, step) in enumerate(zip(stacks, steps, strict=True)):
        axis, backwards = _axis_and_direction(node, "output", index)
        outputs.append(_stack(node, Code(f"{stack}{'[::-1]' * backwards}"), step, axis))
    return outputs


@operator("Scan", since=8, until=8)
def scan_each_sample(node: OpNode, lengths: Symbol | None, *inputs: Symbol) -> list[str]:
    if lengths:
        node.refuse("with sequence_lens")
    stacks = [node.let("[]", "samples") for _ in node["body"].outputs]
    samples = tuple(node.variable("sample", x.type) for x in inputs)
    with node.block(f"for {literal(samples)} in {node.call('zip', *inputs, strict=True)}"):
        for stack, result in zip(stacks, scan(node, *samples), strict=True):
            node.assign((), f"{stack}.append({result})")
    return [f"torch.stack({stack})" for stack in stacks]


def stack_steps(
    steps: list[torch.Tensor], dim: int, shape: list[int], dtype: torch.dtype, device: torch.device
) -> torch.Tensor:
    """Stack what a loop collected. The other arguments describe a step, in case none ran."""
    if steps:
        return torch.stack(steps, dim)
    return torch.empty([0, *shape], dtype=dtype, device=device).movedim(0, dim)


def _assign(node: OpNode, targets: Sequence[Symbol], values: Sequence[Symbol]) -> None:
    """All at once, since a body may swap its state."""
    if len(targets) != len(values):
        node.refuse("with a body that has too few outputs")
    pairs = {new: old for new, old in zip(targets, values, strict=True) if new is not old}
    node.assign(tuple(pairs), arguments(*pairs.values()) or "pass")


def _carry(node: OpNode, initial: Sequence[Symbol], formals: Sequence[ir.Value]) -> list[Symbol]:
    """Variables for the state. Its shape may change from step to step, so none is assumed."""
    carried = [node.let(str(value), "state") for value in initial]
    for state, value, formal in zip(carried, initial, formals, strict=False):
        state.type = value.type or formal.type
    return carried


def _end_step(
    node: OpNode, carried: list[Symbol], stacks: list[Symbol], results: list[Symbol]
) -> list[Symbol]:
    steps = results[len(carried) :]
    for stack, step in zip(stacks, steps, strict=True):
        node.assign((), f"{stack}.append({step})")
    _assign(node, carried, results[: len(carried)])
    return steps


def _stack(node: OpNode, stack: Symbol | Code, step: Symbol, axis: int) -> str:
    shape = [size or 0 for size in step.shape or ()]
    return node.call(stack_steps, stack, axis, shape, step.dtype, node.device)


def _axis_and_direction(node: OpNode, side: str, index: int) -> tuple[int, bool]:
    """The axis of a scanned input or output, and whether it runs backwards."""
    axes, directions = node.get(f"scan_{side}_axes"), node.get(f"scan_{side}_directions")
    if side == "input":
        directions = node.get("directions", directions)  # its name at opset 8
    return int(axes[index]) if axes else 0, bool(directions and directions[index])
