"""Sampling an image at a grid of points."""

from tensorscope.codegen.expressions import Code
from tensorscope.onnx.lowering.node import OpNode
from tensorscope.onnx.lowering.registry import operator
from tensorscope.onnx.lowering.symbols import Symbol
from tensorscope.onnx.ops.sliding import non_default


@operator("GridSample", since=16)
@operator("GridSample", domain="com.microsoft")
def grid_sample(node: OpNode, x: Symbol, grid: Symbol) -> str:
    mode = node.get("mode", "linear")
    mode = {"linear": "bilinear", "cubic": "bicubic"}.get(mode, mode)
    if x.rank not in (None, 4) and (x.rank != 5 or mode == "bicubic"):
        node.refuse(f"with mode {mode!r} at rank {x.rank}")
    options = non_default(
        mode=(mode, "bilinear"), padding_mode=(node.get("padding_mode", "zeros"), "zeros")
    )
    options["align_corners"] = bool(node.get("align_corners"))
    if x.dtype == grid.dtype:
        return node.call("F.grid_sample", x, grid, **options)
    wide = Code(f"{x}.double()"), Code(f"{grid}.double()")
    return f"{node.call('F.grid_sample', *wide, **options)}.to({x}.dtype)"


@operator("AffineGrid", since=20)
def affine_grid(node: OpNode, theta: Symbol, size: Symbol) -> str:
    corners = bool(node["align_corners"])
    return node.call("F.affine_grid", theta, size.tolist(), align_corners=corners)
