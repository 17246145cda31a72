"""Finds the line whose value an export has frozen, by handing the model other values there."""

import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from tensorscope.comparison.exports.output_match import Outputs
from tensorscope.comparison.exports.python_reads import (
    Answers,
    Line,
    LoggedRun,
    Place,
    Read,
    ReadLogger,
)
from tensorscope.comparison.exports.sides import Sides
from tensorscope.comparison.result import Result
from tensorscope.comparison.row_builder import located
from tensorscope.graph.attributes import attributes_of
from tensorscope.record.notation import number_text, shape_text, shortened
from tensorscope.record.steps import Site, Step
from tensorscope.torch_compat.nesting import Arguments
from tensorscope.tracing.source import line_text

_MAX_RUNS = 10  # for one search
_ADVICE = {
    "branch": "Write it with `torch.where` or `torch.cond`, and export again.",
    "number": "Keep it a tensor, and export again.",
    "copy": "Use `detach()` for `.data` and `torch.stack` for a list of tensors, and export again.",
    "array": "Write this part with torch ops, and export again.",
    "size": (
        "Take the size from `x.shape` and hand it only to torch ops, with no `int()`, `len()` or "
        "`math`, and export again."
    ),
    "path": "Script this part, write it without the condition, or export one file for each size.",
}


@dataclass(frozen=True)
class Frozen:
    """A line whose result the export keeps from its example, and the sentences that say so."""

    op: str
    module: str
    site: Site
    fact: str
    advice: str
    is_confirmed: bool = True

    def in_place_of_first(self, result: Result) -> Result:
        """The result with its first difference moved to this line."""
        first = result.first
        assert first is not None
        # A crash's own words stay, and so does the evidence for what no run has confirmed.
        kept = first.cause if first.status == "raised" or not self.is_confirmed else ""
        cause = " ".join(filter(None, [self.fact, kept, "" if result.is_frozen else self.advice]))
        op = first.op if first.status == "raised" and first.op else self.op
        row = located(replace(first, op=op, module=self.module, cause=cause), self.site)
        return replace(result.with_first(row), is_frozen=True)


