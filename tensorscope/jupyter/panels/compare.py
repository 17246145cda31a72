"""Starting a comparison or a bisection, and what the latest one found."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple, TypedDict

import torch

from tensorscope.api import bisection
from tensorscope.api.comparison import Comparison, compare, result_of
from tensorscope.api.scope import Scope, setup_of
from tensorscope.api.trace import run_of
from tensorscope.comparison.bisection.plan import Plan
from tensorscope.comparison.result import Result
from tensorscope.errors import UsageError
from tensorscope.jupyter import picks, staleness
from tensorscope.jupyter.cell import sidebar_cell
from tensorscope.jupyter.current import current
from tensorscope.jupyter.panels.serialization import Place, place_json
from tensorscope.jupyter.viewer import Viewer, serial
from tensorscope.loading.placement import moved_inputs, state_of
from tensorscope.session.setup import Setup
from tensorscope.tracing.source import leading, line_text
from tensorscope.views.reports.bisection import outcome, remedy
from tensorscope.views.reports.comparison import error_text, size, summary
from tensorscope.views.verdict import Badge

_MAX_ROWS = 100
_MAX_POINTS = 150
_LEAD = 2  # rows before the first that adds error


class ResultState(TypedDict):
    """A comparison or a bisection. `stale` says why it is out of date, if it is."""

    id: int
    title: str
    badge: Badge
    stale: str


class Divergence(TypedDict):
    """The first op that adds error."""

    op: str
    module: str
    code: str
    place: Place | None
    cause: str
    size: str


class ComparisonDetails(TypedDict):
    """A comparison. `caveats` say what it left out, and `start` is the row to list from."""

    title: str
    headline: str
    caveats: list[str]
    first: Divergence | None
    summary: Sequence[str]
    notes: Sequence[str]
    curve: list[float | None]
    marker: float | None
    start: int
    total: int


class ComparedRow(NamedTuple):
    """One pair of tensors."""

    number: int
    op: str
    module: str
    status: str
    error: str


class PlanPoint(NamedTuple):
    """How many parts are left as in the reference, and the error then. None is infinite."""

    parts: int
    error: float | None


class PlanDetails(TypedDict):
    """A bisection. Each row is an op, its name and the error once it is left as it was."""

    title: str
    headline: str
    outcome: str
    noun: str
    target: float
    curve: list[PlanPoint]
    rows: list[tuple[str, str, str]]
    total: int
    how: str
    code: str
    notes: Sequence[str]


def state(viewer: Viewer) -> ResultState | None:
    """The latest comparison's badge."""
    diff = current.comparison
    return None if diff is None else _state(diff, result_of(diff))


def plan_state(viewer: Viewer) -> ResultState | None:
    """The latest bisection's badge."""
    found = current.bisection
    return None if found is None else _state(found, bisection.plan_of(found))


def _state(shown: object, result: Result | Plan) -> ResultState:
    return {
        "id": serial(shown),
        "title": _title(result),
        "badge": Badge(result.verdict.level, result.verdict.badge),
        "stale": staleness.why_comparison_is_stale(shown),
    }


def _title(result: Result | Plan) -> str:
    return f"{result.reference} against {result.candidate}"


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
    earlier = current.bisection or current.comparison
    try:
        run = run_of(viewer.require_trace())
        model, inputs = run.require_replayer().first_call()
        is_own = run.setup is not None and run.setup.loaded.model is model
        ran = (
            picks.as_it_is_now(run.setup)
            if run.setup and is_own
            else picks.placed_anew(model, "", "")
        )
        sides = _sides(ran, source, device, dtype)
        if ran.loaded.dtype is not None:  # the run's inputs were cast, so each side casts its own
            is_wide = ran.loaded.dtype is torch.float64 and not any(x.loaded.onnx for x in sides)
            inputs = moved_inputs(inputs, None, torch.float64 if is_wide else torch.float32)
            sides = _casting(sides[0]), _casting(sides[1])

        def compare() -> object:
            return action(*map(Scope, sides), *inputs[0], kwargs=inputs[1])

        sidebar_cell().call(compare, "")  # or a bare layer's line would be one of the kernel's
    except BaseException:
        if earlier is not None:
            staleness.refused.add(earlier)
        raise


