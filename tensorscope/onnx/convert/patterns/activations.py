"""Activations that exporters spell out as arithmetic."""

import itertools
import math

from tensorscope.onnx.convert.patterns.context import Site, either_way, is_close
from tensorscope.onnx.lowering.symbols import Value


def activation(site: Site, a: Value, b: Value) -> str | None:
    """SiLU and both forms of GELU, which all end in a product."""
    if not site.output.is_floating:
        return None
    for first, second in either_way([a, b]):
        if site.operands(second, "Sigmoid") == [first]:
            return f"F.silu({first})"
        factors = [first, *site.operands(second, "Mul")]
        for half, x, gate in itertools.permutations(factors, 3):
            if is_close(half, 0.5) and (curve := site.beside(gate, "Add", 1)):
                if _is_erf(site, curve, x):
                    return f"F.gelu({x})"
                if _is_tanh(site, curve, x):
                    return site.node.call("F.gelu", x, approximate="tanh")
    return None


def _is_erf(site: Site, curve: Value, x: Value) -> bool:
    """erf(x / √2)"""
    return any(
        x in (site.beside(scaled, "Div", math.sqrt(2)), site.beside(scaled, "Mul", math.sqrt(0.5)))
        for scaled in site.operands(curve, "Erf")
    )


def _is_tanh(site: Site, curve: Value, x: Value) -> bool:
    """tanh(√(2 / π) (x + 0.044715 x³))"""
    return any(
        first is x and _is_cube(site, site.beside(second, "Mul", 0.044715), x)
        for scaled in site.operands(curve, "Tanh")
        for first, second in either_way(
            site.operands(site.beside(scaled, "Mul", math.sqrt(2 / math.pi)), "Add")
        )
    )


def _is_cube(site: Site, cube: Value | None, x: Value) -> bool:
    return site.beside(cube, "Pow", 3) is x or any(
        first is x and site.operands(second, "Mul") == [x, x]
        for first, second in either_way(site.operands(cube, "Mul"))
    )
