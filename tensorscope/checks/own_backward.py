"""Places an error of the user's own backward pass at the custom function that raised it."""

from dataclasses import replace

from tensorscope.checks.crashes.variables import innermost
from tensorscope.checks.gradients import BAD_RETURN, BAD_RETURN_HINT, backward_error
from tensorscope.checks.located import at_step, finding
from tensorscope.record.exceptions import message_of
from tensorscope.record.findings import Cause, Finding
from tensorscope.record.function_steps import FunctionStep
from tensorscope.record.steps import Record
from tensorscope.tracing.failure import Failure
from tensorscope.tracing.nodes import is_custom, step_finder
from tensorscope.tracing.sites import is_users
from tensorscope.tracing.source import place


def in_custom_backward(failure: Failure, record: Record) -> Finding | None:
    """That pass is not traced, so the traceback and torch's message have to show the function."""
    if failure.step is None or failure.step.op not in ("backward", "grad") or not record.complete:
        return None
    violation, message = backward_error(failure.error), message_of(failure.error)
    if BAD_RETURN.search(message):
        functions = (x for x in reversed(record.steps) if isinstance(x, FunctionStep))
        named = next((x for x in functions if f" {x.func.__name__}Backward " in message), None)
        found = finding(violation, cause=Cause(hint=BAD_RETURN_HINT))
        return None if named is None else at_step(found, named)
    frame, site = innermost(failure.error), None
    for each in frame.outwards() if frame else ():
        site = site or (each.site if is_users(each.site.file) else None)
        node = each.frame.f_locals.get("self")
        if site and is_custom(node) and (step := step_finder(record)(node)):
            cause = Cause(f"The function was called at {place(step.site)}.", step.index)
            return replace(at_step(finding(violation, cause=cause), step), site=site)
    return None
