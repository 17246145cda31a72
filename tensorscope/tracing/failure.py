"""Reads where an error happened from its traceback.

The tracer keeps nothing about a failed call, since the model may catch the error and go on. If the
error does get out, the tracer's own frames in the traceback still hold the live arguments.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import FrameType, TracebackType
from typing import Any

from tensorscope.record.steps import NOWHERE, ModuleCall, Site, Step
from tensorscope.torch_compat.global_state import Modes
from tensorscope.tracing.calls import CallStack
from tensorscope.tracing.observer import Arguments
from tensorscope.tracing.sites import is_machinery, is_users, site_at
from tensorscope.tracing.tracer import Tracer


@dataclass
class Failure:
    """An error with everything that is still alive around it. Do not keep one."""

    error: BaseException
    modes: Modes  # as they were at the op: the model's own `with` blocks have ended since
    step: Step | None = None  # None if no op raised it
    arguments: Arguments = ((), {})  # of that step, else of the call
    call: ModuleCall | None = None  # the innermost one
    target: Callable[..., Any] | None = None
    site: Site = NOWHERE  # the innermost place in the user's code
    raised_at: Site = NOWHERE  # the innermost place of all
    frame: FrameType | None = None  # of `raised_at`


def read_failure(error: BaseException, tracer: Tracer, caller: Site) -> Failure:
    """`caller` is the line that started the run, for a model made only of torch's modules."""
    failure = Failure(error, Modes.now(), site=caller)
    for entry in _entries(error):
        frame = entry.tb_frame
        code = frame.f_code
        if code is Tracer.run_op.__code__ and frame.f_locals["self"] is tracer:
            step = frame.f_locals.get("step")
            if step is not None and step.failed:
                failure.step, failure.arguments = step, frame.f_locals["arguments"]
                failure.call, failure.site = step.call, step.site
                failure.modes = tracer.modes_at_failure
                break
        elif code is CallStack.run.__code__ and frame.f_locals["tracer"] is tracer:
            members = frame.f_locals
            failure.call, failure.target = members.get("call"), members["target"]
            failure.arguments = (members["args"], members["kwargs"])
        elif not is_machinery(code):
            failure.frame = frame
            failure.raised_at = site_at(frame, entry.tb_lineno, entry.tb_lasti)
            if is_users(code.co_filename):
                failure.site = failure.raised_at
    return failure


def hide_tracer_frames(error: BaseException) -> None:
    """Leave the traceback as it would be without the tracer. Its head has to stay."""
    for link in _chain(error):
        entry = link.__traceback__
        while entry is not None:
            following = entry.tb_next
            while following is not None and is_machinery(following.tb_frame.f_code):
                following = following.tb_next
            entry.tb_next = following
            entry = following


def release_frames(error: BaseException) -> None:
    """Keep the traceback's lines but drop its variables, which hold the model's activations."""
    cleared = set()
    for link in _chain(error):
        for entry in _own_entries(link):
            # The tracer's frames are out of the traceback, but still the callers of those in it.
            frame: FrameType | None = entry.tb_frame
            while frame is not None and frame not in cleared:
                try:
                    frame.clear()
                except RuntimeError:  # it is still running, and so are its callers
                    break
                frame.f_locals  # noqa: B018  before Python 3.13, this refreshes a stale copy
                cleared.add(frame)
                frame = frame.f_back


def _entries(error: BaseException) -> Iterator[TracebackType]:
    """The traceback, continued into the error that it was explicitly raised from."""
    link: BaseException | None = error
    seen = set()
    while link is not None and id(link) not in seen:
        seen.add(id(link))
        yield from _own_entries(link)
        link = link.__cause__


def _own_entries(error: BaseException) -> Iterator[TracebackType]:
    entry = error.__traceback__
    while entry is not None:
        yield entry
        entry = entry.tb_next


def _chain(error: BaseException) -> list[BaseException]:
    links = [error]
    for link in links:
        following = link.__cause__ or link.__context__
        if following is not None and all(following is not seen for seen in links):
            links.append(following)
    return links