class FrozenSearch:
    """Experiments on the source with one input, on which the export gave `exported`."""

    def __init__(
        self, sides: Sides, logger: ReadLogger, arguments: Arguments, exported: Outputs | None
    ) -> None:
        self._sides, self._logger = sides, logger
        self._arguments, self._exported = arguments, exported

    def by_known_values(self, run: LoggedRun, agreeing: LoggedRun) -> Frozen | None:
        """Hands the source what it read in a run on which the export agreed with it."""
        lost = [
            x for x in _first_reads(run.changed_since(agreeing)) if x.inputs or x.is_lost_by_tracing
        ]
        found = next((x for x in lost[:_MAX_RUNS] if self._is_kept({x.place}, agreeing)), None)
        every = {x.place for x in agreeing.reads.values() if x.inputs} | {x.place for x in lost}
        if not found and lost and len(every) > 1 and self._is_kept(every, agreeing):
            needed = (x for x in lost[:_MAX_RUNS] if not self._is_kept(every - {x.place}, agreeing))
            found = next(needed, lost[0])
        return self._frozen(found, agreeing.reads[found.key].answer) if found else None

    def by_known_sizes(self, run: LoggedRun, agreeing: LoggedRun) -> Frozen | None:
        """The same for the sizes that a tracer does follow, until Python makes a number of them."""
        if self._exported is None:  # any size that is wrong can make a model crash
            return None
        sizes = [x for x in _first_reads(run.changed_since(agreeing)) if not x.is_lost_by_tracing]
        sizes.sort(key=lambda x: x.site.in_library)
        found = next((x for x in sizes[:_MAX_RUNS] if self._is_kept({x.place}, agreeing)), None)
        return self._frozen(found, agreeing.reads[found.key].answer) if found else None

    def by_other_branches(self, run: LoggedRun) -> Frozen | None:
        """Sends the source the other way at one condition after another."""
        if self._exported is None:
            return None
        branches = [x for x in run.reads.values() if x.kind == "branch" and x.inputs]
        branches.sort(key=lambda x: x.site.in_library)
        for read, answers in itertools.islice(_other_ways(branches), 2 * _MAX_RUNS):
            if self._sides.reproduces(self._logger.run(self._arguments, answers), self._exported):
                return self._frozen(read, not read.answer)
        return None

    def by_effect(self, run: LoggedRun, result: Result) -> Frozen | None:
        """For a traced export whose example is not known: a value whose first effect is on the
        first row that differs."""
        first = result.first
        assert first is not None
        reads = _first_reads(run.reads.values())
        lost = [x for x in reads if x.kind != "branch" and (x.inputs or x.kind == "size")]
        lost = [x for x in lost if x.is_lost_by_tracing]
        if first.status == "raised":
            lost = [x for x in lost if x.module == first.module]
        else:
            lost = [x for x in lost if first.step is not None and x.step <= first.step]
        if not lost:
            return None
        plain = self._logger.run(self._arguments, measured=True)
        compared = {x.step for x in result.rows if x.step is not None}
        for read in sorted(lost, key=lambda x: -x.step)[:_MAX_RUNS]:
            answers = {x.key: nudged(x.answer) for x in run.reads.values() if x.place == read.place}
            other = self._logger.run(self._arguments, answers, measured=True)
            changed = set(_changed_steps(plain, other))
            if first.status == "raised" or first.step is None:
                failed = (x for x in other.record.steps[-1:] if x.failed)
                is_cause = any(x.module == first.module for x in failed)
            else:
                is_cause = min(changed & compared, default=None) == first.step
            if is_cause:
                return self._frozen(read, None)
        return None

    def by_path(self, agreeing: LoggedRun, result: Result, is_resized: bool) -> Frozen | None:
        """A line after which the source runs other ops than in a run on which the export agreed."""
        run, step = self._logger.run(self._arguments, by_line=True), self._step_of_first(result)
        pairs = itertools.zip_longest(run.path, agreeing.path)
        start = next((index for index, (x, y) in enumerate(pairs) if x != y), None)
        if start is None or (step is not None and step < start):
            return None
        is_on_new_path = step is not None and not {*run.path[step:][:1]} <= {*agreeing.path}
        if is_on_new_path and self._sides.export.has_control_flow:
            return None  # the export has that path too, and a fault on it
        fork = _fork(run.lines, agreeing.lines)
        if fork is None or fork.step > start:  # both ways are on one line, or in a library
            other = next(x.record.steps[start] for x in (run, agreeing) if len(x.path) > start)
            fork = Line(other.site, other.module, start)
        op = "loop" if re.search(r"\b(for|while)\b", line_text(fork.site)) else "branch"
        fact = (
            f"{'At this size' if is_resized else 'On this input'} the {self._sides.role} runs "
            "other ops from here on. The export has only those that its example ran: they were "
            "frozen at export."
        )
        return Frozen(op, fork.module, fork.site, fact, _ADVICE["path" if is_resized else "branch"])

    def by_numbers(self, run: LoggedRun, agreeing: LoggedRun, result: Result) -> Frozen | None:
        """A Python number, since the last row that agrees, that is another at the given size."""
        if (last := self._step_of_first(result)) is None:
            return None
        if run.path[: last + 1] != agreeing.path[: last + 1]:
            return None
        ok = (x.step for x in result.rows if x.status == "ok" and x.step is not None)
        start = max((x + 1 for x in ok if x < last), default=0)
        for index in reversed(range(len(run.path))[start : last + 1]):
            now = run.record.steps[index]
            for new, old in _changed_numbers(now, agreeing.record.steps[index]):
                fact = (
                    f"`{now.op}` gets {_text(new)} from Python here, and {_text(old)} on the given "
                    "inputs. The export does not follow: a size was frozen at export."
                )
                return Frozen(now.op, now.module, now.site, fact, _ADVICE["size"])
        return None

    def _step_of_first(self, result: Result) -> int | None:
        """The source's, if the row has it."""
        return result.first.step if result.first and self._sides.role == "reference" else None

    def _is_kept(self, places: set[Place], agreeing: LoggedRun) -> bool:
        """Whether the source ends as the export did, once these places read as in that run."""
        answers = {key: x.answer for key, x in agreeing.reads.items() if x.place in places}
        return self._sides.reproduces(self._logger.run(self._arguments, answers), self._exported)

    def _frozen(self, read: Read, kept: Any) -> Frozen:
        """`kept` is what the export has in the place of the read's answer. None if unknown."""
        op, answer = "branch" if read.kind == "branch" else read.place.op, read.answer
        if isinstance(answer, torch.Size) and len(answer) == len(kept or ()):
            answer, kept = next(x for x in zip(answer, kept, strict=True) if x[0] != x[1])
        if read.kind == "branch":
            fact = (
                f"This condition is {answer}, but the export always goes on as if it were "
                f"{not answer}: the branch was frozen at export."
            )
        elif read.kind == "copy":
            fact = (
                f"`{op}` makes a tensor that the exporter cannot trace back to the inputs, so it "
                "is a constant: it was frozen at export."
            )
        elif read.kind == "array":
            fact = (
                "A tensor goes to NumPy here, where the exporter could not follow it. What came "
                "back is a constant: it was frozen at export."
            )
        else:
            constant = "what its example gave" if kept is None else _text(kept)
            fact = (
                f"`{op}` gives {_text(answer)} here, but the export keeps {constant} as a "
                "constant: it was frozen at export."
            )
        if kept is not None and self._exported is not None:
            fact += f" Given the frozen value, the {self._sides.role} gives the export's output."
        advice = _ADVICE["branch" if read.kind == "size" and read.inputs else read.kind]
        return Frozen(op, read.module, read.site, fact, advice, is_confirmed=kept is not None)


