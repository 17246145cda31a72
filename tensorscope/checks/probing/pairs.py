"""Compares a run on a whole sequence with one that must give a part of the same results."""

import functools
import math
import random
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from tensorscope.checks.probing.alignment import Alignment, Match, distance
from tensorscope.checks.probing.cache_interface import CacheInterface
from tensorscope.checks.probing.named_inputs import computed_from_data, last_name
from tensorscope.checks.probing.no_noise import NoNoiseMode
from tensorscope.checks.probing.precision import Float64Mode, Jitter, JitterMode, in_float64
from tensorscope.checks.probing.trials import Call, TrialError, TrialRunner, comparable
from tensorscope.record.notation import number_text, shape_text
from tensorscope.record.steps import Gap, Record, Value
from tensorscope.torch_compat.devices import generators, widest_float
from tensorscope.torch_compat.nesting import Arguments, main_tensors, mapped, tensors_in
from tensorscope.tracing.observer import Observer

# It makes any calls that have to come first, and returns the arguments of the one to compare.
Side = Callable[[Callable[[Arguments], Call]], Arguments]

_LOSS = re.compile("loss|entropy")
SMALLEST = 1e-5  # of the relative differences that count
_MARGIN = 8  # how many times what rounding was seen to do may still be rounding


@dataclass(frozen=True)
class Conditions:
    """How one side is run: in float64, with its rounding disturbed, or from another seed."""

    float64: bool = False
    jitter: bool = False
    reseeded: bool = False


@dataclass(frozen=True)
class Result:
    """A readable tensor of the output. `name` is as in: the output `logits`."""

    name: str
    value: Value
    tensor: torch.Tensor


@dataclass(frozen=True)
class Outcome:
    """The results of one side, in the order of the output.

    Attributes:
        has_rounded: Whether a run in float64 read values that had been rounded to less.
    """

    record: Record
    results: list[Result]
    has_rounded: bool


@dataclass(frozen=True)
class Mismatch:
    """A result that differs by more than rounding.

    Attributes:
        index: Its number among the results.
        text: As in: the output differs by up to 0.3.
        conditions: Under which the difference was told from rounding.
        floor: The relative difference up to which a step agrees, under those.
    """

    index: int
    text: str
    conditions: Conditions
    floor: float


