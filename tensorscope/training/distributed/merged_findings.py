"""Makes one row of a fault that several ranks found, each in its own numbers."""

from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

from tensorscope.record.findings import Finding


class MergedFinding(NamedTuple):
    fault: Hashable
    finding: Finding  # as the first of its ranks has it
    ranks: tuple[int, ...]


def fault_of(found: Finding) -> Hashable:
    """What is alike on all ranks that have this fault, wherever their copies of the code lie."""
    lines = found.site.line, found.site.own.line
    return found.severity, found.check, found.op, found.module, *lines


def numbered_faults(findings: Sequence[Finding]) -> dict[Hashable, Finding]:
    """Two faults of one rank stay two, even if they are of one kind and in one place."""
    counts: Counter[Hashable] = Counter()
    faults: dict[Hashable, Finding] = {}
    for found in findings:
        counts[fault := fault_of(found)] += 1
        faults[fault, counts[fault]] = found
    return faults


def merged(by_rank: Mapping[int, Sequence[Finding]]) -> list[MergedFinding]:
    """In the order of the mapping, and within a rank in that rank's order."""
    rows: dict[Hashable, MergedFinding] = {}
    for rank, findings in by_rank.items():
        for fault, found in numbered_faults(findings).items():
            _, first, ranks = rows.get(fault, (fault, found, ()))
            rows[fault] = MergedFinding(fault, first, tuple(sorted([*ranks, rank])))
    return list(rows.values())
