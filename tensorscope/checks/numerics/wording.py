"""Words the findings about NaN and inf."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from tensorscope.checks.catalog import Check, define
from tensorscope.checks.lineage.search import MAX_REPEATED_STEPS, SKIPPED_LINKS
from tensorscope.checks.lineage.wording import link, outside_phrase, step_phrase
from tensorscope.checks.located import at_step, finding
from tensorscope.checks.numerics.stable_forms import stable_form
from tensorscope.checks.numerics.trails import NonfiniteOrigin, OriginKind, Trail
from tensorscope.checks.numerics.zero_wording import explain_zero
from tensorscope.checks.operand_names import operand_names
from tensorscope.checks.operands import element_text
from tensorscope.record.findings import Cause, Finding, Link
from tensorscope.record.notation import listed, nonfinite_text, number_text, shape_text
from tensorscope.record.op_traits import UNINITIALISED
from tensorscope.record.steps import Record, Statistics, Step, Value

NONFINITE = define("nonfinite", "The first NaN or inf appears here, and reaches the output.")
NONFINITE_SOURCE = define(
    "nonfinite-source", "An input, parameter or buffer holds a NaN or inf that reaches the output."
)
ABSORBED = define(
    "absorbed-overflow", "A result overflowed, and a later op turned it finite again.", "warning"
)

_UNWRITTEN = "It was in memory already, or a custom kernel or NumPy wrote it."


@dataclass(frozen=True)
class FindingWriter:
    """Turns trails and origins into findings about the user's trace."""

    record: Record  # the one that the trails lead through, which may be a replay's
    original: Callable[[Step], Step] = lambda step: step  # a step's twin in the user's trace

    def reaching(self, trail: Trail, goal: str, overflow: NonfiniteOrigin | None = None) -> Finding:
        """The finding for a NaN or inf that reaches `goal`, such as "the output".

        `overflow` is an absorbed one that the origin's operands depend on.
        """
        origin, chain = trail.origin, self.chain(trail)
        if trail.value.stats is None or (trail.step is origin.step and origin.reason):
            arrival = ""
        else:
            arrival = f"It reaches {goal} as {nonfinite_text(trail.value.stats)}."
        if origin.reason is not None:
            return self._computed(NONFINITE, origin, arrival, chain, overflow)
        value, source = origin.value, outside_phrase(origin.value)
        if value.origin == "input" and not value.name and value in (read := origin.step.operands):
            source = f"the input `{operand_names(origin.step)[read.index(value)]}`"
        details = f"{source[0].upper()}{source[1:]} has {_extent(origin)}. {arrival}"
        cause = Cause(f"It came from {source}.", value.step, value.origin, chain)
        return at_step(finding(NONFINITE_SOURCE(details), cause=cause), self.original(origin.step))

    def untraced(self, output: Value, maker: Step | None) -> Finding:
        """The finding for an output with a NaN or inf that no step computed or read.

        `maker` is the step that made the tensor, if it did not come from outside.
        """
        details = f"The output has {nonfinite_text(output.stats)} in {shape_text(output.shape)}"
        if maker is None:
            cause = Cause(f"It is {outside_phrase(output)}.", None, output.origin)
            return finding(NONFINITE_SOURCE(f"{details}."), cause=cause)
        step = self.original(maker)
        if step.op in UNINITIALISED:
            why, text = f"no traced op wrote to the memory from `{step.op}`", _UNWRITTEN
        else:
            why = f"`{step.op}` made the tensor, which was then written outside the traced ops"
            text = "A custom kernel or NumPy wrote it."
        return at_step(
            finding(NONFINITE(f"{details}: {why}."), cause=Cause(text, step.index)), step
        )

    def absorbed(self, origins: Sequence[NonfiniteOrigin]) -> Finding:
        """The warning for overflows, all at one line, that later ops made finite."""
        origin = origins[0]
        assert origin.absorbed_by is not None
        absorber = self.original(origin.absorbed_by)
        outcome = f"Then {step_phrase(absorber)} made it finite, so no NaN shows the damage."
        if len(origins) > 1:
            outcome += f" This happened {len(origins)} times."
        chain = (
            link(self.original(origin.step), origin.value, nonfinite_text(origin.value.stats)),
            link(absorber, origin.absorbed_by.outputs[0], "Absorbed"),
        )
        return self._computed(ABSORBED, origin, outcome, chain)

    def chain(self, trail: Trail | None, shown: set[Value] | None = None) -> tuple[Link, ...]:
        """The links from the origin on. A long chain skips what is in `shown`, and adds to it."""
        links: list[Link] = []
        while trail is not None:
            links.append(self._link(trail.step, trail.value))
            if shown is not None:
                if len(links) > MAX_REPEATED_STEPS and trail.value in shown and trail.earlier:
                    links[-1] = replace(links[-1], effect=SKIPPED_LINKS)
                    links.append(self._link(trail.origin.step, trail.origin.value))
                    break
                shown.add(trail.value)
            trail = trail.earlier
        return tuple(links[::-1])

    def _link(self, step: Step, value: Value) -> Link:
        effect = nonfinite_text(value.stats) if value.stats else "Uninitialised"
        return link(None if value.position is None else self.original(step), value, effect)

    def _computed(
        self,
        check: Check,
        origin: NonfiniteOrigin,
        outcome: str,
        chain: tuple[Link, ...],
        overflow: NonfiniteOrigin | None = None,
    ) -> Finding:
        assert origin.reason is not None
        step = self.original(origin.step)
        names = operand_names(step)
        there = listed(f"`{names[index]}` is {element_text(x)}" for index, x in origin.samples)
        details = f"`{step.op}` gave {_extent(origin)}" + (f", where {there}" if there else "")
        details += f": {origin.reason.text}." if origin.reason.text else "."
        if origin.reason.overflow and not there:
            details += _magnitudes(origin.step, names)
        cause = Cause(self._origin_text(origin, names), step.index, chain=chain)
        hint = origin.reason.hint
        if origin.zero is not None:
            text, better = explain_zero(origin.zero, self.record)
            cause, hint = replace(cause, text=f"{cause.text} {text}"), better or hint
        if overflow is not None:
            where = step_phrase(self.original(overflow.step))
            text = f"{cause.text} An earlier overflow, at {where}, went into its operands."
            cause = replace(cause, text=text, hint="Fix that overflow first.")
        hint = stable_form(origin.step, self.record.steps) or hint
        violation = check(f"{details} {outcome}".strip(), hint=hint)
        return at_step(finding(violation, cause=cause), step)

    def _origin_text(self, origin: NonfiniteOrigin, names: Sequence[str]) -> str:
        if origin.kind is OriginKind.UNINITIALISED:
            return _UNWRITTEN
        if origin.mask is not None:
            source = self._source(origin.mask.value)
            return f"It first appears here, from the infinite constants of {source}."
        if origin.step.op == "grad":
            return "It first appears in a backward pass, which is not traced."
        if not origin.step.operands:
            return "It first appears here."
        index = _operand_at_fault(origin)
        if index is not None and origin.zero and origin.step.operands[index].step is not None:
            index = None  # the sentence on the 0 goes further back
        source = "" if index is None else self._operand_source(origin.step, index, names[index])
        return f"It first appears here, from finite operands{source and '; '}{source}."

    def _operand_source(self, step: Step, index: int, name: str) -> str:
        """Where an operand came from, unless its name says as much."""
        value = step.operands[index]
        if value.step is None and name == value.name:
            return f"`{name}` is {'an' if value.origin == 'input' else 'a'} {value.origin}"
        if value.step is not None and not value.replaced_at and not name.isidentifier():
            maker = self.record.steps[value.step]
            if (maker.call, maker.site.line) == (step.call, step.site.line):
                return ""
        return f"`{name}` came from {self._source(value)}"

    def _source(self, value: Value) -> str:
        if value.step is None or value.replaced_at:
            return outside_phrase(value)
        return step_phrase(self.original(self.record.steps[value.step]))


