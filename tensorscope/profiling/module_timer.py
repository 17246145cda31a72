"""Times the module calls of a pass that has no tracer, and on request its lines."""

import sys
from collections import defaultdict
from collections.abc import Callable, Container, Sequence
from time import perf_counter
from types import FrameType
from typing import Any

import torch

from tensorscope.profiling.clocks import Clock
from tensorscope.profiling.passes import OtherPathError
from tensorscope.record.steps import Site
from tensorscope.torch_compat import patches
from tensorscope.torch_compat.aten_ops import OPERATORS_FILE
from tensorscope.torch_compat.nesting import Arguments
from tensorscope.torch_compat.undo import UndoStack
from tensorscope.tracing.sites import frame_site, is_librarys

OUTSIDE = -1  # in place of a call's number: no module is running


class ModuleTimer:
    """Times each module call of one pass.

    It knows a call by its number in `Record.calls`, whose modules have the given classes.

    Attributes:
        current: The innermost call that is running.
    """

    def __init__(self, classes: Sequence[type], clock: Clock) -> None:
        self.current = OUTSIDE
        self._classes, self._clock, self._mark = [*classes, None], clock, clock.mark
        self._count = 0
        self._marks: list[Any] = []
        self._owners: list[int] = []  # of the time that follows each mark

    def time(self, call: Callable[[], object]) -> dict[int, float]:
        """The seconds of each call, without those of the calls inside it."""
        with UndoStack() as undo:
            patches.run_compiled_code_eagerly(undo)
            patches.hold_for_loop(self, undo)
            self._enter(OUTSIDE)
            _output = call()  # freeing it is no part of the call
            self._enter(OUTSIDE)
        if self._classes[self._count] is not None:
            raise OtherPathError("the call runs other modules each time")
        seconds: dict[int, float] = defaultdict(float)
        for owner, interval in zip(self._owners, self._clock.intervals(self._marks), strict=False):
            seconds[owner] += interval
        return seconds

    def call(self, module: torch.nn.Module, arguments: Arguments, original: Any) -> Any:
        if type(module) is not self._classes[self._count]:  # the tracer saw no call here
            return original(module, *arguments[0], **arguments[1])
        outer = self.current
        self._count += 1
        self._enter(self._count - 1)
        try:
            return original(module, *arguments[0], **arguments[1])
        finally:
            self._enter(outer)

    def function(self, apply: Any, arguments: Arguments) -> Any:
        return apply(*arguments[0], **arguments[1])

    def tap(self, name: str, tensor: Any) -> Any:
        return tensor

    def _enter(self, call: int) -> None:
        self.current = call
        self._owners.append(call)
        self._marks.append(self._mark())


class LineTimer(ModuleTimer):
    """Times each line outside torch too. That slows Python, so the times are only weights.

    Args:
        classes: As for `ModuleTimer`.
        files: Those that lead to an op. Time in any other library is its caller's line's.

    Attributes:
        lines: By call, file and line, the seconds without those of the lines that it led to.
        sites: By file and line.
    """

    def __init__(self, classes: Sequence[type], files: Container[str]) -> None:
        super().__init__(classes, Clock())
        self._files = files
        self.lines: dict[tuple[int, str, int], float] = defaultdict(float)
        self.sites: dict[tuple[str, int], Site] = {}
        self._places: list[tuple[str, int]] = [("", 0)]
        self._since = perf_counter()

    def time(self, call: Callable[[], object]) -> dict[int, float]:
        with UndoStack() as undo:
            undo.callback(sys.settrace, sys.gettrace())
            sys.settrace(self._frame_starts)
            return super().time(call)

    def _enter(self, call: int) -> None:
        self._charge()
        super()._enter(call)

    def _frame_starts(self, frame: FrameType, event: str, argument: object) -> Any:
        if (frame.f_code.co_filename not in self._files and is_librarys(frame)) or _in_op(frame):
            return None
        self._charge()
        self._places.append(("", 0))
        return self._in_frame

    def _in_frame(self, frame: FrameType, event: str, argument: object) -> Any:
        self._charge()
        if event == "return":
            self._places.pop()
        else:
            place = self._places[-1] = (frame.f_code.co_filename, frame.f_lineno)
            if place not in self.sites:
                self.sites[place] = frame_site(frame)
        self._since = perf_counter()
        return self._in_frame

    def _charge(self) -> None:
        now = perf_counter()
        self.lines[(self.current, *self._places[-1])] += now - self._since
        self._since = now


def _in_op(frame: FrameType | None) -> bool:
    """Whether it is the body of a custom op, whose time is its step's."""
    while frame is not None and frame.f_trace is None:
        if frame.f_code.co_filename == OPERATORS_FILE:
            return True
        frame = frame.f_back
    return False
