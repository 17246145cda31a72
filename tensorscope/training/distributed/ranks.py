"""Compares the traces that the ranks of one job saved."""

import math
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass

from tensorscope.record.file.contents import Contents
from tensorscope.record.findings import Finding
from tensorscope.record.notation import dtype_text, listed, nonfinite_text, number_text, shape_text
from tensorscope.record.steps import ModuleCall, Statistics

Ranks = Mapping[int, Contents]

_MAGNITUDE_RATIO = 100  # ranks have other batches, so only this factor in magnitude is worth a row
_STAGES = {
    "input": "in an input",
    "parameter": "in a parameter",
    "forward": "in the forward pass",
    "loss": "in the loss",
    "backward": "in the backward pass",
}


@dataclass(frozen=True)
class Difference:
    """A module call or a gradient in which some ranks stand out."""

    name: str  # of a module or a parameter
    call: int | None  # which call of that module
    kind: str
    ranks: tuple[int, ...]  # those that stand out
    details: str


def first_error(contents: Contents) -> Finding | None:
    return next((found for found in contents.findings if found.severity == "error"), None)


def origin_ranks(ranks: Ranks) -> list[int]:
    """The ranks where the fault began, the earliest first."""
    own = {n: x for n, x in ranks.items() if x.provenance.stage not in ("", "received")}
    if not any(x.provenance.stage for x in ranks.values()):  # no watch saved these
        own = {n: x for n, x in ranks.items() if first_error(x)}
    times = {rank: _fault_time(contents) for rank, contents in own.items()}
    order = sorted(own, key=times.__getitem__)
    first = next(iter(order), 0)
    return [n for n in order if times[n] == times[first] or _is_independent(own[n], own[first])]


def role(rank: int, ranks: Ranks, origins: list[int]) -> str:
    if rank not in ranks:
        return "missing"
    if rank in origins:
        return "born"
    return "received" if ranks[rank].provenance.stage or first_error(ranks[rank]) else "clear"


def verdict(ranks: Ranks, origins: list[int], world_size: int) -> str:
    roles = {rank: role(rank, ranks, origins) for rank in range(world_size)}
    received, missing = ([n for n in roles if roles[n] == x] for x in ("received", "missing"))
    if origins:
        provenance = ranks[origins[0]].provenance
        stage = _STAGES.get(provenance.stage, "")
        when = "" if provenance.iteration is None else f"at iteration {provenance.iteration}"
        where = "every rank" if len(origins) == world_size else ranks_text(sorted(origins))
        text = ", ".join(filter(None, [f"The fault began on {where}", stage, when])) + "."
        text += f" {ranks_text(received).capitalize()} only received it." * bool(received)
    elif received:
        text = "The fault did not begin in the forward or backward pass of a rank that left a file."
        if not missing:
            text += " Look at the reduction, and at what the loop does to the gradients after it."
    else:
        text = "No rank has an error."
    if missing:
        text += (
            f" {ranks_text(missing).capitalize()} left no file here: the launcher stops the other "
            "ranks when one exits, and each machine saves on its own disk."
        )
    return text


def ranks_text(ranks: Iterable[int]) -> str:
    ranks = list(ranks)
    return f"rank{'s' * (len(ranks) != 1)} {listed(ranks)}"


def differences(ranks: Ranks, origins: list[int]) -> list[Difference]:
    """Module calls in the order in which they returned, and then gradients."""
    iteration = ranks[origins[0] if origins else min(ranks)].provenance.iteration
    order = [rank for rank, x in ranks.items() if x.provenance.iteration == iteration]
    order.sort(key=lambda rank: rank not in origins)
    calls = {n: _numbered(ranks[n].record.calls) for n in order if ranks[n].record.calls}
    # A replay has the calls of one backward pass, and a monitor none from inside compiled code.
    replayed = {rank for rank in calls if ranks[rank].record.steps}
    rows = []
    for key in dict.fromkeys(key for own in calls.values() for key in own):
        would_show = (replayed or set(calls)) if key[1] == 0 else set()
        made = {n: own.get(key) for n, own in calls.items() if key in own or n in would_show}
        if found := next(_contrasts(made), None):
            rows.append(Difference(key[0], key[1], *found))
    gradients = {
        rank: {x.name: x for x in backward.parameters}
        for rank in order
        if (backward := ranks[rank].gradients)
    }
    for name in dict.fromkeys(name for own in gradients.values() for name in own):
        sides = {rank: own[name] for rank, own in gradients.items() if name in own}
        by_value = _in_values({rank: x.stats for rank, x in sides.items() if x.stats})
        by_status = _split("", {rank: x.status for rank, x in sides.items()}, usual="ok")
        if found := next(by_value, None) or next(by_status, None):
            rows.append(Difference(name, None, "gradient", *found[1:]))
    return rows


