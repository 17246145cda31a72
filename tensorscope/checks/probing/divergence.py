"""Finds the step at which the two sides of a pair diverge on the way to a result that differs."""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch

from tensorscope.checks.catalog import Violation
from tensorscope.checks.guard import guarded
from tensorscope.checks.lineage.wording import link
from tensorscope.checks.located import at_step, finding
from tensorscope.checks.probing.alignment import Alignment, distance
from tensorscope.checks.probing.blame import affected_values
from tensorscope.checks.probing.fingerprints import KeyedObserver, is_plain
from tensorscope.checks.probing.named_inputs import computed_from_data
from tensorscope.checks.probing.pairs import Mismatch, Outcome, Pair
from tensorscope.checks.probing.trials import TrialError, as_real
from tensorscope.record.findings import Cause, Finding, Link
from tensorscope.record.op_traits import UNINITIALISED
from tensorscope.record.steps import Record, Step, Value
from tensorscope.torch_compat.internals import no_torch_function, unobserved
from tensorscope.torch_compat.nesting import Arguments, main_tensors, tensors_in
from tensorscope.tracing.ops import Op, identify
from tensorscope.tracing.tracer import Tracer


@dataclass(frozen=True)
class Divergence:
    """Where the second side of a pair first differs.

    Attributes:
        record: The run of that side.
        path: The values that differ, from the first to the output.
        culprit: The one to blame. Integers such as positions may come before it.
        is_of_positions: Whether it is computed from positions and masks alone.
        base_steps: The number in the probe's own run of each step that it has too.
        is_exact: False if the budget left earlier steps uncompared.
    """

    record: Record
    path: list[Value]
    culprit: Value
    is_of_positions: bool
    base_steps: dict[int, int]
    is_exact: bool

    @property
    def step(self) -> Step | None:
        return self.record.producer(self.culprit)

    def finding(self, violation: Violation, verb: str) -> Finding:
        """The violation at the culprit's step. `verb` completes "this is the first step to"."""
        if (step := self.step) is None:
            return finding(violation)
        chain: list[Link] = []
        for value in self.path:
            made = link(self.record.producer(value), value, "Passed on" if chain else "The first")
            if made.step in self.base_steps:
                chain.append(replace(made, step=self.base_steps[made.step]))
        index = self.base_steps.get(step.index)
        text = f"On the way to the output, this is the first step to {verb}."
        if index is None:
            text += " The call that was probed does not take it."
        if not self.is_exact:
            text += " It may be an earlier one: `scope.budget` ran out before it."
        cause = Cause(text, index, "", tuple(chain))
        return replace(at_step(finding(violation, cause=cause), step), step=index)


def divergence(pair: Pair, mismatch: Mismatch) -> Divergence:
    """Run both sides again, and walk back from the result through the values that differ.

    What is computed from positions alone may differ and do no harm, as rotary embeddings do when
    all positions shift alike. So it is blamed only if the whole's values for it change the result.
    """
    keeper = _Keeper(pair.runner.budget)
    pair.run(pair.whole, mismatch.conditions, [keeper])

    def compare(patches: dict[Hashable, torch.Tensor]) -> tuple[_Comparer, Outcome]:
        comparer = _Comparer(keeper, pair.alignment, mismatch.floor, patches)
        return comparer, pair.run(pair.part, mismatch.conditions, [comparer])

    comparer, outcome = compare({})
    result = outcome.results[mismatch.index]
    from_data = computed_from_data(outcome.record)
    reached = affected_values(result.value, outcome.record, comparer.may_differ)
    suspects = [x for x in comparer.expected if x in reached and not from_data(x)]
    if suspects:
        try:
            again, patched = compare({comparer.key_of(x): comparer.expected[x] for x in suspects})
        except TrialError:
            pass
        else:
            if distance(result.tensor, patched.results[mismatch.index].tensor) <= mismatch.floor:
                comparer, outcome = again, patched
    return _located(pair, comparer, outcome, mismatch.index, keeper.is_whole)