def _first_reads(reads: Iterable[Read]) -> list[Read]:
    """The first of each place."""
    found: dict[Place, Read] = {}
    for read in reads:
        found.setdefault(read.place, read)
    return list(found.values())


def _fork(ours: Sequence[Line], others: Sequence[Line]) -> Line | None:
    """The last line that two runs share before they go different ways."""
    fork = None
    for mine, other in itertools.zip_longest(ours, others):
        if not (mine and other) or (mine.site.file, mine.site.line) != (
            other.site.file,
            other.site.line,
        ):
            return fork
        fork = mine
    return None


def _changed_numbers(now: Step, before: Step) -> Iterator[tuple[Any, Any]]:
    """A tracer follows sizes into the shape of a result, so those show nothing."""
    new, old = attributes_of(now), attributes_of(before)
    for key in (x for x in new if new[x] != old.get(x, new[x])):
        pairs: Iterable[tuple[Any, Any]] = [(new[key], old[key])]
        if isinstance(ours := new[key], tuple) and isinstance(others := old[key], tuple):
            pairs = zip(ours, others, strict=False) if now.op == "getitem" else ()
        yield from (x for x in pairs if x[0] != x[1])


def _other_ways(branches: Sequence[Read]) -> Iterator[tuple[Read, Answers]]:
    """One condition the other way; a loop for a few more turns; two conditions; all of them."""
    flips = {x: {x.key: not x.answer} for x in branches}
    yield from itertools.islice(flips.items(), _MAX_RUNS)
    for last in {x.place: x for x in branches if x.key[1]}.values():
        for turns in range(2, 6):
            yield last, {(last.place, last.key[1] + x): not last.answer for x in range(turns)}
    yield from ((x, flips[x] | flips[y]) for x, y in itertools.combinations(branches[:3], 2))
    if len(branches) > 2:
        yield branches[0], {x.key: not x.answer for x in branches}


def _changed_steps(before: LoggedRun, after: LoggedRun) -> Iterator[int]:
    """As far as the first step that is another op, which counts with all that follow."""
    for old, new in zip(before.record.steps, after.record.steps, strict=False):
        if new.failed:
            return
        if (old.op, old.site) != (new.op, new.site):
            yield from range(old.index, len(before.record.steps))
            return
        facts = (repr([(x.shape, x.repeatable) for x in step.outputs]) for step in (old, new))
        if len(set(facts)) > 1:
            yield old.index


def nudged(answer: Any) -> Any:
    if isinstance(answer, bool):
        return not answer
    if isinstance(answer, torch.Size):
        return torch.Size(map(nudged, answer))
    if isinstance(answer, Sequence):
        return list(map(nudged, answer))
    if isinstance(answer, torch.Tensor):
        return 0.25 - answer / 2 if answer.is_floating_point() else answer.roll(1)
    if isinstance(answer, np.ndarray):
        moved = np.roll(answer, 1)
        return np.asarray(0.25 - moved / 2 if answer.dtype.kind == "f" else moved, answer.dtype)
    return answer * 1.5 + 0.25 if isinstance(answer, float) else answer + (-1 if answer > 1 else 1)


def _text(answer: Any) -> str:
    if isinstance(answer, torch.Size):
        return shape_text(answer)
    return number_text(answer) if isinstance(answer, float) else shortened(str(answer), 60)
