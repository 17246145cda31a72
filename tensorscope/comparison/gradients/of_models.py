"""Compares two models' backward passes by running them, once their forward passes agree.

Both start from the same random gradient at each output. If a parameter's or an input's gradient
then differs, the candidate runs once more with the reference's values and gradients put in at each
pair, so that an error which still shows is that step's own.
"""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace

import torch

from tensorscope.comparison import caveats
from tensorscope.comparison.backends.backward_run import (
    BackwardOutcome,
    BackwardRequest,
    Differentiated,
)
from tensorscope.comparison.backends.pytorch import TorchBackend
from tensorscope.comparison.gradients import pairs as gradient_pairs
from tensorscope.comparison.gradients.pairs import GradientPair
from tensorscope.comparison.gradients.rows import GradientEvidence, gradient_rows, statuses
from tensorscope.comparison.matching.layouts import best_layout
from tensorscope.comparison.matching.pair import Pair
from tensorscope.comparison.matching.pairing import Pairing
from tensorscope.comparison.metrics.distance import (
    Distance,
    Tolerance,
    estimate,
    magnitude,
    on_cpu,
)
from tensorscope.comparison.outline import Activation, Crash, UsedWeight
from tensorscope.comparison.result import Caveat, Result, Row
from tensorscope.comparison.row_builder import crash_row, measured
from tensorscope.comparison.statuses import INHERITED, NEW, OK
from tensorscope.comparison.value_store import ValueStore
from tensorscope.comparison.weight_differences import paired_weights
from tensorscope.tracing.statistics import statistics

# For statistics, which pick the weights to be compared: of partners, and of any two.
_ROUGHLY, _CLOSELY = Tolerance(0.02), Tolerance(1e-4)
_MAX_SPLIT = 32  # pairs whose terms are held at once
_COMPILED = (
    "The {}'s compiled backward gives `{}` another gradient than the same code run eagerly. The "
    "fault is in this layer or after it."
)

Seeds = dict[Activation, torch.Tensor]


@dataclass(frozen=True)
class ForwardPass:
    """What the comparison of the forward passes leaves for that of the backward passes.

    Attributes:
        alike: The pairs that are the same tensor, up to rounding.
        values: The reference's, for those.
        budget: How many bytes of the reference's gradients may stay in memory.
    """

    pairing: Pairing
    alike: Sequence[Pair]
    values: ValueStore
    budget: int


def with_gradients(
    result: Result, backends: tuple[TorchBackend, TorchBackend], forward: ForwardPass
) -> Result:
    """The result with the rows of the backward pass after its own."""
    pairing = forward.pairing
    pairs = [
        *gradient_pairs.of_activations(forward.alike),
        *gradient_pairs.of_inputs(pairing),
        *_equal_weights(pairing),
    ]
    slots = {x.reference: Activation(x.reference.shape, x.reference.dtype, None) for x in pairs}
    with closing(ValueStore(slots.values(), forward.budget)) as store:
        runs = _BackwardRuns(backends, forward, slots, store)
        evidence = runs.measure(pairs)
        if runs.crash is not None:
            row = replace(crash_row(*runs.crash, pairing), is_gradient=True)
            return replace(result, rows=(*result.rows, row), error=runs.crash[1].error)
        rows = gradient_rows(pairing, evidence)
        compiled, unchecked = runs.compiled_rows(evidence)
    ends = [*(row for pair, row in rows.items() if pair.is_end), *compiled]
    compared = {y for x in evidence.pairs for y in (x.reference, x.candidate)}
    left_out = [x.name or "a tensor" for x in runs.trained if x not in compared]
    if left_out or not ends:
        unchecked.append(caveats.unpaired_gradients(left_out))
    if any(x.is_end and x.reference in runs.with_nan and y.status == OK for x, y in rows.items()):
        unchecked.append(caveats.nan_gradients())
    return replace(
        result,
        rows=(*result.rows, *rows.values(), *compiled),
        gradients=tuple(ends),
        caveats=(*result.caveats, *unchecked),
    )


