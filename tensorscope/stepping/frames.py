"""Finds the frame to show at a pause, and whether an error is about to be caught."""

import ast
import linecache
import re
from collections.abc import Iterable, Iterator
from types import FrameType

from tensorscope.torch_compat.composites import is_opened
from tensorscope.tracing.sites import is_machinery, is_users


def model_frames(frame: FrameType | None, boundary: FrameType | None) -> Iterator[FrameType]:
    """The frames of the pass from this one outwards, without the tracer's."""
    while frame is not None and frame is not boundary:
        if not is_machinery(frame.f_code):
            yield frame
        frame = frame.f_back


def frame_to_show(frames: Iterable[FrameType]) -> FrameType | None:
    """The user's own, or that of a composite which was stepped into. Failing those, a forward."""
    forward = None
    for frame in frames:
        if is_users(frame.f_code.co_filename) or is_opened(frame):
            return frame
        if forward is None and frame.f_code.co_name == "forward":
            forward = frame
    return forward


def will_be_caught(error: Exception, frames: Iterable[FrameType]) -> bool:
    """Read from the source, since by the time that it is certain the frames have returned."""
    classes = {kind.__name__.lstrip("_") for kind in type(error).__mro__}
    return any(
        kind is None or classes.intersection(re.findall(r"\w+", ast.unparse(kind)))
        for frame in frames
        for kind in _handled_types(frame)
    )


def _handled_types(frame: FrameType) -> Iterator[ast.expr | None]:
    """What each `except` or `suppress` around the frame's line names; None for a bare `except`."""
    if not is_users(frame.f_code.co_filename):
        return
    try:
        tree = ast.parse("".join(linecache.getlines(frame.f_code.co_filename)))
    except SyntaxError:  # the file has been edited since
        return
    first, here = frame.f_code.co_firstlineno, frame.f_lineno
    blocks = (node for node in ast.walk(tree) if isinstance(node, ast.Try | ast.With))
    for block in blocks:
        if not first <= block.lineno <= here <= (block.body[-1].end_lineno or 0):
            continue
        if isinstance(block, ast.Try):
            yield from (x.type for x in block.handlers if not isinstance(x.body[-1], ast.Raise))
        else:
            yield from (x.context_expr for x in block.items if "suppress(" in ast.unparse(x))