def unexplained(value: Value, record: Record) -> Finding:
    """With the operands gone, the statistics can still show the first step to give NaN or inf."""
    if value.step is None:
        return from_unknown_step(value.stats)
    step = record.steps[value.step]
    cause = Cause(
        "No earlier step on its way gave NaN or overflowed. It may come from a mask, an input or "
        "a parameter; the run could not be replayed to see.",
        step.index,
    )
    what = nonfinite_text(value.stats) or ("NaN" if value.has_nan else "inf")
    details = f"`{step.op}` gave {what} in {shape_text(value.shape)}."
    return at_step(finding(NONFINITE(details), cause=cause), step)


def from_unknown_step(stats: Statistics | None) -> Finding:
    """The finding for an output whose NaN cannot be tied to a step."""
    what = nonfinite_text(stats) or "NaN"
    return finding(NONFINITE(f"The output has {what}, from an unknown step."))


def _operand_at_fault(origin: NonfiniteOrigin) -> int | None:
    """The largest in an overflow, else one that was 0 there, as a divisor is."""
    if origin.reason and origin.reason.operand is not None:
        return origin.reason.operand
    if origin.reason and origin.reason.overflow and (largest := _largest(origin.step)):
        return largest[0][1]
    only = 0 if origin.samples or len(origin.step.operands) == 1 else None
    return next((index for index, element in origin.samples[::-1] if element == 0), only)


def _magnitudes(step: Step, names: Sequence[str]) -> str:
    largest = _largest(step)[:2]
    reach = listed(f"`{names[index]}` reaches {number_text(size)}" for size, index in largest)
    return f" In magnitude, {reach}." if reach else ""


def _largest(step: Step) -> list[tuple[float, int]]:
    """The magnitude and index of each measured operand, the largest first."""
    known = [(x.stats, index) for index, x in enumerate(step.operands) if x.stats]
    return sorted(((max(-stats.min, stats.max), index) for stats, index in known), reverse=True)


def _extent(origin: NonfiniteOrigin) -> str:
    value = origin.value
    if value.stats is None:
        return f"uninitialised memory of shape {shape_text(value.shape)}"
    count = value.stats.nan + value.stats.inf
    first = "at" if count == 1 else "the first at"
    where = f" in {shape_text(value.shape)}, {first} {shape_text(origin.position)}"
    return nonfinite_text(value.stats) + (where if origin.position else "")
