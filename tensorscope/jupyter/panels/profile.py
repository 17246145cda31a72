"""Starting a profile, and what the latest one found."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Literal, NamedTuple, TypedDict

from tensorscope.api.graph import explorer_of
from tensorscope.api.profile import Profile, profiled_of
from tensorscope.api.trace import Trace
from tensorscope.errors import UsageError
from tensorscope.jupyter import staleness
from tensorscope.jupyter.current import current
from tensorscope.jupyter.panels.model import call_typed
from tensorscope.jupyter.panels.serialization import Place, place_json
from tensorscope.jupyter.profile_command import profile_call
from tensorscope.jupyter.viewer import Viewer, serial
from tensorscope.profiling.result import Cost, Measurements
from tensorscope.profiling.totals import add, by_line, summed
from tensorscope.profiling.tree import Branch, cost_tree
from tensorscope.record.notation import counted, seconds_text, shortened
from tensorscope.record.steps import NOWHERE, Site
from tensorscope.session.workspace import workspace
from tensorscope.tracing.source import line_text
from tensorscope.views import profile_text as wording
from tensorscope.views.reports.profile import peak_sentence, total_lines
from tensorscope.views.verdict import Badge

_MAX_ROWS = 100
_MAX_POINTS = 200

Grouping = Literal["modules", "lines", "ops", "alive"]


class ProfileState(TypedDict):
    """A profile. `stale` says why it is out of date, and `isLatest` holds until the next trace."""

    id: int
    isLatest: bool
    time: str
    badges: Sequence[Badge]
    stale: str


class MemoryPoint(NamedTuple):
    """The most that is in use in a stretch of steps, as a share of the peak."""

    share: float
    is_backward: bool
    text: str


class ProfileDetails(TypedDict):
    """A profile's summary. `totals` are labels with sentences, and `measures` named columns."""

    subject: str
    totals: list[tuple[str, str]]
    gaps: list[str]
    notes: list[str]
    measures: list[tuple[str, str]]
    memory: list[MemoryPoint]
    peak: str


class CostRow(TypedDict):
    """A module, line, op or block. `share` is of the whole call, and a module has a `child`, its
    number among its caller's."""

    name: str
    detail: str
    amount: str
    share: float
    facts: str
    place: Place | None
    child: int | None


class CostRows(TypedDict):
    """The dearest of `total` rows. `trail` names the modules that lead to them."""

    trail: list[str]
    rows: list[CostRow]
    total: int


class _Entry(NamedTuple):
    name: str
    detail: str
    cost: Cost
    site: Site = NOWHERE
    child: int | None = None


def state(viewer: Viewer) -> ProfileState | None:
    """The latest profile."""
    if (profile := current.profile) is None or viewer.is_inline:
        return None
    found = profiled_of(profile).found
    verdict = wording.profile_verdict(found)
    return {
        "id": serial(profile),
        "isLatest": workspace.latest(Trace, Profile) is profile,
        "time": "" if found.seconds is None else seconds_text(found.seconds),
        "badges": verdict.badges if verdict else (),
        "stale": staleness.why_profile_is_stale(profile),
    }


def start(viewer: Viewer, inputs: str, backward: bool) -> None:
    """Profile the current model, as its variable or file has it now."""
    earlier, inputs = current.profile, inputs.strip()
    try:
        made = call_typed(inputs, lambda scope: profile_call(scope, backward))
    except BaseException:
        if earlier is not None:
            staleness.refused.add(earlier)
        raise
    staleness.typed_inputs[made] = inputs


def details(viewer: Viewer) -> ProfileDetails:
    """The totals, and the memory over the pass."""
    found = profiled_of(profile := _latest()).found
    total, peak = summed(found.costs), found.peak_bytes
    return {
        "subject": staleness.subject_of_profile(profile),
        "totals": total_lines(found, total),
        "gaps": profile.gaps,
        "notes": profile.notes,
        "measures": [x for x in wording.MEASURES.items() if wording.cost_text(found, total, x[0])],
        "memory": [
            MemoryPoint(x.peak_bytes / peak, x.is_backward, wording.level_text(x))
            for _, x in wording.thinned(found.levels, _MAX_POINTS)
        ]
        if peak
        else [],
        "peak": peak_sentence(found),
    }


def rows(viewer: Viewer, grouping: Grouping, measure: str, path: list[int]) -> CostRows:
    """For "modules", `path` has the `child` of each row that has been opened."""
    found, trail = profiled_of(profile := _latest()).found, []
    if measure not in wording.MEASURES:
        raise UsageError(f"A profile has no column {measure!r}.")
    if grouping == "modules":
        branch = viewer.cached("profile", serial(profile), lambda: cost_tree(found))
        trail.append(branch.label)
        for number in path:
            branch = list(branch.children.values())[number]
            trail.append(branch.label)
        entries = list(_children(branch))
    else:
        measure = "bytes_at_peak" if grouping == "alive" else measure
        entries = list({"lines": _lines, "ops": _ops, "alive": _blocks}[grouping](found))
    entries = [x for x in entries if wording.cost_text(found, x.cost, measure)]
    entries.sort(key=lambda x: -getattr(x.cost, measure))
    whole = sum(getattr(x, measure) for x in found.costs)
    shown = [_row(found, x, measure, whole) for x in entries[:_MAX_ROWS]]
    return {"trail": [shortened(x, 80) for x in trail], "rows": shown, "total": len(entries)}


def ask_graph(viewer: Viewer, method: str, params: Mapping[str, object]) -> object:
    """Answer one of the explorer's questions about the latest profile's graph."""
    return explorer_of(_latest().graph).answer(method, dict(params))


def _latest() -> Profile:
    if current.profile is None:
        raise UsageError("That profile is no longer in the kernel.")
    return current.profile


def _row(found: Measurements, entry: _Entry, measure: str, whole: float) -> CostRow:
    return {
        "name": shortened(entry.name, 200),
        "detail": shortened(entry.detail, 80),
        "amount": wording.cost_text(found, entry.cost, measure, ""),
        "share": getattr(entry.cost, measure) / whole if whole else 0.0,
        "facts": ", ".join(wording.facts(found, entry.cost)),
        "place": place_json(entry.site),
        "child": entry.child,
    }


def _children(branch: Branch) -> Iterator[_Entry]:
    for number, x in enumerate(branch.children.values()):
        detail = " ".join(filter(None, [x.kind, counted(x.count, "call") * (x.count > 1)]))
        yield _Entry(x.label, detail, x.total, x.site, number if x.children else None)


def _lines(found: Measurements) -> Iterator[_Entry]:
    lines = (x for x in by_line(found) if not x.site.starts_run)
    return (_Entry(line_text(x.site), "", x.total, x.site) for x in lines)


def _ops(found: Measurements) -> Iterator[_Entry]:
    totals, counts = defaultdict[str, Cost](Cost), defaultdict[str, int](int)
    for cost in found.costs:
        add(totals[name := found.op_of(cost)], cost)
        counts[name] += cost.step is not None
    return (_Entry(x, counted(counts[x], "step") * bool(counts[x]), totals[x]) for x in totals)


def _blocks(found: Measurements) -> Iterator[_Entry]:
    for x in found.alive:
        site = x.step.site if x.step else NOWHERE
        yield _Entry(wording.block_text(x), x.kind, Cost(bytes_at_peak=x.bytes), site)


STATE = {"profile": state}
REQUESTS = (start, details, rows, ask_graph)
