"""Bisects two PyTorch models, by module."""

import functools
import math
from collections.abc import Sequence

import torch

from tensorscope.comparison.backends.deviation import Deviation
from tensorscope.comparison.backends.protocol import UntracedOutputs
from tensorscope.comparison.backends.pytorch import TorchBackend
from tensorscope.comparison.bisection.module_pairs import module_pairs
from tensorscope.comparison.bisection.module_swap import ModuleSwap, run_eagerly
from tensorscope.comparison.bisection.module_tree import ModuleTree
from tensorscope.comparison.bisection.output_error import OutputError, returned
from tensorscope.comparison.bisection.plan import Change, Part, Plan
from tensorscope.comparison.bisection.search import Choice, fewest, plan_rows
from tensorscope.comparison.bisection.trials import trials
from tensorscope.comparison.metrics.distance import on_cpu
from tensorscope.comparison.outline import Activation, Crash, RunOutline
from tensorscope.errors import UsageError

_FUSED = (
    "The errors are those with torch's fused attention turned off on both sides. With it the "
    "candidate's is {:.3g}, as a side that uses it gives zeros at padded positions."
)
_ELSEWHERE = (
    "The rest of the error does not come from a submodule that both sides have, but from code such "
    "as the model's own `forward`, or from the cast of its inputs. `ts.compare` finds the op."
)
_JOINED = (
    "Do not cast a tensor that goes from one of these modules straight to another. With such casts "
    "the least error found is {:.3g}."
)


def bisect_modules(reference: TorchBackend, candidate: TorchBackend, target: float) -> Plan:
    sides = _Sides(reference, candidate)
    tree, is_compiled = sides.tree, sides.theirs.is_compiled
    with trials(sides.real_error) as error:
        original, choice = error(frozenset()), Choice()
        if original > target and not tree.parts:
            raise UsageError(
                "The two models have no submodule in common, so there is nothing to choose from. "
                "`ts.compare` finds the op at which they diverge."
            )
        if original > target and is_compiled:
            choice = sides.choice_without_compiling(target)
        if error(frozenset(choice.kept)) > target:
            choice = tree.choice(error, target, sides.differing(is_compiled))
        rows, reached = plan_rows(choice, error), error(frozenset(choice.kept))
    notes = sides.notes
    if reached > target and not is_compiled and any(x.is_cast for x in sides.pairs.values()):
        with trials(functools.partial(sides.eager_error, joined=True)) as error:
            other = tree.choice(error, target, sides.differing(is_compiled))
            if (least := error(frozenset(other.kept))) <= target or least < reached == math.inf:
                notes.append(_JOINED.format(reached))
                choice, rows, reached = other, plan_rows(other, error), least
    notes += [_ELSEWHERE] * (reached > target)
    is_compilers = is_compiled and not any(sides.pairs[x].differs for x in choice.kept)
    change: Change = "compiled" if is_compilers else "other"
    names = sides.ours.name, sides.theirs.name
    return Plan(*names, change, target, original, reached, rows, tuple(notes))


class _Sides:
    """The two models, their modules in common, and the ways to run a choice of them."""

    def __init__(self, reference: TorchBackend, candidate: TorchBackend) -> None:
        self._candidate = candidate
        self.ours, self.theirs = reference.outline(), candidate.outline()
        for side, run in (("reference", self.ours), ("candidate", self.theirs)):
            if run.crash:
                returned(run.crash, side)
        self.pairs = module_pairs((reference, self.ours), (candidate, self.theirs))
        self._swap = ModuleSwap(candidate, self.pairs.values())
        self.tree = ModuleTree({part: pair.ours for part, pair in self.pairs.items()})
        # As in a comparison, compiled code runs in the caller's grad mode if it can.
        self._with_grad = self.theirs.is_compiled and not isinstance(
            candidate.run_untraced(True), Crash
        )
        # Compiled code can be right at its first call only.
        calls = range(1 + self.theirs.is_compiled)
        self._original = [candidate.run_untraced(self._with_grad) for _ in calls]
        self.output_error = self._against(reference.run_untraced(self._with_grad))
        self.notes = list(self.output_error.notes)
        if (self.ours.is_fusable or self.theirs.is_fusable) and not self.theirs.is_compiled:
            fused = self.output_error.of(*self._original)
            self._original = [run_eagerly(candidate, {})]
            self.output_error = self._against(run_eagerly(reference, {}))
            if not math.isclose(fused, self.real_error(frozenset()), rel_tol=0.1, abs_tol=1e-4):
                self.notes.append(_FUSED.format(fused))
        if not isinstance(first := self._original[0], Crash):
            self.output_error.require_shapes(first.tensors)

    def differing(self, is_compiled: bool) -> set[Part]:
        pairs = self.pairs.items()
        return {x for x, pair in pairs if is_compiled or self._swap.rounds(pair) or pair.differs}

    def real_error(self, kept: frozenset[Part]) -> float:
        if not kept:
            return self.output_error.of(*self._original)
        if not self.theirs.is_compiled:
            return self.eager_error(kept)
        pairs = [self.pairs[x] for x in kept]
        return self.output_error.of(*self._swap.run_compiled(pairs, self._with_grad))

    def eager_error(self, kept: frozenset[Part], joined: bool = False) -> float:
        return self.output_error.of(self._swap.run_eagerly([self.pairs[x] for x in kept], joined))

    def choice_without_compiling(self, target: float) -> Choice:
        """A guess from eager runs, since each real run has to compile."""
        with trials(self.eager_error) as eager:
            if eager(frozenset()) > target:
                return self.tree.choice(eager, target, self.differing(is_compiled=False))
        by_path = {pair.theirs.path: part for part, pair in self.pairs.items()}
        holders = (_holder(*x, by_path) for x in self._candidate.deviations.items())
        parts = [x for x in dict.fromkeys(holders) if x is not None]
        with trials(self._estimated_error) as estimate:
            is_enough = estimate(frozenset(parts)) <= target
            return fewest(parts, estimate, target) if is_enough else Choice()

    def _against(self, reference: UntracedOutputs | Crash) -> OutputError:
        expected = returned(reference, "reference")
        main = {x: expected[x] for x in _main_outputs(self.ours) if x in expected}
        return OutputError(main, _main_outputs(self.theirs))

    def _estimated_error(self, kept: frozenset[Part]) -> float:
        """With the compiler's deviations everywhere but in these modules."""
        paths = {self.pairs[x].theirs.path for x in kept}
        inside = (x for call in self.theirs.calls if call.path in paths for x in call.operations)
        outputs = {x: self.theirs.root.outputs[x] for x in _main_outputs(self.theirs)}
        values: dict[Activation, torch.Tensor] = {}
        self._candidate.visit(
            {*outputs.values()},
            lambda x, tensor: values.update({x: on_cpu(tensor).clone()}),
            uncompiled={x for operation in inside for x in operation.outputs},
        )
        found = {label: values[x] for label, x in outputs.items() if x in values}
        return self.output_error.of(UntracedOutputs(found))


def _holder(activation: Activation, deviation: Deviation, parts: dict[str, Part]) -> Part | None:
    """The innermost part that has the op, unless all that the compiler does there is rounding."""
    if deviation.is_rounding or activation.producer is None:
        return None
    return next(
        (parts[x.path] for x in activation.producer.call.with_parents() if x.path in parts), None
    )


def _main_outputs(run: RunOutline) -> Sequence[str]:
    return [x for x, y in run.root.outputs.items() if y.stats and x not in run.in_objects]
