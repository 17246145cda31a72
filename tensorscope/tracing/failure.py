"""Reads where an error happened from its traceback.

The tracer keeps nothing about a failed call, since the model may catch the error and go on. If the
error does get out, the tracer's frames in the traceback still hold the live arguments.
"""

from collections.abc import Callable
from dataclasses import dataclass
from types import FrameType
from typing import Any

from tensorscope.record.exceptions import exception_chain, traceback_entries
from tensorscope.record.steps import NOWHERE, ModuleCall, Site, Step
from tensorscope.torch_compat.global_state import Modes
from tensorscope.torch_compat.nesting import Arguments
from tensorscope.tracing.sites import is_machinery, is_users, site_at, users_site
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
    links = exception_chain(error, explicit=True)
    callers: dict[
        FrameType, Site
    ] = {}  # a cause's traceback starts again at the frame that caught it
    for entry in (entry for link in links for entry in traceback_entries(link)):
        frame = entry.tb_frame
        code = frame.f_code
        if not callers and not is_machinery(code):  # a `with` block, which has moved on since
            callers[frame] = users_site(frame.f_back)
        above = callers.setdefault(frame, failure.site)
        if failed := tracer.failures.at(frame):
            failure.call, failure.arguments = failed.call, failed.arguments
            if failed.step is not None and failed.modes is not None:
                if failed.step.site == failure.site:  # the traceback has more of the path
                    failed.step.site = failure.site
                failure.step, failure.site, failure.modes = (
                    failed.step,
                    failed.step.site,
                    failed.modes,
                )
                break
            failure.target = failed.target
        elif not is_machinery(code):
            failure.frame = frame
            failure.raised_at = site_at(frame, entry.tb_lineno, entry.tb_lasti, above)
            if is_users(code.co_filename):
                failure.site = failure.raised_at
    return failure


def hide_tracer_frames(error: BaseException) -> None:
    """Leave the traceback as it would be without the tracer. Its head has to stay."""
    for link in exception_chain(error):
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
    for link in exception_chain(error):
        for entry in traceback_entries(link):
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
