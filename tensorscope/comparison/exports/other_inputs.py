"""Tries an export on inputs that were made up from the given ones, on which it agreed.

Only outputs are compared, until they differ. An input counts only if the source takes it, and
gives finite outputs for it.
"""

import itertools
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

from tensorscope.comparison.exports.call_inputs import Variant
from tensorscope.comparison.exports.frozen import Frozen, FrozenSearch, nudged
from tensorscope.comparison.exports.other_sizes import Dimension, dimensions, joined, resized
from tensorscope.comparison.exports.other_values import negated, other_values
from tensorscope.comparison.exports.output_match import Outputs
from tensorscope.comparison.exports.python_reads import LoggedRun, Read, ReadLogger
from tensorscope.comparison.exports.sides import RefusedInputError, Sides
from tensorscope.comparison.exports.size_choice import SizeChoice, is_of_features
from tensorscope.comparison.result import Caveat, OtherInputs, Result
from tensorscope.comparison.row_builder import located
from tensorscope.errors import ReplayError, UsageError
from tensorscope.record.notation import counted, listed
from tensorscope.record.steps import Site
from tensorscope.torch_compat.nesting import Arguments
from tensorscope.tracing.source import place

_MIN_VALUES, _MAX_VALUES = 3, 24
_MAX_DIMENSIONS = 6
_MAX_FLIPS = 4
_RANKING = ("argmax", "argmin", "argsort", "sort", "topk", "max", "min", "median", "mode")