def _sides(ran: Setup, source: str | None, device: str, dtype: str) -> tuple[Setup, Setup]:
    """The reference and the candidate. A model is the reference of its own cast copies."""
    other = picks.named(source) if source else None
    if other is None or other is picks.original_of(ran):
        if picks.is_placed(ran):
            wanted = {"device": device, "dtype": dtype}
            placement = wanted if device or dtype else picks.placement_of(ran)
            return picks.placed_anew(ran, "", ""), picks.placed_anew(ran, **placement)
        return ran, picks.placed_anew(ran, device, dtype)
    if isinstance(other, Scope):
        other = setup_of(other)
        if not (device or dtype):
            return ran, other
    return ran, picks.placed_anew(other, device, dtype)


def _casting(setup: Setup) -> Setup:
    """The model as it is, with its inputs cast to the dtype that all its weights have."""
    loaded = setup.loaded
    if loaded.dtype is not None or loaded.onnx is not None or loaded.root is None:
        return setup
    dtypes = {x.dtype for x in state_of(loaded.root) if x.is_floating_point()}
    return replace(setup, loaded=replace(loaded, dtype=dtypes.pop())) if len(dtypes) == 1 else setup


def details(viewer: Viewer) -> ComparisonDetails:
    """The headline, the first divergence and the row to list from."""
    result = result_of(latest_comparison())
    first, rows = result.first, result.rows
    at = next((number for number, row in enumerate(rows) if row is first), None)
    return {
        "title": _title(result),
        "headline": result.verdict.headline,
        "caveats": [caveat.text for caveat in result.caveats],
        "first": None
        if first is None
        else {
            "op": first.op,
            "module": first.module,
            "code": line_text(leading(first.site))[:400],
            "place": place_json(first.site),
            "cause": first.cause,
            "size": size(first),
        },
        "summary": summary(result),
        "notes": result.notes,
        "curve": _curve([row.rel_error for row in rows]),
        "marker": None if at is None else (at + 0.5) / len(rows),
        "start": max((at or 0) - _LEAD, 0),
        "total": len(rows),
    }


def page(viewer: Viewer, start: int) -> list[ComparedRow]:
    """The latest comparison's rows, from row `start`."""
    rows = result_of(latest_comparison()).rows[start : start + _MAX_ROWS]
    return [
        ComparedRow(number, row.op, row.module, row.status, error_text(row.rel_error))
        for number, row in enumerate(rows, start)
    ]


def plan(viewer: Viewer) -> PlanDetails:
    """The latest bisection's parts, its curve and the Python to paste."""
    if current.bisection is None:
        raise UsageError("That bisection is no longer in the kernel.")
    found = bisection.plan_of(current.bisection)
    rows, (how, code) = [x for x in found.rows if x.in_plan], remedy(found)
    return {
        "title": _title(found),
        "headline": found.verdict.headline,
        "outcome": outcome(found),
        "noun": found.noun,
        "target": found.target,
        "curve": [PlanPoint(count, x if math.isfinite(x) else None) for count, x in found.curve],
        "rows": [(x.part.op, x.part.name, error_text(x.error)) for x in rows[:_MAX_ROWS]],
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


def _curve(errors: list[float]) -> list[float | None]:
    """The largest error in each stretch of rows; None if one is not finite."""
    width = math.ceil(len(errors) / _MAX_POINTS) or 1
    stretches = (errors[start : start + width] for start in range(0, len(errors), width))
    return [max(x) if all(map(math.isfinite, x)) else None for x in stretches]


STATE = {"comparison": state, "bisection": plan_state}
REQUESTS = (start, details, page, bisect, plan)
