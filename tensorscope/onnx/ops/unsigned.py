"""torch stores uint16, uint32 and uint64, but computes next to nothing in them."""

import functools
from collections.abc import Callable
from typing import Any

import onnx_ir as ir
import torch

from tensorscope.onnx.lowering.node import OpNode
from tensorscope.onnx.lowering.symbols import Symbol

WIDE_UNSIGNED = (torch.uint16, torch.uint32, torch.uint64)

_Writer = Callable[..., Any]


def in_int64(*, ordered: bool = False, converts_back: bool = True) -> Callable[[_Writer], _Writer]:
    """Let an operator's function see int64 in place of these, and convert its first result back.

    A uint64 keeps its bits, which is right for moving, adding and multiplying. For an operator
    that only compares and selects, `ordered` flips the top bit, which keeps the order instead.
    """

    def decorate(write: _Writer) -> _Writer:
        @functools.wraps(write)
        def converting(node: OpNode, *inputs: Symbol | None) -> Any:
            dtype = next((x.dtype for x in inputs if x and x.dtype in WIDE_UNSIGNED), None)
            if dtype is None:
                return write(node, *inputs)
            flip = " ^ -(2**63)" if ordered and dtype == torch.uint64 else ""
            signed = [_signed(node, x, flip) if x and x.dtype == dtype else x for x in inputs]
            results = write(node, *signed)
            if not converts_back:
                return results
            first, *others = results if isinstance(results, tuple | list) else [results]
            return [f"(({first}){flip}).to({dtype})" if flip else f"({first}).to({dtype})", *others]

        return converting

    return decorate


def _signed(node: OpNode, x: Symbol, flip: str) -> Symbol:
    signed = node.let(f"{x}.long(){flip}", "signed")
    signed.type, signed.dims = ir.TensorType(ir.DataType.INT64), x.dims
    return signed
