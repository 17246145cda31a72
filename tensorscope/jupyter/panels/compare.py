"""Starting a comparison or a bisection, and what the latest one found."""

import functools
import math
from collections.abc import Callable

from tensorscope.api import bisection
from tensorscope.api.comparison import Comparison, compare, result_of
from tensorscope.api.trace import run_of
from tensorscope.errors import UsageError
from tensorscope.jupyter.current import current
from tensorscope.jupyter.panels.model import loaded_as, scope_of
from tensorscope.jupyter.panels.serialization import Json, place_json
from tensorscope.jupyter.viewer import Viewer, serial
from tensorscope.session.workspace import workspace
from tensorscope.tracing.source import line_text
from tensorscope.views.reports.bisection import outcome, remedy
from tensorscope.views.reports.comparison import error_text, size, summary

_MAX_ROWS = 100
_MAX_POINTS = 150
_LEAD = 2  # rows before the first that adds error


def state() -> Json | None:
    """The latest comparison's badge."""
    if (diff := current.comparison) is None:
        return None
    verdict = result_of(diff).verdict
    return {"id": serial(diff), "badge": (verdict.level, verdict.badge)}


def plan_state() -> Json | None:
    """The latest bisection's badge."""
    if (found := current.bisection) is None:
        return None
    verdict = bisection.plan_of(found).verdict
    return {"id": serial(found), "badge": (verdict.level, verdict.badge)}


def start(viewer: Viewer, source: str | None, device: str, dtype: str) -> None:
    """Compare `source` with the latest trace's model, on that trace's inputs."""
    _with_candidate(compare, viewer, source, device, dtype)


def bisect(viewer: Viewer, source: str | None, device: str, dtype: str, target: str) -> None:
    """Bisect the same two models that `start` compares."""
    try:
        number = float(target)
    except ValueError:
        raise UsageError(f"The target is a relative error, such as 0.01, not {target!r}.") from None
    _with_candidate(
        functools.partial(bisection.bisect, target=number), viewer, source, device, dtype
    )


def _with_candidate(
    action: Callable[..., object], viewer: Viewer, source: str | None, device: str, dtype: str
) -> None:
    model, (args, kwargs) = run_of(viewer.require_trace()).require_replayer().first_call()
    before = current.scope
    try:
        reference = scope_of(model)
        action(reference, loaded_as(source or reference, device, dtype), *args, kwargs=kwargs)
    finally:
        if before is not None:
            workspace.announce(before)  # loading made the candidate current


def details(viewer: Viewer) -> Json:
    """The headline, the first divergence and the rows around it."""
    result = result_of(latest_comparison())
    first, rows = result.first, result.rows
    at = next((number for number, row in enumerate(rows) if row is first), None)
    shown = [*enumerate(rows)][max((at or 0) - _LEAD, 0) :][:_MAX_ROWS]
    return {
        "title": f"{result.reference} against {result.candidate}",
        "headline": result.verdict.headline,
        "caveats": [caveat.text for caveat in result.caveats],
        "first": first
        and {
            "op": first.op,
            "module": first.module,
            "code": line_text(first.site.shown)[:400],
            "place": place_json(first.site),
            "cause": first.cause,
            "size": size(first),
        },
        "summary": summary(result),
        "notes": result.notes,
        "curve": _curve([row.rel_error for row in rows]),
        "marker": None if at is None else (at + 0.5) / len(rows),
        "rows": [
            [number, row.op, row.module, row.status, error_text(row.rel_error)]
            for number, row in shown
        ],
        "total": len(rows),
    }


def plan(viewer: Viewer) -> Json:
    """The latest bisection's parts, its curve and the Python to paste."""
    if current.bisection is None:
        raise UsageError("That bisection is no longer in the kernel.")
    found = bisection.plan_of(current.bisection)
    rows, (how, code) = [x for x in found.rows if x.in_plan], remedy(found)
    return {
        "title": f"{found.reference} against {found.candidate}",
        "headline": found.verdict.headline,
        "outcome": outcome(found),
        "noun": found.noun,
        "target": found.target,
        "curve": [(count, x if math.isfinite(x) else None) for count, x in found.curve],
        "rows": [[x.part.op, x.part.name, error_text(x.error)] for x in rows[:_MAX_ROWS]],
        "total": len(rows),
        "how": how,
        "code": code,
        "notes": found.notes,
    }


def latest_comparison() -> Comparison:
    """The latest comparison. Raises `UsageError` if it has been freed."""
    if current.comparison is None:
        raise UsageError("That comparison is no longer in the kernel.")
    return current.comparison


def _curve(errors: list[float]) -> list[float]:
    """The largest error in each stretch of rows. One that is not finite counts as 1."""
    errors = [x if math.isfinite(x) else 1.0 for x in errors]
    width = math.ceil(len(errors) / _MAX_POINTS) or 1
    return [max(errors[start : start + width]) for start in range(0, len(errors), width)]


REQUESTS = (start, details, bisect, plan)