class _BackwardRuns:
    """Runs the candidate's backward pass against the reference's stored gradients.

    Attributes:
        crash: The side whose backward pass raised, and what.
        trained: The weights of both sides that get a gradient.
        with_nan: The reference's tensors whose gradient has NaN.
    """

    def __init__(
        self,
        backends: tuple[TorchBackend, TorchBackend],
        forward: ForwardPass,
        slots: Mapping[Differentiated, Activation],
        store: ValueStore,
    ) -> None:
        self.crash: tuple[str, Crash] | None = None
        self.trained: list[UsedWeight] = []
        self.with_nan: set[Differentiated] = set()
        self._backends, self._forward, self._slots, self._store = backends, forward, slots, store
        self._seeds = _seeds(forward.pairing)
        self._sizes: dict[Differentiated, float] = {}  # of the gradients that the reference gives

    def measure(self, pairs: Sequence[GradientPair]) -> GradientEvidence:
        pairing = self._forward.pairing
        ours = self._run(0, BackwardRequest(self._seeds[0], self._slots, self._keep))
        arrived: set[Differentiated] = set()
        request = BackwardRequest(
            self._seeds[1], {x.candidate for x in pairs}, lambda x, _: arrived.add(x)
        )
        theirs = ours if self.crash else self._run(1, request)
        if self.crash:
            return GradientEvidence((), {})
        for outcome in (ours, theirs):
            self.trained += [x for x in outcome.leaves if x not in outcome.starved]
        given = (self._sizes.keys(), arrived)
        starved = {}
        for pair in pairs:
            has = [x in y for x, y in zip((pair.reference, pair.candidate), given, strict=True)]
            side, key = ("candidate", pair.candidate) if has[0] else ("reference", pair.reference)
            # Of an activation that requires no gradient, nothing is known.
            if has[0] != has[1] and (pair.is_end or key in ours.starved or key in theirs.starved):
                starved[pair] = side
        both = [x for x in pairs if x.reference in self._sizes and x.candidate in arrived]
        ordered = gradient_pairs.linked(pairing, [*both, *starved], self._sizes)
        total, _, _ = self._against(ordered, isolating=False)
        evidence = GradientEvidence(ordered, total, starved=starved)
        if not any(x.is_end and total[x].fails for x in ordered):
            return evidence
        isolated, overwritten, _ = self._against(ordered, isolating=True)
        evidence = replace(evidence, isolated=isolated, overwritten=overwritten)
        new = [x for x, y in statuses(pairing, evidence).items() if y == NEW][:_MAX_SPLIT]
        split = {x.reference for x in new}
        mine = self._run(0, BackwardRequest(self._seeds[0], split, lambda *_: None, split)).terms
        others = self._against(ordered, isolating=True, split=new)[2].terms
        terms = {x: (mine.get(x.reference, {}), others.get(x.candidate, {})) for x in new}
        return replace(evidence, terms=terms)

    def compiled_rows(self, evidence: GradientEvidence) -> tuple[list[Row], list[Caveat]]:
        """The traced passes are eager. These rows have the gradients of the real, compiled ones."""
        pairing, ends = self._forward.pairing, [x for x in evidence.pairs if x.is_end]
        real: dict[Differentiated, torch.Tensor] = {}
        unchecked, sides = [], []
        for number, (side, run) in enumerate(pairing.sides.items()):
            if run.is_compiled:
                found = self._backends[number].compiled_gradients(self._seeds[number])
                unchecked += [caveats.eager_gradients(side)] if found is None else []
                sides += [] if found is None else [side]
                real |= found or {}
        if not sides:
            return [], unchecked
        if "candidate" not in sides:
            keys = {x.candidate for x in ends}
            self._run(
                1, BackwardRequest(self._seeds[1], keys, lambda x, y: real.update({x: on_cpu(y)}))
            )
        rows: list[Row] = []
        for pair in ends:
            ours = _or_zeros(real, pair.reference) if "reference" in sides else self._stored(pair)
            distance = pair.layout.measure(ours, _or_zeros(real, pair.candidate), pair.tolerance)
            # The error passes on to every layer before, so only the first to have it is new.
            is_far = (
                pairing.tolerances.exceeds_rounding(distance) and not evidence.total[pair].fails
            )
            is_new = is_far and not any(x.status == NEW for x in rows)
            row = Row(
                pair.layout.call.path,
                f"compiled {pair.name.rpartition('.')[2]}.grad",
                NEW if is_new else INHERITED if distance.fails else OK,
                cause=_COMPILED.format(sides[-1], pair.name) if is_new else "",
                shape=pair.reference.shape,
                is_gradient=True,
            )
            rows.append(measured(row, distance))
        return rows, unchecked

    def _run(self, side: int, request: BackwardRequest) -> BackwardOutcome:
        outcome = self._backends[side].backward(request)
        if outcome.crash is not None:
            self.crash = [*self._forward.pairing.sides][side], outcome.crash
        return outcome

    def _keep(self, key: Differentiated, gradient: torch.Tensor) -> None:
        self._store.put(self._slots[key], gradient)
        stats = statistics(on_cpu(gradient))
        self._sizes[key] = magnitude(stats)
        if stats and stats.nan:
            self.with_nan.add(key)

    def _stored(self, pair: GradientPair) -> torch.Tensor:
        is_stored = pair.reference in self._sizes
        return self._store.get(self._slots[pair.reference]) if is_stored else _zeros(pair.reference)

    def _against(
        self, pairs: Sequence[GradientPair], isolating: bool, split: Collection[GradientPair] = ()
    ) -> tuple[dict[GradientPair, Distance], set[GradientPair], BackwardOutcome]:
        distances: dict[GradientPair, Distance] = {}
        overwritten: set[GradientPair] = set()
        at: dict[Differentiated, list[GradientPair]] = {}
        for pair in pairs:
            at.setdefault(pair.candidate, []).append(pair)
        values = {x.candidate: x for x in self._forward.alike if isolating and x.candidate.writable}

        def visit(activation: Activation, tensor: torch.Tensor) -> None:
            pair = values[activation]
            pair.overwrite(tensor, self._forward.values.get(pair.reference))

        def see(key: Differentiated, gradient: torch.Tensor) -> torch.Tensor | None:
            replaced = gradient.clone() if isolating and gradient.layout is torch.strided else None
            for pair in at[key]:
                ours = self._stored(pair)
                distances[pair] = pair.layout.measure(ours, on_cpu(gradient), pair.tolerance)
                if replaced is not None and pair.layout.overwrite(replaced, ours):
                    overwritten.add(pair)
            return replaced

        parts = {x.candidate for x in split}
        outcome = self._run(1, BackwardRequest(self._seeds[1], at, see, parts, values, visit))
        for pair in (x for x in pairs if x not in distances):
            zeros = _zeros(pair.candidate)
            distances[pair] = pair.layout.measure(self._stored(pair), zeros, pair.tolerance)
        return distances, overwritten, outcome