def _located(
    pair: Pair, comparer: "_Comparer", outcome: Outcome, index: int, is_whole: bool
) -> Divergence:
    record, result = outcome.record, outcome.results[index].value
    reached = affected_values(result, record, comparer.may_differ)
    differing = [x for x in reached if comparer.differs.get(x)]
    from_data = computed_from_data(record)

    def only_steers(value: Value) -> bool:
        """Positions do, and so does a mask that one of torch's layers has converted."""
        step = record.steps[value.step or 0]
        is_converted = step.call and step.call.builtin and step.op != "embedding"
        return not value.can_be_nan or bool(is_converted and not from_data(value))

    culprit = min(differing, key=lambda x: (only_steers(x), x.step or 0), default=result)
    earlier = affected_values(culprit, record, lambda x: comparer.differs.get(x, False))
    path = [min(earlier, key=lambda x: x.step or 0)]
    for later in (earlier, reached):
        while (value := later[path[-1]]) is not None:
            path.append(value)
    base = {key: number for number, key in pair.runner.base.prints.keys.items()}
    base_steps = {number: base[key] for number, key in comparer.keys.items() if key in base}
    is_of_positions = not from_data(culprit)
    return Divergence(
        record, path, culprit, is_of_positions, base_steps, is_whole or bool(differing)
    )


class _ValueObserver(KeyedObserver):
    """Sees each step's operands and outputs.

    The operands show what a step gave that only one side takes, such as the `cat` onto a cache.
    """

    def __init__(self) -> None:
        super().__init__()
        self._operands: list[tuple[str, Value, torch.Tensor]] = []

    def at_value(self, place: Hashable, value: Value, tensor: torch.Tensor) -> None:
        raise NotImplementedError

    def op_starts(self, tracer: Tracer, step: Step, op: Op, arguments: Arguments) -> None:
        written = {id(x) for x in op.written(*arguments)}
        given = tensors_in(arguments, objects=False)
        self._operands = [(at, tracer.flow.read(x), x) for at, x in given if id(x) not in written]

    def after_op(self, tracer: Tracer, step: Step, arguments: Arguments, result: Any) -> Any:
        key = self.new_key(step)
        with guarded(tracer.record, "The probe"), no_torch_function(), unobserved():
            for name, value, tensor in self._values(step, arguments, result):
                real = as_real(tensor.detach())
                if value.step is not None and not value.unwritten and is_plain(real):
                    self.at_value((key, name), value, real)
        return result

    def _values(
        self, step: Step, arguments: Arguments, result: Any
    ) -> Iterator[tuple[str | int, Value, torch.Tensor]]:
        yield from self._operands
        self._operands = []
        if step.op not in UNINITIALISED:
            tensors = main_tensors(result) or identify(step.func).written(*arguments)
            yield from zip(range(len(tensors)), step.outputs, tensors, strict=False)


class _Keeper(_ValueObserver):
    """Keeps the values on the CPU, until the budget is spent."""

    def __init__(self, budget: int) -> None:
        super().__init__()
        self.tensors: dict[Hashable, torch.Tensor] = {}
        self.is_whole = True
        self._room = budget
        self._kept: dict[Value, torch.Tensor] = {}

    def at_value(self, place: Hashable, value: Value, tensor: torch.Tensor) -> None:
        if value not in self._kept:
            self._room -= tensor.nbytes
            if self._room < 0:
                self.is_whole = False
                return
            self._kept[value] = tensor.to("cpu", copy=True)
        self.tensors[place] = self._kept[value]


class _Comparer(_ValueObserver):
    """Compares each value with the kept one.

    Attributes:
        differs: For each value that could be compared, whether it does.
        expected: For the floating-point ones that do, what the other side has.
    """

    def __init__(
        self,
        keeper: _Keeper,
        alignment: Alignment,
        floor: float,
        patches: dict[Hashable, torch.Tensor],
    ) -> None:
        """`patches` are written over the outputs that have their keys."""
        super().__init__()
        self.differs: dict[Value, bool] = {}
        self.expected: dict[Value, torch.Tensor] = {}
        self._kept, self._alignment, self._floor = keeper.tensors, alignment, floor
        self._patches = patches

    def may_differ(self, value: Value) -> bool:
        return self.differs.get(value, True)

    def after_op(self, tracer: Tracer, step: Step, arguments: Arguments, result: Any) -> Any:
        super().after_op(tracer, step, arguments, result)
        patch = self._patches.get((self.keys[step.index], 0))
        if patch is None or not isinstance(result, torch.Tensor):
            return result
        with no_torch_function():
            patch = torch.view_as_complex(patch) if result.is_complex() else patch
            return patch.to(result) if patch.shape == result.shape else result

    def at_value(self, place: Hashable, value: Value, tensor: torch.Tensor) -> None:
        if value in self.differs or (kept := self._kept.get(place)) is None:
            return
        match = self._alignment.match(kept, tensor.cpu()) if kept.dtype is tensor.dtype else None
        if match is not None and (match.distance <= self._floor or match.is_certain):
            self.differs[value] = match.distance > self._floor
            if self.differs[value] and self._alignment.is_cut and tensor.is_floating_point():
                self.expected[value] = match.select(kept)
