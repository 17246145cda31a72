"""Products, determinants and triangles of matrices."""

import torch

from tensorscope.codegen.expressions import Code
from tensorscope.onnx.lowering.node import OpNode
from tensorscope.onnx.lowering.registry import operator
from tensorscope.onnx.lowering.symbols import Symbol
from tensorscope.onnx.ops.unsigned import WIDE_UNSIGNED, in_int64


@operator("MatMul")
@in_int64()
def matmul(node: OpNode, a: Symbol, b: Symbol) -> str:
    return node.call(matmul_of_integers, a, b) if _is_integer(a) else f"{a} @ {b}"


def matmul_of_integers(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    """CUDA multiplies no integer matrices, and floats would round large ones."""
    return (a.cpu() @ b.cpu()).to(a.device) if a.is_cuda else a @ b


def einsum_of_integers(equation: str, *operands: torch.Tensor) -> torch.Tensor:
    """On the CPU, since CUDA multiplies no integer matrices."""
    if operands[0].is_cuda:
        return torch.einsum(equation, *(x.cpu() for x in operands)).to(operands[0].device)
    return torch.einsum(equation, *operands)


def _is_integer(x: Symbol) -> bool:
    return x.dtype is not None and not (x.dtype.is_floating_point or x.dtype.is_complex)


@operator("Gemm")
def gemm(node: OpNode, a: Symbol, b: Symbol, c: Symbol | None = None) -> str:
    alpha, beta = node["alpha"], node["beta"] if c else 0
    is_scaled = alpha != 1 or beta not in (0, 1)
    if a.dtype in WIDE_UNSIGNED or (is_scaled and a.dtype and not a.dtype.is_floating_point):
        node.refuse("on integers that are unsigned or scaled")
    if node["transA"] and a.rank is None and node.opset >= 29:
        node.refuse("with transA on an input of unknown rank")
    left = f"{a}.mT" if node["transA"] and a.rank != 1 else f"{a}"
    if _is_integer(a):
        whole = node.call(matmul_of_integers, Code(left), Code(f"{b}.T") if node["transB"] else b)
        return f"{whole} + {c}" if beta else whole
    if node["transB"] and not is_scaled and (not c or not beta or c.rank == 1):
        return f"F.linear({left}, {b}, {c})" if beta else f"F.linear({left}, {b})"
    product = f"{left} @ {b}.T" if node["transB"] else f"{left} @ {b}"
    terms = [(product, alpha), (f"{c}", beta)] if beta else [(product, alpha)]
    return " + ".join(term if by == 1 else f"{term} * {node.literal(by)}" for term, by in terms)


@operator("Einsum")
@in_int64()
def einsum(node: OpNode, first: Symbol, *others: Symbol) -> str:
    function = einsum_of_integers if _is_integer(first) else "torch.einsum"
    result = node.call(function, node["equation"], first, *others)
    return result if first.is_floating else f"{result}.to({first}.dtype)"


@operator("Det")
def det(node: OpNode, x: Symbol) -> str:
    if x.dtype in (torch.float16, torch.bfloat16):
        return f"torch.linalg.det({x}.float()).to({x.dtype})"
    return f"torch.linalg.det({x})"


@operator("Trilu")
@in_int64()
def trilu(node: OpNode, x: Symbol, k: Symbol | None = None) -> str:
    return f"{x}.{'triu' if node['upper'] else 'tril'}({k.item() if k else ''})"
