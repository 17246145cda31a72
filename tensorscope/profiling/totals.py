"""Adds a profile's costs up by module and by line."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

from tensorscope.profiling.result import Cost, Measurements
from tensorscope.record.steps import ModuleCall, Site


@dataclass(eq=False)
class ModuleCosts:
    """All calls of one module.

    Attributes:
        total: With the modules that it calls.
        own: Without them.
    """

    path: str
    kind: str
    depth: int
    calls: int
    total: Cost = field(default_factory=Cost)
    own: Cost = field(default_factory=Cost)


@dataclass(eq=False)
class LineCosts:
    """All the steps of one line, and its Python."""

    site: Site
    steps: int = 0
    total: Cost = field(default_factory=Cost)


def add(total: Cost, cost: Cost) -> None:
    total.seconds += cost.seconds
    total.backward_seconds += cost.backward_seconds
    total.flops += cost.flops
    total.backward_flops += cost.backward_flops
    total.saved_bytes += cost.saved_bytes
    total.bytes_at_peak += cost.bytes_at_peak
    total.peak_bytes = max(total.peak_bytes, cost.peak_bytes)
    total.uncounted = total.uncounted or cost.uncounted
    total.backward_uncounted = total.backward_uncounted or cost.backward_uncounted


def summed(costs: Iterable[Cost]) -> Cost:
    total = Cost()
    for cost in costs:
        add(total, cost)
    return total


def by_module(found: Measurements) -> list[ModuleCosts]:
    """In the order of their first calls. The first, whose path is empty, is the whole call."""
    calls = found.record.calls
    counts = Counter(x.path for x in calls)
    kind = next((x.kind for x in calls if not x.path), "")
    modules = {"": ModuleCosts("", kind, 0, counts[""] or 1)}
    for call in calls:
        if call.path not in modules:
            modules[call.path] = ModuleCosts(
                call.path, call.kind, len(_paths(call)) - 1, counts[call.path]
            )
    own: dict[ModuleCall | None, Cost] = {}
    for cost in found.costs:
        add(own.setdefault(cost.call, Cost()), cost)
    for owner, cost in own.items():
        add(modules[owner.path if owner else ""].own, cost)
        for path in _paths(owner):
            add(modules[path].total, cost)
    return list(modules.values())


def by_line(found: Measurements) -> list[LineCosts]:
    """In the order in which they first ran. Each cost is at its innermost line outside torch."""
    lines: dict[tuple[str, int], LineCosts] = {}
    for cost in found.costs:
        if cost.step or cost.site.file:
            line = lines.setdefault((cost.site.file, cost.site.line), LineCosts(cost.site))
            line.steps += cost.step is not None
            add(line.total, cost)
    return list(lines.values())


def _paths(call: ModuleCall | None) -> list[str]:
    """Each once, since a module may call itself."""
    return list(dict.fromkeys(["", *(x.path for x in (call.stack() if call else ()))]))