def _seeds(pairing: Pairing) -> tuple[Seeds, Seeds]:
    """Random, because a plain sum vanishes through a norm or a softmax. They are scaled like a
    mean, and exact in every floating-point dtype."""
    generator = torch.Generator().manual_seed(0)
    seeds: tuple[Seeds, Seeds] = {}, {}
    for number, pair in enumerate(reversed(pairing.output_pairs())):
        ours, theirs = pair.reference, pair.candidate
        if not (ours.dtype.is_floating_point or ours.dtype.is_complex):
            continue
        noise = torch.randn(ours.shape, generator=generator, device="cpu").bfloat16().float()
        seed = noise * 2.0 ** -(ours.numel.bit_length() // 2)
        if ours.numel == 1:  # each loss has its own weight, or errors in two could cancel
            seed = torch.full_like(noise, 1 + number % 8 / 8)
        if pair.overwrite(placed := torch.zeros(theirs.shape, device="cpu"), seed):
            seeds[0][ours] = seeds[0].get(ours, 0) + seed
            seeds[1][theirs] = seeds[1].get(theirs, 0) + placed
    return seeds


def _equal_weights(pairing: Pairing) -> Iterator[GradientPair]:
    """Weights pair by name or place, or else by value. Unequal ones have unequal gradients."""
    partners = dict.fromkeys((x, y) for (_, x), y in paired_weights(pairing).items())
    taken = {x for both in partners for x in both}
    ours, theirs = (
        [x for x in dict.fromkeys(y for op in run.operations for y in op.weights) if x not in taken]
        for run in pairing.sides.values()
    )
    for weight in ours:
        if len(alike := [x for x in theirs if _may_be_equal(weight, x, _CLOSELY)]) == 1:
            partners[weight, alike[0]] = None
    for pair in gradient_pairs.of_weights(
        pairing, [x for x in partners if _may_be_equal(*x, _ROUGHLY)]
    ):
        assert isinstance(pair.reference, UsedWeight)
        assert isinstance(pair.candidate, UsedWeight)
        values = on_cpu(pair.reference.read()), on_cpu(pair.candidate.read())
        tolerance = _stored_tolerance(pair.reference, pair.candidate)
        if pair.layout.measure(*values, tolerance).fails:
            pair.layout.adapter = best_layout(*values, tolerance, any_shape=True)
        if not pair.layout.measure(*values, tolerance).fails:
            yield pair


def _may_be_equal(ours: UsedWeight, theirs: UsedWeight, tolerance: Tolerance) -> bool:
    if math.prod(ours.shape) != math.prod(theirs.shape) or not (ours.stats and theirs.stats):
        return False
    is_floating = all(x.dtype.is_floating_point or x.dtype.is_complex for x in (ours, theirs))
    return is_floating and not estimate(ours.stats, theirs.stats, tolerance).fails


def _stored_tolerance(*weights: UsedWeight) -> Tolerance:
    return Tolerance(max(10 * torch.finfo(x.dtype).eps for x in weights))


def _zeros(key: Differentiated) -> torch.Tensor:
    return torch.zeros(key.shape, dtype=key.dtype, device="cpu")


def _or_zeros(found: Mapping[Differentiated, torch.Tensor], key: Differentiated) -> torch.Tensor:
    return found[key] if key in found else _zeros(key)
