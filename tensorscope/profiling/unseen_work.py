"""Notices work that a call does where no op of it can be counted: in NumPy, or on other threads."""

import threading
from collections.abc import Iterable

import torch
from torch.utils.hooks import RemovableHandle

from tensorscope.record.notation import listed
from tensorscope.record.op_traits import EXPOSING
from tensorscope.record.steps import Gap, Step
from tensorscope.torch_compat.nesting import Arguments
from tensorscope.torch_compat.undo import UndoStack
from tensorscope.tracing.observer import Observer
from tensorscope.tracing.ops import Op
from tensorscope.tracing.source import line_label
from tensorscope.tracing.tracer import Tracer

_LEFT_OUT = "What is computed there counts in the time, but not in the FLOPs or the memory."


class UnseenWork(Observer):
    """Collects the lines that hand a tensor out of torch, and the modules that run elsewhere."""

    def __init__(self, modules: Iterable[torch.nn.Module]) -> None:
        self._known = set(map(type, modules))  # by class, since `DataParallel` runs replicas
        self._thread = threading.get_ident()
        self._lines: dict[str, None] = {}
        self._classes: dict[str, None] = {}

    def watch_threads(self, undo: UndoStack) -> None:
        handles: list[RemovableHandle] = []  # so that no interrupt comes between the two
        undo.callback(lambda: list(map(RemovableHandle.remove, handles)))
        handles.append(torch.nn.modules.module.register_module_forward_pre_hook(self._called))

    def op_starts(self, tracer: Tracer, step: Step, op: Op, arguments: Arguments) -> None:
        if op.name in EXPOSING and tracer.function is None:  # whose own step will say so
            self._lines[line_label(step.site)] = None

    def gaps(self) -> list[Gap]:
        texts = (
            self._lines and f"Tensors are handed to NumPy at {listed(self._lines, most=3)}.",
            self._classes and f"Other threads run {listed(self._classes, most=3)}.",
        )
        return [Gap("skipped", f"{text} {_LEFT_OUT}") for text in texts if text]

    def _called(self, module: torch.nn.Module, args: object) -> None:
        if threading.get_ident() != self._thread and type(module) in self._known:
            self._classes[type(module).__name__] = None
