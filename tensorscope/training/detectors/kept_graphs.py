"""Autograd graphs that outlive their iterations."""

import gc
import inspect
import itertools
import linecache
import re
import sys
import traceback
import weakref
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from types import CodeType
from typing import Any

import torch

from tensorscope.checks.catalog import define
from tensorscope.record.steps import Site
from tensorscope.torch_compat.internals import MODULE_MEMBERS
from tensorscope.torch_compat.nesting import first_tensor, tensors_in
from tensorscope.torch_compat.undo import UndoStack
from tensorscope.tracing.backward import autograd_graph
from tensorscope.tracing.sites import is_own
from tensorscope.training.detectors.detector import Detector, Loop
from tensorscope.training.events import Backward, Call, Update

GRAPH_KEPT = define("graph-kept", "The graphs of old iterations pile up.", "warning")

_KEY = "tensorscope iteration"
_MAX_ALIVE = 6  # iterations; a loop's own variables hold two, and a best loss one more
_KEEPS = "`{}` keeps tensors that require gradients, and each holds its graph."
_DEEPEST, _LONGEST = 3, 64  # of the search for the variable


class _Marker:
    """Lives as long as the autograd node that holds it."""

    def __init__(self, iteration: int) -> None:
        self.iteration = iteration


class KeptGraphs(Detector):
    """Marks both ends of each iteration's graph, and counts the marks that survive.

    A validation without `no_grad` has no iterations, so there each call of one line gets a mark.
    """

    checks = (GRAPH_KEPT,)
    min_updates = _MAX_ALIVE

    def __init__(self, loop: Loop) -> None:
        super().__init__(loop)
        self._markers: list[weakref.ref[_Marker]] = []
        self._current: weakref.ref[_Marker] | None = None
        self._limit = _MAX_ALIVE
        self._validation: dict[Site, list[weakref.ref[_Marker]]] = {}  # since the last pass
        self._judged: set[Site] = set()
        self._piled_up: tuple[_Marker, str, Site] | None = None  # unless a pass goes through them

    def after_call(self, call: Call, output: Any) -> None:
        if not (call.trains and self._limit):
            return
        if not getattr(call.module, "training", True) and call.site not in self._judged:
            self._follow_validation(call, _node_of(first_tensor(output)))
        elif not (self._current and self._current()):
            self._mark(_node_of(first_tensor(output)))

    def before_backward(self, backward: Backward, undo: UndoStack) -> None:
        if self._piled_up is not None:
            if all(_KEY not in x.metadata for x in backward.nodes):
                self.finish()
            self._piled_up = None
        self._validation = {}
        # Whatever is kept of the forward pass holds the node that it began with.
        first = next((x for x in reversed(backward.nodes) if x.next_functions), None)
        self._mark(_node_of(backward.losses[0]))
        self._mark(first)

    def differentiated(self, inputs: Sequence[torch.Tensor]) -> None:
        self._validation, self._piled_up = {}, None

    def finish(self) -> None:
        if self._piled_up is not None:
            marker, name, site = self._piled_up
            violation = GRAPH_KEPT(
                f"The graphs of {_MAX_ALIVE} calls in eval mode were alive at once, with all their "
                "activations, and no `backward` has used them.",
                hint="Validate under `torch.no_grad()`.",
            )
            self.loop.report(violation, site, marker.iteration, cause=_KEEPS.format(name))

    def after_update(self, update: Update) -> None:
        if not update.unchecked or not self._limit:
            return
        self.loop.checked.add(GRAPH_KEPT.code)
        self._current = None
        if len(self._alive()) < self._limit:
            return
        gc.collect()  # a cycle is garbage, which nothing of the loop's keeps
        if len(alive := self._alive()) < _MAX_ALIVE:
            self._limit *= 4
            return
        self._limit = 0
        name, site = _keeper() or ("", None)
        violation = GRAPH_KEPT(
            f"The graphs of {len(alive)} iterations are alive, and each iteration adds to them.",
            hint="Keep `loss.item()` or `tensor.detach()` instead.",
        )
        cause = _KEEPS.format(name)
        where = site or update.unchecked[-1].site
        self.loop.report(violation, where, alive[0].iteration, cause=cause * bool(name))

    def _alive(self) -> list[_Marker]:
        self._markers = [x for x in self._markers if x() is not None]
        return [marker for x in self._markers if (marker := x()) is not None]

    def _mark(self, node: Any) -> None:
        if node is not None and self._limit and _KEY not in node.metadata:
            if not (marker := self._current and self._current()):
                marker = _Marker(self.loop.iterations.number)
                self._current = weakref.ref(marker)
                self._markers = [*self._markers[-100 * self._limit :], self._current]
            node.metadata[_KEY] = marker

    def _follow_validation(self, call: Call, node: Any) -> None:
        # A state that is carried from call to call is generation.
        if node is None or any(x.requires_grad for _, x in tensors_in(call.arguments)):
            return
        alive = [x for x in self._validation.get(call.site, ()) if x() is not None]
        marker = node.metadata.setdefault(_KEY, _Marker(self.loop.iterations.number))
        self._validation[call.site] = [*alive, weakref.ref(marker)]
        if len(alive) == _MAX_ALIVE:
            self._judged.add(call.site)
            if keeper := _keeper():
                self._piled_up = marker, keeper[0], keeper[1] or call.site


