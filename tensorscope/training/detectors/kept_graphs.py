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
from collections.abc import Iterator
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
_DEEPEST, _LONGEST = 3, 64  # of the search for the variable


class _Marker:
    """Lives as long as the autograd node that holds it."""

    def __init__(self, iteration: int) -> None:
        self.iteration = iteration


class KeptGraphs(Detector):
    """Marks each iteration's first output and its losses, and counts the marks that survive."""

    checks = (GRAPH_KEPT,)

    def __init__(self, loop: Loop) -> None:
        super().__init__(loop)
        self._markers: list[weakref.ref[_Marker]] = []
        self._current: weakref.ref[_Marker] | None = None
        self._limit = _MAX_ALIVE

    def after_call(self, call: Call, output: Any) -> None:
        if call.trains and not (self._current and self._current()):
            self._mark(first_tensor(output))

    def before_backward(self, backward: Backward, undo: UndoStack) -> None:
        self._mark(backward.losses[0])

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
        cause = f"`{name}` keeps tensors that require gradients, and each holds its graph."
        where = site or update.unchecked[-1].site
        self.loop.report(violation, where, alive[0].iteration, cause=cause * bool(name))

    def _alive(self) -> list[_Marker]:
        self._markers = [x for x in self._markers if x() is not None]
        return [marker for x in self._markers if (marker := x()) is not None]

    def _mark(self, tensor: torch.Tensor | None) -> None:
        # Asking for `grad_fn` raises for a view that autograd has given up on.
        with suppress(RuntimeError):
            node: Any = tensor.grad_fn if tensor is not None and self._limit else None
            if node is not None and _KEY not in node.metadata:
                if not (marker := self._current and self._current()):
                    marker = _Marker(self.loop.iterations.number)
                    self._current = weakref.ref(marker)
                    self._markers = [*self._markers[-100 * self._limit :], self._current]
                node.metadata[_KEY] = marker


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
                lines = itertools.chain(_lines_keeping(name, [code]), _lines_keeping(word, codes))
                return path, next(lines, None)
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
        attributes = getattr(value, "__dict__", {}).items()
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
            is_safe = re.search(r"\.(item|detach)\(\)\)*\s*(#.*)?$", text)
            if (keeps.search(text) or stores.search(text)) and not is_safe:
                yield Site(code.co_filename, line)
