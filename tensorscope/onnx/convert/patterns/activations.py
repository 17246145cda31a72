"""Activations that exporters write out as arithmetic."""

import itertools
import math

from tensorscope.onnx.convert.patterns.context import PatternContext, both_orders, is_close
from tensorscope.onnx.lowering.symbols import Symbol


def activation(context: PatternContext, a: Symbol, b: Symbol) -> str | None:
    """SiLU and both forms of GELU, which all end in a product."""
    if not context.output.is_floating:
        return None
    for first, second in both_orders([a, b]):
        if context.operands(second, "Sigmoid") == [first]:
            return f"F.silu({first})"
        factors = [first, *context.operands(second, "Mul")]
        for half, x, gate in itertools.permutations(factors, 3):
            if is_close(half, 0.5) and (curve := context.other_operand(gate, "Add", 1)):
                if _is_erf(context, curve, x):
                    return f"F.gelu({x})"
                if _is_tanh(context, curve, x):
                    return context.node.call("F.gelu", x, approximate="tanh")
    return None


def _is_erf(context: PatternContext, curve: Symbol, x: Symbol) -> bool:
    """erf(x / √2)"""
    return any(
        x
        in (
            context.other_operand(scaled, "Div", math.sqrt(2)),
            context.other_operand(scaled, "Mul", math.sqrt(0.5)),
        )
        for scaled in context.operands(curve, "Erf")
    )


def _is_tanh(context: PatternContext, curve: Symbol, x: Symbol) -> bool:
    """tanh(√(2 / π) (x + 0.044715 x³))"""
    return any(
        first is x and _is_cube(context, context.other_operand(second, "Mul", 0.044715), x)
        for scaled in context.operands(curve, "Tanh")
        for first, second in both_orders(
            context.operands(context.other_operand(scaled, "Mul", math.sqrt(2 / math.pi)), "Add")
        )
    )


def _is_cube(context: PatternContext, cube: Symbol | None, x: Symbol) -> bool:
    return context.other_operand(cube, "Pow", 3) is x or any(
        first is x and context.operands(second, "Mul") == [x, x]
        for first, second in both_orders(context.operands(cube, "Mul"))
    )
