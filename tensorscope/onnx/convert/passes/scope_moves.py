"""Moves nodes between scopes, where the exporter's choice would read badly."""

import collections
import itertools
import re
from dataclasses import replace

from tensorscope.onnx.convert.constructors import Constructor
from tensorscope.onnx.convert.conversion import Conversion
from tensorscope.onnx.convert.node_code import NodeCode, readers_of
from tensorscope.onnx.convert.patterns.layers import Layer
from tensorscope.onnx.convert.patterns.sizes import SizeVariable
from tensorscope.onnx.convert.state_tensors import is_constant
from tensorscope.onnx.hierarchy.scopes import shared
from tensorscope.onnx.lowering.program import Statement
from tensorscope.onnx.lowering.symbols import Symbol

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
_METHOD_AS_MODULE = {
    ".mean([-1, -2], keepdim=True)": ("AdaptiveAvgPool2d", "1"),
    ".flatten(1)": ("Flatten", ""),
    ".mean((2, 3), keepdim=True)": ("AdaptiveAvgPool2d", "1"),
}


def sink_quantizers(conversion: Conversion) -> None:
    """A quantizer names its node after the value, and so after the module that made it."""
    nodes = conversion.nodes
    readers = readers_of(nodes)
    for node in nodes:
        if node.body[0].origin.op_type == "DynamicQuantizeLinear":
            node.scope = shared(x.scope for value in node.writes for x in readers.get(value, ()))


def hoist_shared(conversion: Conversion) -> None:
    """An optimizer leaves what every block computes alike, such as a mask, in the first block.

    What has no weights and serves several calls goes to their caller, with all that it needs,
    provided that nothing else in the call comes before it.
    """
    nodes = conversion.nodes
    readers, makers = readers_of(nodes), {value: node for node in nodes for value in node.writes}
    # How many of a node's calls it is tied to, by weights that it or its sources read there.
    tied: dict[NodeCode, int] = {}
    for node in nodes:
        sources = (makers[value] for value in node.reads if value in makers)
        depths = (min(tied[x], len(shared([x.scope, node.scope]))) for x in sources)
        is_plain = all(map(is_constant, node.attributes))
        tied[node] = max(depths, default=0) if is_plain else len(node.scope)
    moved: set[NodeCode] = set()
    for node in reversed(nodes):
        users = [x for value in node.writes for x in readers.get(value, ())]
        if not users:
            continue
        depth = len(shared([node.scope, *(x.scope for x in users)]))
        serves_own = any(len(shared([node.scope, x.scope])) > depth for x in users)
        is_size = all(isinstance(value, SizeVariable) for value in node.writes)
        if tied[node] <= depth < len(node.scope) and (serves_own or is_size or moved & {*users}):
            node.scope = node.scope[:depth]
            moved.add(node)


def sink_sizes(conversion: Conversion) -> None:
    """A call that is given a tensor reads its sizes itself."""
    nodes = conversion.nodes
    readers = readers_of(nodes)
    calls = {value: {call for x in users for call in x.scope} for value, users in readers.items()}
    for node in nodes:
        size = node.writes[0] if node.writes else None
        if isinstance(size, SizeVariable) and size.source:
            scope = shared(x.scope for value in node.writes for x in readers.get(value, ()))
            scope = tuple(itertools.takewhile(calls.get(size.source, set()).__contains__, scope))
            if scope[: len(node.scope)] == node.scope:
                node.scope = scope


def defer_constants(conversion: Conversion) -> None:
    """What is made from constants alone stands just before its first use."""
    nodes = conversion.nodes
    readers = readers_of(nodes)
    before: dict[NodeCode, list[NodeCode]] = collections.defaultdict(list)
    ordered = []
    for node in nodes:
        if not node.reads and len(node.writes) == 1 and (users := readers.get(node.writes[0])):
            before[users[0]].append(node)
        else:
            ordered += [*before[node], node]
    conversion.nodes = ordered


def simplify_leaf_modules(conversion: Conversion) -> None:
    """A call that is one node without weights becomes `nn.ReLU()` or the like, or else a line."""
    nodes = conversion.nodes
    sizes = collections.Counter(call for node in nodes for call in node.scope)
    for node in nodes:
        if (
            not node.scope
            or sizes[node.scope[-1]] > 1
            or not all(map(is_constant, node.attributes))
        ):
            continue
        if not _make_layer(node, conversion.values) and not node.path[-1].isdecimal():
            node.scope = node.scope[:-1]


def _make_layer(node: NodeCode, values: dict[int, Symbol]) -> bool:
    line = node.body[0]
    if len(node.body) > 1 or not isinstance(line, Statement) or line.unpacks:
        return False
    if len(node.reads) != 1 or node.attributes:
        return False
    call, (x,) = _CALL.fullmatch(line.expression), node.reads
    if call and call[1] in _AS_MODULE and (call[3] or "").count("(") == (call[3] or "").count(")"):
        name, options = _AS_MODULE[call[1]], call[3] or ""
    elif (spelled := _METHOD_AS_MODULE.get(line.expression.removeprefix(str(x)))) and (
        x.rank == 4 or spelled[0] == "Flatten"
    ):
        name, options = spelled
    else:
        return False
    layer = Layer(name.lower(), "field", made_by=Constructor(f"nn.{name}", fixed=options))
    values[layer.number] = layer
    node.body, node.attributes = [replace(line, expression=f"{layer}({x})")], [layer]
    return True
