"""Bisects two PyTorch models, by module."""

import math
from collections.abc import Collection, Iterator, Sequence

import torch

from tensorscope.comparison.backends.deviation import Deviation
from tensorscope.comparison.backends.protocol import UntracedOutputs
from tensorscope.comparison.backends.pytorch import TorchBackend
from tensorscope.comparison.bisection.module_swap import ModulePair, run_swapped
from tensorscope.comparison.bisection.output_error import OutputError, returned
from tensorscope.comparison.bisection.plan import Change, Part, Plan
from tensorscope.comparison.bisection.search import Choice, Error, fewest, plan_rows, within_reach
from tensorscope.comparison.bisection.trials import trials
from tensorscope.comparison.matching.module_paths import ModulePaths
from tensorscope.comparison.metrics.distance import on_cpu
from tensorscope.comparison.outline import Activation, Crash, OutlineCall, RunOutline
from tensorscope.errors import UsageError

_ELSEWHERE = (
    "The rest of the error does not come from a submodule that both sides have, but from code such "
    "as the model's own `forward`, or from the cast of its inputs. `ts.compare` finds the op."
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
    is_compilers = is_compiled and not any(sides.pairs[x].differs for x in choice.kept)
    change: Change = "compiled" if is_compilers else "other"
    notes = (*sides.output_error.notes, *[_ELSEWHERE] * (reached > target))
    return Plan(sides.ours.name, sides.theirs.name, change, target, original, reached, rows, notes)


class _ModuleTree:
    """The parts, each inside the nearest one that calls it."""

    def __init__(self, calls: dict[Part, OutlineCall]) -> None:
        self.parts = list(calls)
        by_path = {call.path: part for part, call in calls.items()}
        self._children: dict[Part | None, list[Part]] = {}
        for part, call in calls.items():
            outer = (by_path.get(x.path) for x in call.with_parents())
            parent = next((x for x in outer if x not in (None, part)), None)
            self._children.setdefault(parent, []).append(part)

    def choice(self, error: Error, target: float, among: Collection[Part]) -> Choice:
        """Innermost modules if they will do. Otherwise larger ones, for the ops between those."""
        best: list[Part] = []
        for level in self._levels():
            parts = [x for x in level if x in among or x in self._children]
            if error(frozenset(parts)) <= target:
                best = parts
                break
            if within_reach(target, error(frozenset(parts))) < error(frozenset(best)):
                best = parts
        target = within_reach(target, error(frozenset(best)))
        return self._narrowed(fewest(best, error, target), error, target, among)

    def _narrowed(
        self, choice: Choice, error: Error, target: float, among: Collection[Part]
    ) -> Choice:
        kept, harm, waiting = list(choice.kept), dict(choice.harm), list(choice.kept)
        while waiting:
            part = waiting.pop()
            others = frozenset(kept) - {part}
            inner = [x for x in self._children.get(part, ()) if x in among or x in self._children]
            if inner and error(others | {*inner}) <= target:
                found = fewest(inner, lambda some, others=others: error(others | some), target)  # type: ignore[misc]
                at = kept.index(part)
                kept[at : at + 1] = found.kept
                del harm[part]
                harm |= dict.fromkeys(found.harm, math.nan)  # theirs was measured among others
                waiting += found.kept
        return Choice(kept, harm)

    def _levels(self) -> Iterator[list[Part]]:
        """The innermost modules, then those that hold only such, and so on."""
        heights: dict[Part, int] = {}
        for part in reversed(self.parts):
            heights[part] = 1 + max((heights[x] for x in self._children.get(part, ())), default=-1)

        def cut(parent: Part | None, height: int) -> Iterator[Part]:
            for part in self._children.get(parent, ()):
                yield from [part] if heights[part] <= height else cut(part, height)

        return (list(cut(None, x)) for x in range(max(heights.values(), default=-1) + 1))


class _Sides:
    """The two models, their modules in common, and the ways to run a choice of them."""

    def __init__(self, reference: TorchBackend, candidate: TorchBackend) -> None:
        self._candidate = candidate
        self.ours, self.theirs = reference.outline(), candidate.outline()
        for side, run in (("reference", self.ours), ("candidate", self.theirs)):
            if run.crash:
                returned(run.crash, side)
        self.pairs: dict[Part, ModulePair] = {}
        for (ours, *_), (theirs, *_) in ModulePaths(self.ours, self.theirs, []).calls():
            if ours.path and not _is_whole(theirs, self.theirs):
                modules = reference.modules[ours.path], candidate.modules[theirs.path]
                part = Part(ours.path, ours.path, ours.kind)
                self.pairs.setdefault(part, ModulePair(*modules, ours, theirs))
        self.tree = _ModuleTree({part: pair.ours for part, pair in self.pairs.items()})
        # As in a comparison, compiled code runs in the caller's grad mode if it can.
        self._with_grad = self.theirs.is_compiled and not isinstance(
            candidate.run_untraced(True), Crash
        )
        expected = returned(reference.run_untraced(self._with_grad), "reference")
        main = {x: expected[x] for x in _main_outputs(self.ours) if x in expected}
        self.output_error = OutputError(main, _main_outputs(self.theirs))
        # Swapping turns fused attention off, which changes padded positions on both sides.
        self._unfused_error = self.output_error
        if self.ours.is_fusable and not self.theirs.is_compiled:
            unfused = returned(run_swapped(reference, [], compiled=False), "reference")
            self._unfused_error = OutputError(
                {x: unfused[x] for x in main}, _main_outputs(self.theirs)
            )
        self._original = candidate.run_untraced(self._with_grad)
        if not isinstance(self._original, Crash):
            self.output_error.require_shapes(self._original.tensors)

    def differing(self, is_compiled: bool) -> set[Part]:
        return {part for part, pair in self.pairs.items() if is_compiled or pair.differs}

    def real_error(self, kept: frozenset[Part]) -> float:
        if not kept:
            return self.output_error.of(self._original)
        return self._error(kept, self.theirs.is_compiled)

    def choice_without_compiling(self, target: float) -> Choice:
        """A guess from eager runs, since each real run has to compile."""
        with trials(lambda kept: self._error(kept, compiled=False)) as eager:
            if eager(frozenset()) > target:
                return self.tree.choice(eager, target, self.differing(is_compiled=False))
        by_path = {pair.theirs.path: part for part, pair in self.pairs.items()}
        holders = (_holder(*x, by_path) for x in self._candidate.deviations.items())
        parts = [x for x in dict.fromkeys(holders) if x is not None]
        with trials(self._estimated_error) as estimate:
            is_enough = estimate(frozenset(parts)) <= target
            return fewest(parts, estimate, target) if is_enough else Choice()

    def _error(self, kept: frozenset[Part], compiled: bool) -> float:
        pairs = [self.pairs[x] for x in kept]
        with_grad = compiled and self._with_grad
        return self._unfused_error.of(run_swapped(self._candidate, pairs, compiled, with_grad))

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


def _is_whole(call: OutlineCall, run: RunOutline) -> bool:
    """Whether it is the model itself, inside a wrapper."""
    has_children = any(x.parent is call for x in run.calls)
    return len(call.operations) == len(run.operations) and has_children


def _main_outputs(run: RunOutline) -> Sequence[str]:
    return [x for x, y in run.root.outputs.items() if y.stats and x not in run.in_objects]