class OtherInputsTrial:
    """`given` is the source's run on the given inputs, and `result` the comparison on them."""

    def __init__(self, sides: Sides, given: LoggedRun, result: Result) -> None:
        self._sides, self._given, self._result = sides, given, result
        self._unvaried = {x.place: x for x in given.reads.values() if x.inputs}
        self._turning = given.turning_answers
        self._values: list[str] = []  # on which the two agreed
        self._sizes: dict[str, list[int]] = {}
        self._refused: list[str] = []  # the dimensions of which no other size was taken
        self._unclear: list[str] = []
        self._too_far: list[Site] = []  # conditions that turn at a size too large to try
        self._exported: Outputs | None = None

    def run(self) -> Result:
        """The comparison on the first input that shows a difference. Else the one on the given
        inputs, with what was tried."""
        sides, given = self._sides, self._given
        if not (self._unvaried or given.read_by_torch or sides.export.free_axes):
            return self._result
        exported = self._exported = sides.export.run(sides.inputs.arguments)
        if not sides.match.link(given.outputs or {}, exported or {}):
            text = "Other inputs were not tried, as no output agrees without a change of layout."
            return self._with(Caveat("other inputs", "no other input was tried", text))
        differences = itertools.chain(
            self._try_values(), self._try_numbers(), self._try_sizes(), self._try_signs()
        )
        return next(differences, None) or self._with(*self._caveats())

    def _try_values(self) -> Iterator[Result]:
        inputs = self._sides.inputs
        reads = [x for x in self._given.reads.values() if x.inputs]
        wanted = {name for read in reads for name in read.inputs}
        wanted = wanted if wanted <= inputs.tensors.keys() else set(inputs.tensors)
        # What Python makes of a number may meet a condition, so one change of it settles nothing.
        open_ended = {x.place for x in reads if x.kind == "number" and self._given.conditions}
        variants = other_values(inputs.tensors, wanted, self._given.sought)
        for variant in itertools.islice(variants, _MAX_VALUES):
            is_settled = len(self._values) >= _MIN_VALUES
            watched = [
                x
                for x in reads
                if x.place in self._unvaried or x.place in open_ended or not is_settled
            ]
            if not watched:
                return
            yield from self._try_variant(variant, watched)

    def _try_numbers(self) -> Iterator[Result]:
        """An exporter freezes some of the numbers that torch itself takes from a tensor."""
        if not (wanted := self._given.read_by_torch):
            return
        variants = other_values(self._sides.inputs.tensors, wanted)
        for variant in itertools.islice(variants, _MIN_VALUES * len(wanted)):
            if variant.text not in self._values:
                yield from self._try_variant(variant)

    def _try_signs(self) -> Iterator[Result]:
        """A file with dynamic axes is meant for any input, and its example is often positive."""
        sides = self._sides
        is_due = sides.export.declares_axes and sides.export.free_axes and not self._values
        if is_due and sides.match.is_exact and (variant := negated(sides.inputs.tensors)):
            yield from self._try_variant(variant)

    def _try_variant(self, variant: Variant, watched: Sequence[Read] = ()) -> Iterator[Result]:
        run = self._sides.run_source(self._sides.inputs.replaced(variant.changes), watched)
        outcome = self._judge(variant, run, is_resized=False)
        if isinstance(outcome, Result):
            yield outcome
        elif outcome:
            self._values.append(variant.text)

    def _try_sizes(self) -> Iterator[Result]:
        inputs = self._sides.inputs
        found = dimensions(inputs.tensors, self._sides.export.free_axes)
        if not self._sides.export.declares_axes:
            found = [x for x in found if not is_of_features(x, inputs.tensors, self._given)]
        found = found[:_MAX_DIMENSIONS]
        refused: dict[int, list[Dimension]] = {}
        for dimension in found:
            yield from self._try_dimension(dimension, dimension.title)
            if max(self._sizes.get(dimension.title, [0])) < dimension.size:
                refused.setdefault(dimension.size, []).append(dimension)
        for equal in refused.values():
            title = " and ".join(x.title for x in equal)
            if len(equal) > 1:
                yield from self._try_dimension(joined(equal), title)
            if title not in self._sizes and self._sides.export.declares_axes:
                self._refused += [x.title for x in equal if x.title not in self._sizes]
        edges = [x for x in found if x.is_of_pixels(inputs.tensors) and x.title in self._sizes]
        if self._given.size_conditions and len(edges) > 1 and len({x.size for x in edges}) == 1:
            # For a condition on the shorter side.
            yield from self._try_dimension(joined(edges), " and ".join(x.title for x in edges))

    def _try_dimension(self, dimension: Dimension, title: str) -> Iterator[Result]:
        inputs, by_line = self._sides.inputs, bool(self._given.size_conditions)
        choice = SizeChoice(dimension, inputs.tensors, self._given)
        for size in choice:
            if variant := resized(inputs.tensors, dimension, size):
                run = self._sides.run_source(inputs.replaced(variant.changes), by_line=by_line)
                outcome = self._judge(variant, run, is_resized=True)
                if isinstance(outcome, Result):
                    yield outcome
                elif outcome:
                    self._sizes.setdefault(title, []).append(size)
                    choice.agreed[size] = run
        self._too_far += choice.too_far

    def _judge(self, variant: Variant, run: LoggedRun, is_resized: bool) -> Result | bool:
        """The comparison, if the variant shows a difference. Else whether the two agreed on it."""
        sides, arguments = self._sides, self._sides.inputs.replaced(variant.changes)
        if run.outputs is None or _nonfinite(run.outputs) - _nonfinite(self._given.outputs or {}):
            return False
        try:
            exported = sides.export.run(arguments)
        except RefusedInputError:
            return False
        if sides.reproduces(run, exported):
            for read in run.changed_since(self._given):
                if self._has_turned(read):
                    self._unvaried.pop(read.place, None)
            return True
        logger = sides.source if isinstance(sides.source, ReadLogger) else None
        search = FrozenSearch(sides, logger, arguments, exported) if logger else None
        frozen = search.by_known_values(run, self._given) if search else None
        is_sure = sides.match.is_exact and not variant.is_extreme
        if not (frozen or is_resized or is_sure):
            return False
        result = None
        with suppress(UsageError, ReplayError):  # the two can be too unlike to pair
            result = sides.compare(arguments)
        if result is None or (first := result.first) is None:
            self._unclear.append(variant.text)
            return False
        if search and not frozen and (is_resized or (exported is None and sides.export.is_traced)):
            frozen = search.by_path(self._given, result, is_resized)
        if search and not frozen and is_resized:
            frozen = search.by_numbers(run, self._given, result)
            frozen = frozen or search.by_known_sizes(run, self._given)
        if first.status == "raised" and not first.site.file:  # the file does not have the line
            sites = (x.site for x in run.record.steps if x.module == first.module != "")
            result = result.with_first(located(first, next(sites, first.site)))
        if not (frozen or is_resized) and self._makes_nan(arguments):
            return False
        is_plain = is_sure and not _may_have_ties(run, exported)
        if not (frozen or first.status == "raised" or is_plain):
            self._unclear.append(variant.text)
            return False
        return self._differing(result, variant, frozen)

    def _has_turned(self, read: Read) -> bool:
        """Whether this read, which has changed, is past the bound that it is compared with."""
        if (turning := self._turning.get(read.place)) is None:
            return True
        return bool((read.answer - turning) * (self._given.reads[read.key].answer - turning) <= 0)

    def _makes_nan(self, arguments: Arguments) -> bool:
        """A NaN on the way, as from a negative root, shows that an input is not valid."""
        if not isinstance(source := self._sides.source, ReadLogger):
            return False
        steps = source.run(arguments, measured=True).record.steps
        return any(x.has_nan for step in steps for x in step.outputs)

    def _differing(self, result: Result, variant: Variant, frozen: Frozen | None) -> Result:
        result = frozen.in_place_of_first(result) if frozen else result
        text = f"They agree on the given inputs. All that follows is for {variant.text}."
        clause = f"on another input ({variant.text.replace('`', '')})"
        arguments = self._sides.inputs.replaced(variant.changes)
        return replace(result, other_inputs=OtherInputs(clause, text, arguments))

    def _with(self, *caveats: Caveat) -> Result:
        result = replace(self._result, caveats=(*self._result.caveats, *caveats))
        sizes = [f"{listed(sorted(each))} for {x}" for x, each in self._sizes.items()]
        if not (count := len(self._values) + sum(map(len, self._sizes.values()))):
            return result
        kinds = listed(x for x, tried in (("values", self._values), ("sizes", sizes)) if tried)
        clause = f"also on {counted(count, 'input')} of other {kinds}"
        text = f"Their outputs also agree with {'; '.join([*self._values, *sizes])}."
        return replace(result, other_inputs=OtherInputs(clause, text))

    def _caveats(self) -> Iterator[Caveat]:
        role = self._sides.role
        if self._refused:
            text = f"The {role} gave no result for another size of {listed(self._refused)}."
            names = listed(self._refused, most=2).replace("`", "")
            yield Caveat("other inputs", f"{names} could not be varied", text)
        if self._unclear:
            text = (
                f"The outputs differ with {listed(self._unclear, 'or', most=2)}, but rounding or a "
                "tie may explain that. Compare them on real inputs of that kind."
            )
            yield Caveat("other inputs", "some other inputs gave no clear result", text)
        if self._too_far and not self._sides.export.has_control_flow:
            places = list(dict.fromkeys(map(place, self._too_far)))
            text = (
                f"What the {role} does at {listed(places)} changes at a size that was too large to "
                "try, so the export may have frozen it. Compare them at that size."
            )
            yield Caveat("other inputs", f"{listed(places, most=2)} may be frozen", text)
        if places := list(dict.fromkeys(place(x.site) for x in self._unchecked())):
            text = (
                f"No input that was tried changed what the {role} reads into Python at "
                f"{listed(places)}, so the export may have frozen it. Compare them on "
                "one that does."
            )
            yield Caveat("other inputs", f"{listed(places, most=2)} may be frozen", text)

    def _unchecked(self) -> Sequence[Read]:
        """The user's own reads that never changed, but for guards: conditions whose other side
        raises, or leaves the outputs as they are."""
        sides, found = self._sides, []
        if not (sides.export.is_traced and isinstance(sides.source, ReadLogger)):
            return []
        for read in [x for x in self._unvaried.values() if not x.site.in_library][:_MAX_FLIPS]:
            answer = self._turning.get(read.place, nudged(read.answer))
            other = sides.source.run(sides.inputs.arguments, {read.key: answer})
            if other.outputs is not None and not sides.match.agree(
                other.outputs, self._exported or {}
            ):
                found.append(read)
        return found


def _may_have_ties(run: LoggedRun, exported: Outputs | None) -> bool:
    """Made-up inputs repeat themselves, and each side may rank equal values in its own way."""
    ranking = (x for x in run.record.steps if x.op in _RANKING)
    shapes = [{x.shape for x in (side or {}).values()} for side in (run.outputs, exported)]
    has_indices = any(not y.dtype.is_floating_point for x in ranking for y in x.outputs)
    return has_indices and shapes[1] <= shapes[0]


def _nonfinite(outputs: Outputs) -> set[str]:
    return {label for label, x in outputs.items() if not x.isfinite().all()}
