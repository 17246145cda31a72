"""Losses."""

from tensorscope.codegen.expressions import Code
from tensorscope.onnx.lowering.node import OpNode
from tensorscope.onnx.lowering.registry import operator
from tensorscope.onnx.lowering.symbols import Symbol
from tensorscope.onnx.ops.activations import log_softmax
from tensorscope.onnx.ops.normalization import fixed
from tensorscope.onnx.ops.sliding import non_default


@operator("NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss", since=12)
def loss(
    node: OpNode, x: Symbol, target: Symbol, weight: Symbol | None = None
) -> tuple[str, Symbol]:
    if node.op_type == "SoftmaxCrossEntropyLoss":  # F.cross_entropy rounds a tiny loss to 0
        x = node.let(node.call(log_softmax, x, dim=1), "log_prob")
    options = non_default(
        weight=(weight and fixed(node, weight), None),
        ignore_index=(node.get("ignore_index"), None),
        reduction=(node["reduction"], "mean"),
    )
    return node.call("F.nll_loss", x, Code(f"{target}.long()"), **options), x
