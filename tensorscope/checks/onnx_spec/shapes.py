"""Shapes that an operator must refuse, and that the torch op written for it takes.

A rule gets the node, one of its steps that ran, and that step's operands.
"""

from collections.abc import Callable

from tensorscope.checks.catalog import define
from tensorscope.checks.operands import Operand, Rank, Size
from tensorscope.checks.registry import Violations
from tensorscope.checks.rules.sizes import integers
from tensorscope.onnx.lowering.program import SourceNode
from tensorscope.record.notation import counted, shape_text
from tensorscope.record.steps import Step

ONNX_SHAPE = define("onnx-shape", "ONNX forbids this shape here, although torch takes it.")

NodeRule = Callable[[SourceNode, Step, list[Operand]], Violations]
RULES: dict[tuple[str, str], NodeRule] = {}  # by the operator and the torch op

_SPLIT_MAY_BE_UNEVEN, _GEMM_TAKES_BATCHES = 18, 29  # from these opsets


def _rule(op_types: str, ops: str) -> Callable[[NodeRule], NodeRule]:
    def register(rule: NodeRule) -> NodeRule:
        RULES.update({(op_type, op): rule for op_type in op_types.split() for op in ops.split()})
        return rule

    return register


@_rule("Squeeze", "squeeze")
def _squeeze(node: SourceNode, step: Step, operands: list[Operand]) -> Violations:
    x = operands[0]
    for axis in integers(step.args[1:]) or ():
        if x.ndim and x.shape[axis] != 1:
            yield ONNX_SHAPE(
                f"{x.is_shape}, and Squeeze needs a size of 1 on axis {axis}.",
                Size(x, axis, wanted=1),
                hint="If that size may vary, the original must not squeeze it.",
            )


@_rule("Split", "chunk")
def _split(node: SourceNode, step: Step, operands: list[Operand]) -> Violations:
    x, count, axis = operands[0], step.args[1], step.kwargs["dim"]
    if x.shape[axis] % count and node.opset < _SPLIT_MAY_BE_UNEVEN:
        yield ONNX_SHAPE(
            f"{x.is_shape}, and axis {axis} does not split into {count} equal parts.",
            Size(x, axis),
            hint=f"From opset {_SPLIT_MAY_BE_UNEVEN} the last part may be smaller.",
        )


@_rule("Conv ConvInteger QLinearConv", "conv1d conv2d conv3d")
@_rule("ConvTranspose", "conv_transpose1d conv_transpose2d conv_transpose3d")
@_rule("MaxPool", "max_pool1d max_pool2d max_pool3d")
@_rule("AveragePool", "avg_pool1d avg_pool2d avg_pool3d")
def _batched(node: SourceNode, step: Step, operands: list[Operand]) -> Violations:
    x, rank = operands[0], int(step.op[-2]) + 2
    if x.ndim != rank:
        yield ONNX_SHAPE(
            f"{x.is_shape}, and this {node.op_type} needs {rank} axes, with the batch first.",
            Rank(x, wanted=rank),
        )


@_rule("Gemm", "matmul linear")
def _matrices(node: SourceNode, step: Step, operands: list[Operand]) -> Violations:
    for x in operands[:2]:
        if x.ndim > 2 and node.opset < _GEMM_TAKES_BATCHES:
            yield ONNX_SHAPE(
                f"{x.is_shape}, and at this opset Gemm multiplies only matrices.",
                Rank(x, wanted=2),
                hint="MatMul takes batches.",
            )


@_rule("Tile", "repeat")
def _tile(node: SourceNode, step: Step, operands: list[Operand]) -> Violations:
    x, count = operands[0], len(integers(step.args[1:]) or ())
    if count != x.ndim:
        details = f"{x.is_shape}, and Tile has {counted(count, 'repeat')}; expected one per axis."
        yield ONNX_SHAPE(details, Rank(x, wanted=count))


@_rule("Scatter ScatterElements", "scatter scatter_reduce")
def _scatter_elements(node: SourceNode, step: Step, operands: list[Operand]) -> Violations:
    _, indices, updates = operands
    yield from _updates_fit(node, updates, indices.shape)


@_rule("ScatterND", "index_put")
def _scatter_nd(node: SourceNode, step: Step, operands: list[Operand]) -> Violations:
    x, *coordinates, updates = operands
    yield from _updates_fit(node, updates, coordinates[0].shape + x.shape[len(coordinates) :])


def _updates_fit(node: SourceNode, updates: Operand, shape: tuple[int, ...]) -> Violations:
    details = f"{updates.is_shape}, and this {node.op_type} needs exactly {shape_text(shape)}."
    if updates.ndim != len(shape):
        yield ONNX_SHAPE(details, Rank(updates, wanted=len(shape)))
    elif axes := [axis for axis, size in enumerate(shape) if size != updates.shape[axis]]:
        yield ONNX_SHAPE(details, *(Size(updates, axis, shape[axis]) for axis in axes))
