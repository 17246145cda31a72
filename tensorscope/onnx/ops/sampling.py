"""Random numbers. They come from torch's generator, so `torch.manual_seed` replaces `seed`."""

from tensorscope.onnx.lowering.node import OpNode
from tensorscope.onnx.lowering.registry import operator
from tensorscope.onnx.lowering.symbols import Symbol, literal


@operator("RandomNormal", "RandomNormalLike")
def normal(node: OpNode, like: Symbol | None = None) -> str:
    return _spread(_draw(node, "torch.randn", like), node["scale"], node["mean"])


@operator("RandomUniform", "RandomUniformLike")
def uniform(node: OpNode, like: Symbol | None = None) -> str:
    return _spread(_draw(node, "torch.rand", like), node["high"] - node["low"], node["low"])


def _draw(node: OpNode, function: str, like: Symbol | None) -> str:
    options = {"dtype": node.dtype(node["dtype"])} if node.get("dtype") else {}
    if like:
        return node.call(f"{function}_like", like, **options)
    return node.call(function, node["shape"], **options, device=node.device)


def _spread(noise: str, scale: float, shift: float) -> str:
    scaled = noise if scale == 1 else f"{noise} * {literal(scale)}"
    return f"{scaled} + {literal(shift)}" if shift else scaled


@operator("Bernoulli")
def bernoulli(node: OpNode, chances: Symbol) -> str:
    cast = f".to({node.dtype(node['dtype'])})" if node.get("dtype") else ""
    return f"torch.bernoulli({chances}){cast}"


@operator("Multinomial")
def multinomial(node: OpNode, logits: Symbol) -> str:
    drawn = node.call(f"{logits}.softmax(-1).multinomial", node["sample_size"], replacement=True)
    return f"{drawn}.to({node.dtype(node['dtype'])})"