def _node_of(tensor: torch.Tensor | None) -> Any:
    # Asking for `grad_fn` raises for a view that autograd has given up on.
    with suppress(RuntimeError):
        return None if tensor is None else tensor.grad_fn


def _keeper() -> tuple[str, Site | None] | None:
    """The variable of the user's running code that leads to the old graphs, and its line."""
    frames = [x for x, _ in traceback.walk_stack(sys._getframe()) if is_own(x.f_code.co_filename)]
    seen: set[int] = set()
    for frame in frames:
        code = frame.f_code
        used = {name: x for name, x in frame.f_globals.items() if name in code.co_names}
        for name, value in (used | dict(frame.f_locals)).items():
            if not name.startswith("_") and (found := _search(value, name, None, _DEEPEST, seen)):
                path, holder = found
                methods = inspect.getmembers_static(type(holder), inspect.isfunction)
                codes = [x.__code__ for key, x in methods if key != "__init__"]
                word = re.findall(r"[A-Za-z_]\w*", re.sub(r"\[.*?\]", "", path))[-1]
                lines = [*_lines_keeping(name, [code]), *_lines_keeping(word, codes)]
                if isinstance(holder, torch.nn.Module):
                    lines = [*_lines_keeping(word, [*codes, code])]
                return path, min(lines, key=_takes_values, default=None)
    return None


def _search(
    value: object, path: str, holder: object, depth: int, seen: set[int]
) -> tuple[str, object] | None:
    """The path to what holds several iterations' graphs, and the object whose attribute that is."""
    kind = type(value)  # not isinstance, which would wake a lazy proxy
    if id(value) in seen:
        return None
    seen.add(id(value))
    members: list[tuple[str, object, object]] = []
    if issubclass(kind, list | tuple | deque | dict):
        items = value.items() if issubclass(kind, dict) else enumerate(value)  # type: ignore[attr-defined,arg-type]
        members = [(f"{path}[{key!r}]", x, holder) for key, x in itertools.islice(items, _LONGEST)]
    elif issubclass(kind, torch.nn.Module) or _is_own(kind):
        attributes = [*getattr(value, "__dict__", {}).items()]
        if isinstance(value, torch.nn.Module):
            attributes += [*value.named_buffers(recurse=False), *value.named_children()]
        members = [(f"{path}.{k}", x, value) for k, x in attributes if k not in MODULE_MEMBERS]
    for inner_path, inner, owner in members if depth else ():
        if found := _search(inner, inner_path, owner, depth - 1, seen):
            return found
    if issubclass(kind, torch.Tensor):
        tensors = [value]
    elif issubclass(kind, list | tuple | deque | dict):
        tensors = [x for _, inner, _ in members for _, x in tensors_in(inner, objects=False)]
    else:
        return None
    nodes = autograd_graph([x for x in tensors if x.grad_fn is not None])  # type: ignore[attr-defined,misc]
    markers = {node.metadata[_KEY] for node in nodes if _KEY in node.metadata}
    return (path, holder) if len(markers) >= _MAX_ALIVE // 2 else None


def _is_own(kind: type) -> bool:
    functions = (x for x in vars(kind).values() if inspect.isfunction(x))
    return any(is_own(x.__code__.co_filename) for x in functions)


def _lines_keeping(name: str, codes: list[CodeType]) -> Iterator[Site]:
    target = rf"\b{re.escape(name)}\b(\[.*?\]|\.\w+)*"
    keeps = re.compile(
        rf"{target}(\s*[-+*]=|\.(append|extend|add|update|push)\w*\(|\s*=.*{target})"
    )
    stores = re.compile(rf"\b{re.escape(name)}\[.*\]\s*=[^=]")
    for code in (x for x in codes if is_own(x.co_filename)):
        for line in sorted({line for *_, line in code.co_lines() if line}):
            text = linecache.getline(code.co_filename, line)
            if keeps.search(text) or stores.search(text):
                yield Site(code.co_filename, line)


def _takes_values(site: Site) -> bool:
    """Such a line is the last to be blamed."""
    text = linecache.getline(site.file, site.line)
    return bool(re.search(r"\.(item|detach)\(\)\)*\s*(#.*)?$", text))