def _fault_time(contents: Contents) -> tuple[int, int, bool]:
    """A bad shard of a weight gives every rank a NaN in the same module."""
    provenance, found = contents.provenance, first_error(contents)
    moment = provenance.moment if provenance.stage else (found and found.step) or 0
    return provenance.iteration or 0, moment, provenance.stage != "parameter"


def _is_independent(contents: Contents, first: Contents) -> bool:
    """A NaN travels to other ranks, and can make them raise. A replay hears from none of them."""
    found = first_error(contents)
    if contents.provenance.stage == "exception":
        return first.provenance.stage == "exception"
    is_replay = bool(contents.provenance.stage and contents.record.steps)
    return is_replay and found is not None and found.cause.step is not None


def _numbered(calls: list[ModuleCall]) -> dict[tuple[str, int], ModuleCall]:
    counts: Counter[str] = Counter()
    running: list[ModuleCall] = []
    keys, returned = {}, []
    for call in calls:
        keys[call] = call.path, counts[call.path]
        counts[call.path] += 1
        while running and running[-1] not in call.stack():
            returned.append(running.pop())
        running.append(call)
    return {keys[call]: call for call in (*returned, *reversed(running))}


Contrast = tuple[str, tuple[int, ...], str]


def _contrasts(calls: Mapping[int, ModuleCall | None]) -> Iterator[Contrast]:
    """The most telling first."""
    outcomes = {n: "raised" if x.failed else "returned" for n, x in calls.items() if x}
    yield from _split("call", {n: outcomes.get(n, "not called") for n in calls}, usual="returned")
    outputs = {n: x.output for n, x in calls.items() if x and x.output}
    yield from _in_values({n: x.stats for n, x in outputs.items() if x.stats})
    yield from _split("dtype", {n: dtype_text(x.dtype) for n, x in outputs.items()})
    yield from _split("shape", {n: shape_text(x.shape) for n, x in outputs.items()})


def _in_values(stats: Mapping[int, Statistics]) -> Iterator[Contrast]:
    states = {n: "NaN" if x.nan else "inf" if x.inf else "finite" for n, x in stats.items()}
    yield from _split("nonfinite", states, "finite", lambda n: nonfinite_text(stats[n]))
    peaks = {n: max(abs(x.min), abs(x.max)) for n, x in stats.items() if math.isfinite(x.max)}
    least = min(filter(None, peaks.values()), default=math.inf)
    sizes = {rank: peak > _MAGNITUDE_RATIO * least for rank, peak in peaks.items()}
    yield from _split("magnitude", sizes, False, lambda n: f"up to {number_text(peaks[n])}")


def _split(
    kind: str,
    states: Mapping[int, Hashable],
    usual: Hashable = None,
    text: Callable[[int], str] | None = None,
) -> Iterator[Contrast]:
    """By default `usual` is the commonest state, and on a tie the last: origins come first."""
    groups: dict[Hashable, list[int]] = {}
    for rank, state in states.items():
        groups.setdefault(state, []).append(rank)
    if len(groups) > 1:
        usual = usual if usual in groups else max(reversed(groups), key=lambda x: len(groups[x]))
        odd = sorted(rank for rank, state in states.items() if state != usual)
        parts = (
            f"{ranks_text(sorted(ranks))}: {(text and text(ranks[0])) or state}"
            for state, ranks in list(groups.items())[:4]
        )
        yield kind, tuple(odd), "; ".join(parts)
