"""Moves units between scopes, where the exporter's choice would read badly."""

import collections
import itertools
import re
from collections.abc import Sequence
from dataclasses import replace

from tensorscope.onnx.convert.constructors import Constructor
from tensorscope.onnx.convert.node_code import Unit, readers_of
from tensorscope.onnx.convert.patterns.layers import Layer
from tensorscope.onnx.convert.patterns.sizes import Size
from tensorscope.onnx.convert.state_tensors import is_constant
from tensorscope.onnx.hierarchy.scopes import shared
from tensorscope.onnx.lowering.program import Statement
from tensorscope.onnx.lowering.symbols import Value

_AS_MODULE = {
    **{f"F.{name.lower()}": name for name in ("ReLU", "GELU", "SiLU", "ELU", "SELU", "Mish")},
    **{f"F.{name.lower()}": name for name in ("Softmax", "Softplus", "Hardswish", "Hardsigmoid")},
    **{f"F.{x.lower()}_pool{n}d": f"{x}Pool{n}d" for x in ("Max", "Avg") for n in (1, 2, 3)},
    "F.leaky_relu": "LeakyReLU",
    "F.log_softmax": "LogSoftmax",
    "torch.sigmoid": "Sigmoid",
    "torch.tanh": "Tanh",
}
"""These functions take the arguments of their modules."""
_CALL = re.compile(r"([\w.]+)\((\0\d+\0)(?:, ([^\0]*))?\)")
_SPELLED = {
    ".mean([-1, -2], keepdim=True)": ("AdaptiveAvgPool2d", "1"),
    ".flatten(1)": ("Flatten", ""),
    ".mean((2, 3), keepdim=True)": ("AdaptiveAvgPool2d", "1"),
}


def sink_quantizers(units: Sequence[Unit]) -> None:
    """A quantizer names its node after the value, and so after the module that made it."""
    readers = readers_of(units)
    for unit in units:
        if unit.body[0].origin.op_type == "DynamicQuantizeLinear":
            unit.scope = shared(x.scope for value in unit.writes for x in readers.get(value, ()))


def hoist_shared(units: Sequence[Unit]) -> None:
    """An optimizer leaves what every block computes alike, such as a mask, in the first block.

    What has no weights and serves several calls goes to their caller, with all that it needs,
    provided that nothing else in the call comes before it.
    """
    readers, makers = readers_of(units), {value: unit for unit in units for value in unit.writes}
    # How many of a unit's calls it is tied to, by weights that it or its sources read there.
    tied: dict[Unit, int] = {}
    for unit in units:
        sources = (makers[value] for value in unit.reads if value in makers)
        depths = (min(tied[x], len(shared([x.scope, unit.scope]))) for x in sources)
        is_plain = all(map(is_constant, unit.attributes))
        tied[unit] = max(depths, default=0) if is_plain else len(unit.scope)
    moved: set[Unit] = set()
    for unit in reversed(units):
        users = [x for value in unit.writes for x in readers.get(value, ())]
        if not users:
            continue
        depth = len(shared([unit.scope, *(x.scope for x in users)]))
        serves_own = any(len(shared([unit.scope, x.scope])) > depth for x in users)
        is_size = all(isinstance(value, Size) for value in unit.writes)
        if tied[unit] <= depth < len(unit.scope) and (serves_own or is_size or moved & {*users}):
            unit.scope = unit.scope[:depth]
            moved.add(unit)


def sink_sizes(units: Sequence[Unit]) -> None:
    """A call that is given a tensor reads its sizes itself."""
    readers = readers_of(units)
    calls = {value: {call for x in users for call in x.scope} for value, users in readers.items()}
    for unit in units:
        size = unit.writes[0] if unit.writes else None
        if isinstance(size, Size) and size.source:
            scope = shared(x.scope for value in unit.writes for x in readers.get(value, ()))
            scope = tuple(itertools.takewhile(calls.get(size.source, set()).__contains__, scope))
            if scope[: len(unit.scope)] == unit.scope:
                unit.scope = scope


def defer_sources(units: Sequence[Unit]) -> list[Unit]:
    """What is made from constants alone stands just before its first use."""
    readers = readers_of(units)
    before: dict[Unit, list[Unit]] = collections.defaultdict(list)
    ordered = []
    for unit in units:
        if not unit.reads and len(unit.writes) == 1 and (users := readers.get(unit.writes[0])):
            before[users[0]].append(unit)
        else:
            ordered += [*before[unit], unit]
    return ordered


def settle_leaves(units: Sequence[Unit], values: dict[int, Value]) -> None:
    """A call that is one node without weights becomes `nn.ReLU()` or the like, or else a line."""
    sizes = collections.Counter(call for unit in units for call in unit.scope)
    for unit in units:
        if (
            not unit.scope
            or sizes[unit.scope[-1]] > 1
            or not all(map(is_constant, unit.attributes))
        ):
            continue
        if not _make_layer(unit, values) and not unit.path[-1].isdecimal():
            unit.scope = unit.scope[:-1]


def _make_layer(unit: Unit, values: dict[int, Value]) -> bool:
    line = unit.body[0]
    if len(unit.body) > 1 or not isinstance(line, Statement) or line.unpacks:
        return False
    if len(unit.reads) != 1 or unit.attributes:
        return False
    call, (x,) = _CALL.fullmatch(line.expression), unit.reads
    if call and call[1] in _AS_MODULE and (call[3] or "").count("(") == (call[3] or "").count(")"):
        name, options = _AS_MODULE[call[1]], call[3] or ""
    elif (spelled := _SPELLED.get(line.expression.removeprefix(str(x)))) and (
        x.rank == 4 or spelled[0] == "Flatten"
    ):
        name, options = spelled
    else:
        return False
    layer = Layer(name.lower(), "field", made_by=Constructor(f"nn.{name}", fixed=options))
    values[layer.number] = layer
    unit.body, unit.attributes = [replace(line, expression=f"{layer}({x})")], [layer]
    return True