@dataclass(frozen=True)
class Pair:
    """Two ways to run the model, whose results must agree where `alignment` says.

    Attributes:
        subject: Completes "the probe for".
        cache: Tells the part of an output that is state for the next call, and no result.
        is_by_position: Whether to pass over what sums a sequence up, such as a loss.
    """

    runner: TrialRunner
    subject: str
    whole: Side
    part: Side
    alignment: Alignment
    cache: CacheInterface
    is_by_position: bool = False

    def mismatch(self) -> Mismatch | None:
        """The first result that differs, unless rounding explains all that do.

        Raises:
            TrialError: If a side raises or is random, or no result can be compared.
        """
        plain = Conditions()
        whole, part = self.run(self.whole, plain), self.run(self.part, plain)
        matches = dict(self._matches(whole, part))
        if not matches:
            raise TrialError("no output could be compared")
        # In 16 bits a leak may be no larger than rounding, and still show in float64.
        suspects = {i: x.distance for i, x in matches.items() if x.distance > SMALLEST}
        if not suspects:
            return None
        try:
            found = self._in_float64(suspects)
        except TrialError:
            found = self._beyond_rounding(whole, part, suspects, plain)
        if found is not None:
            self._require_no_randomness(whole, part, found.index, matches[found.index])
        return found

    def run(
        self, side: Side, conditions: Conditions, observers: Sequence[Observer] = ()
    ) -> Outcome:
        """Run one side from the user's state. The observers see only its last call."""
        jitter = Jitter(conditions.jitter)
        modes: list[TorchFunctionMode] = [NoNoiseMode()]
        if conditions.float64 or conditions.jitter:
            modes.append((Float64Mode if conditions.float64 else JitterMode)(jitter))
        with self.runner.isolation() as isolation:
            if conditions.reseeded:
                _reseed()

            def call(arguments: Arguments, observers: Sequence[Observer] = ()) -> Call:
                if conditions.float64:
                    arguments = mapped(arguments, torch.Tensor, functools.cache(in_float64))
                return self.runner.call(arguments, isolation, observers, modes)

            last = call(side(call), observers)
            results = list(self._results(last))
        return Outcome(last.record, results, jitter.has_values)

    def _results(self, call: Call) -> Iterator[Result]:
        state = {id(x) for _, x in tensors_in(self.cache.returned(call.output))}
        tensors = main_tensors(call.output)
        names = {id(x): last_name(path) for path, x in tensors_in(call.output)}
        for index, (value, tensor) in enumerate(zip(call.record.results, tensors, strict=False)):
            step = call.record.producer(value)
            is_loss = not index or names[id(tensor)] == "loss" or (step and _LOSS.search(step.op))
            counts = tensor.ndim or (is_loss and not self.is_by_position)  # a statistic does not
            if counts and id(tensor) not in state and (copy := comparable(tensor)) is not None:
                name = f"output {index}" if len(tensors) > 1 else "the output"
                name = f"the output `{key}`" if (key := names[id(tensor)]) else name
                yield Result(name, value, copy)

    def _matches(self, whole: Outcome, part: Outcome) -> Iterator[tuple[int, Match]]:
        """A loss comes last. Positions and masks that are only handed back are no results."""
        from_data = computed_from_data(part.record)
        pairs = list(enumerate(zip(whole.results, part.results, strict=False)))
        if self.is_by_position:
            pairs = [x for x in pairs if x[1][0].tensor.shape != x[1][1].tensor.shape] or pairs
        for index, (ours, theirs) in sorted(pairs, key=lambda x: not x[1][0].tensor.ndim):
            if not from_data(theirs.value):
                continue
            match = self.alignment.match(ours.tensor, theirs.tensor)
            if match is not None and self._is_shifted_index(ours.tensor, theirs.tensor):
                yield index, replace(match, distance=0.0)
            elif match is not None and (match.is_certain or match.distance <= SMALLEST):
                yield index, match
            else:
                shapes = " and then ".join(shape_text(x.tensor.shape) for x in (ours, theirs))
                text = f"The probe for {self.subject} skipped {ours.name}: it was {shapes}."
                self.runner.record.add_gap(Gap("skipped", text))

    def _is_shifted_index(self, ours: torch.Tensor, theirs: torch.Tensor) -> bool:
        """An index of a position, such as an answer's start, rightly counts the padding."""
        if not (self.alignment.is_cut and self.alignment.start and ours.dtype is torch.int64):
            return False
        return ours.equal(theirs + self.alignment.start)

    def _in_float64(self, suspects: dict[int, float]) -> Mismatch | None:
        if not self.runner.has_float64:
            raise TrialError("the device has no float64")
        wide = Conditions(float64=True)
        whole, part = self.run(self.whole, wide), self.run(self.part, wide)
        for index, match in self._matches(whole, part):
            if min(match.distance, 1) > 100 * suspects.get(index, math.inf):
                raise TrialError("a kernel misreads float64")
        return self._beyond_rounding(whole, part, suspects, wide)

    def _beyond_rounding(
        self, whole: Outcome, part: Outcome, suspects: dict[int, float], conditions: Conditions
    ) -> Mismatch | None:
        @functools.cache
        def jittered() -> tuple[Outcome, Outcome]:
            if conditions.float64 and not (whole.has_rounded or part.has_rounded):
                return whole, part
            changed = replace(conditions, jitter=True)
            return self.run(self.whole, changed), self.run(self.part, changed)

        for index, match in self._matches(whole, part):
            if index not in suspects or match.distance <= SMALLEST:
                continue
            ours, theirs = self._compared(whole, part, index, match)
            again = self._compared(*jittered(), index, match)
            noise = max(distance(ours, again[0]), distance(theirs, again[1]))
            if not conditions.float64 and ours.is_floating_point():  # TorchScript gets no jitter
                noise = max(noise, torch.finfo(ours.dtype).eps * (1 if ours.itemsize < 4 else 100))
            if match.distance > _MARGIN * noise:
                floor = max(SMALLEST / 10, min(_MARGIN * noise, match.distance / 2))
                return Mismatch(
                    index,
                    f"{whole.results[index].name} {_difference(ours, theirs)}",
                    conditions,
                    floor,
                )
        return None

    def _compared(
        self, whole: Outcome, part: Outcome, index: int, match: Match
    ) -> tuple[torch.Tensor, torch.Tensor]:
        ours, theirs = whole.results[index].tensor, part.results[index].tensor
        return match.select(ours), theirs if self.alignment.is_cut else match.select(theirs)

    def _require_no_randomness(
        self, whole: Outcome, part: Outcome, index: int, match: Match
    ) -> None:
        reseeded = Conditions(reseeded=True)
        again = self.run(self.whole, reseeded), self.run(self.part, reseeded)
        before, after = (self._compared(*x, index, match) for x in ((whole, part), again))
        moved = max(map(distance, before, after))
        if moved > 0 and moved >= min(match.distance, 1) / _MARGIN:
            raise TrialError("the output is random, beyond dropout and normal or uniform noise")


def one_call(arguments: Arguments) -> Side:
    """The side that is just a call with these arguments."""
    return lambda call: arguments


def _reseed() -> None:
    random.seed(1)
    np.random.seed(1)
    torch.default_generator.manual_seed(1)
    for generator in generators():
        generator.manual_seed(1)


def _difference(ours: torch.Tensor, theirs: torch.Tensor) -> str:
    if (ours.isfinite() != theirs.isfinite()).any():
        return "differs by a NaN or inf"
    largest = (widest_float(ours) - widest_float(theirs)).nan_to_num(0).abs().max()
    return f"differs by up to {number_text(largest.item())}"
