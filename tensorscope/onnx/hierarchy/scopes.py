"""Which module of the original model each node came from, by what its exporter left behind."""

import ast
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import takewhile

import onnx_ir as ir

from tensorscope.codegen.names import graph_names
from tensorscope.onnx.graph_walk import graphs, subgraphs
from tensorscope.onnx.hierarchy.slash_names import SlashNames
from tensorscope.onnx.reader.limits import MAX_NESTED
from tensorscope.onnx.reader.text import text
from tensorscope.record.graph import Cluster

Calls = tuple[Cluster, ...]

_FRAME = re.compile(r'^ *File "(.*)", line (\d{1,9})', re.MULTILINE)
_CONVERSIONS = (
    *("Cast", "Identity", "Transpose", "Reshape", "Flatten", "Squeeze", "Unsqueeze"),
    *("QuantizeLinear", "DequantizeLinear", "DynamicQuantizeLinear"),
)
_IN_TORCH = re.compile(r"-packages[/\\]torch[/\\]|^<")


@dataclass(frozen=True, slots=True)
class Origin:
    """The module calls and the source line that a node came from."""

    calls: Calls = ()  # the module calls around the node, outermost first, without the root
    file: str = ""  # the innermost frame outside torch, on the machine that exported the model
    line: int | None = None

    @property
    def module(self) -> str:
        """The path in the original's `named_modules()`; empty for the root."""
        return self.calls[-1].module if self.calls else ""


def origins(model: ir.Model) -> dict[ir.Node, Origin]:
    """The origin of every node, in subgraphs and functions too.

    A Conv that was fused with its BatchNorm belongs to the norm if torch's dynamo exporter wrote
    the file, and to the convolution if the older one did. Either way it gives the norm's output.
    """
    bodies = list(graphs(model))
    names = SlashNames([node for graph in bodies for node in graph])
    clusters = _Clusters(is_in_call_order(model))
    found: dict[ir.Node, Origin] = {}
    around: dict[ir.Graph, Calls] = {}
    for graph in bodies:
        stated: dict[ir.Node, Calls] = {}
        for node in graph:
            if (modules := _dynamo_modules(node)) is not None:
                stated[node] = clusters.entered(modules)
            elif node.op_type.endswith("QuantizeLinear") and "_output_" in (node.name or ""):
                continue  # a quantizer named it after the value that it reads, not the reader
            elif named := names.modules(node.name or ""):
                stated[node] = clusters.numbered(*named)
        if stated:
            _adopt_unscoped(graph, stated)
        for node in graph:
            calls = stated.get(node) or around.get(graph, ())
            found[node] = Origin(calls, *_source(node))
            around.update((subgraph, calls) for _, subgraph in subgraphs(node))
    return found


def is_in_call_order(model: ir.Model) -> bool:
    """Other tools reorder nodes, and then a return to a module is no sign of another call."""
    return model.producer_name == "pytorch"


def root_class(model: ir.Model) -> str:
    """The name of the exported module's class; empty if the file does not say."""
    classes = (_strings(node, "class_hierarchy") for node in model.graph)
    return next((names[0].rpartition(".")[2] for names in classes if len(names) > 1), "")


def shared(several: Iterable[Calls]) -> Calls:
    """The calls that lie around all of them."""
    levels = takewhile(lambda level: len(set(level)) == 1, zip(*several, strict=False))
    return tuple(level[0] for level in levels)


class _Clusters:
    """Makes one `Cluster` for each call of a module."""

    def __init__(self, in_call_order: bool) -> None:
        self._in_call_order = in_call_order
        self._names = graph_names()
        self._made: dict[tuple[str, str, int], Cluster] = {}
        self._open: Calls = ()

    def entered(self, modules: Sequence[tuple[str, str]]) -> Calls:
        """Coming back to a module after leaving it starts another call."""
        calls: Calls = ()
        for level, (path, kind) in enumerate(modules):
            parent = calls[-1].name if calls else ""
            key = (parent, path, 0)
            if self._in_call_order and self._made.get(key) not in self._open[level : level + 1]:
                self._made.pop(key, None)
            calls += (self._cluster(key, kind),)
        self._open = calls
        return calls

    def numbered(self, paths: Sequence[str], call: int) -> Calls:
        calls: Calls = ()
        for level, path in enumerate(paths, 1):
            parent = calls[-1].name if calls else ""
            calls += (self._cluster((parent, path, call if level == len(paths) else 0), ""),)
        return calls

    def _cluster(self, key: tuple[str, str, int], kind: str) -> Cluster:
        if key not in self._made:
            parent, path, _ = key
            self._made[key] = Cluster(self._names.claim(path), path, kind, parent)
        return self._made[key]


def _dynamo_modules(node: ir.Node) -> list[tuple[str, str]] | None:
    paths, classes = _strings(node, "name_scopes"), _strings(node, "class_hierarchy")
    if not paths:
        return None
    if len(classes) != len(paths):
        classes = [""] * len(paths)
    modules = zip(paths[:-1], classes[:-1], strict=True)  # the last entry is the op itself
    return [(path, kind.rpartition(".")[2]) for path, kind in modules if path][:MAX_NESTED]


def _strings(node: ir.Node, key: str) -> list[str]:
    if not (written := node.metadata_props.get(f"pkg.torch.onnx.{key}")):
        return []
    try:
        items = ast.literal_eval(written)
    except (ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
        return []
    return items if isinstance(items, list) and all(isinstance(x, str) for x in items) else []


def _source(node: ir.Node) -> tuple[str, int | None]:
    frames = _FRAME.findall(text(node.metadata_props.get("pkg.torch.onnx.stack_trace", "")))
    own = [(file, int(line)) for file, line in frames if not _IN_TORCH.search(file)]
    return own[-1] if own else ("", None)


def _adopt_unscoped(graph: ir.Graph, stated: dict[ir.Node, Calls]) -> None:
    """Put each node that a tool added without a scope into the calls around its neighbours.

    A conversion goes with its readers. A node that computes must also lie after a node of those
    calls, or the first module would take in all that comes before it.
    """
    after: dict[ir.Node, Calls] = {}  # the calls around the nearest scoped nodes upstream
    from_inputs: set[ir.Node] = set()
    for node in (x for x in graph if x not in stated):
        known = (stated.get(x, after.get(x)) for x in node.predecessors())
        if upstream := [calls for calls in known if calls is not None]:
            after[node] = shared(upstream)
        elif any(
            x.producer() in from_inputs or (x.is_graph_input() and not x.is_initializer())
            for x in node.inputs
            if x
        ):
            from_inputs.add(node)
    for node in (x for x in reversed(graph) if x not in stated):
        if readers := [stated[x] for x in node.successors() if x in stated]:
            writers = [stated[x] for x in node.predecessors() if x in stated]
            if node.op_type not in _CONVERSIONS and (node in after or node in from_inputs):
                writers = [after.get(node, ())]
            stated[node] = shared(readers + writers)
