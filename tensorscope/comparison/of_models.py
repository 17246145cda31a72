"""Compares two models by running them.

1. Each side runs once for its outline, and the tensors of the two are paired.
2. The reference runs again, and its paired values are stored.
3. The candidate runs against them. These errors are the *total* ones: they include all from before.
   If sizes differ, a run before this one aligns the two along batch and sequence.
4. If anything differs, the candidate runs once more, and each paired tensor is measured and then
   overwritten with the reference's. So every module works on the reference's inputs, and an error
   that still shows in this *isolated* run is new.
   If one side has a lower precision, the reference then runs with each layer's new error alone.
5. Both sides run untraced, as their user would run them, and those outputs are compared.
6. If gradients were asked for and nothing has added error, the backward passes are compared.
"""

import bisect
from collections.abc import Collection, Iterator
from contextlib import closing, contextmanager

import torch
from tqdm.auto import tqdm

from tensorscope.comparison import precision_loss
from tensorscope.comparison.backends.protocol import Backend, Visit
from tensorscope.comparison.backends.pytorch import TorchBackend
from tensorscope.comparison.conclusion import (
    Evidence,
    alike_pairs,
    conclude,
    forward_differs,
    require_pairs,
)
from tensorscope.comparison.gradients.of_models import ForwardPass, with_gradients
from tensorscope.comparison.harm import OwnErrors
from tensorscope.comparison.harmless import MovedTerms
from tensorscope.comparison.matching.pair import Pair
from tensorscope.comparison.matching.pairing import Pairing
from tensorscope.comparison.matching.windows import Alignment
from tensorscope.comparison.metrics.distance import Distance, on_cpu
from tensorscope.comparison.metrics.tolerances import Tolerances
from tensorscope.comparison.options import ComparisonOptions
from tensorscope.comparison.outline import Activation
from tensorscope.comparison.result import Result
from tensorscope.comparison.statuses import ABSORBED, NEW, Attribution
from tensorscope.comparison.untraced_outputs import UntracedCheck, check_untraced
from tensorscope.comparison.value_store import ValueStore
from tensorscope.comparison.weight_differences import differing_weights
from tensorscope.errors import ReplayError

_MAX_TRIALS = 2  # runs that look for moved terms
_OTHER_PATH = (
    "Given the reference's values the candidate took another path, so some rows have no "
    "`new_error`."
)


class _VariesError(Exception):
    """The side that it names ran other ops than its outline has."""


def compare_models(
    reference: Backend, candidate: Backend, options: ComparisonOptions, budget: int
) -> Result:
    """`budget` is how many bytes of the reference's values may stay in memory."""
    for _ in range(2):  # a first call may fill a cache, and so run more ops than any later one
        try:
            return _compare_once((reference, candidate), options, budget)
        except _VariesError as error:
            varying = str(error)
    raise ReplayError(
        f"The {varying} is not deterministic: it runs other ops each time that it is called with "
        "these inputs, so it cannot be compared. Compare traces of the two instead."
    )


def _compare_once(
    backends: tuple[Backend, Backend], options: ComparisonOptions, budget: int
) -> Result:
    runs = backends[0].outline(), backends[1].outline()
    tolerances = Tolerances(runs, options.rtol, options.atol)

    @contextmanager
    def measured(turn: int) -> Iterator[tuple[_CandidateRunner, dict[Pair, Distance]]]:
        pairing = Pairing(*runs, options.links, tolerances, turn)
        require_pairs(pairing)
        wanted = {pair.reference for pair in pairing.pairs}
        with (
            closing(ValueStore(wanted, budget)) as store,
            closing(OwnErrors(backends[0], pairing, store)) as errors,
        ):
            _visit(backends[0], wanted, store.put, "Running the reference")
            if len(store) < len(wanted):
                raise _VariesError("reference")
            runner = _CandidateRunner(backends[1], pairing, store, errors)
            yield runner, runner.total()

    def fails_in(turn: int) -> bool:
        with measured(turn) as (_, total):
            return _has_failing_window(total)

    with measured(0) as (runner, total):
        turns = runner.pairing.paths.turns() if runner.alignment.is_found else 1
        outputs_fail = any(x.fails for pair, x in total.items() if pair.is_output)
        if turns == 1 or not outputs_fail or _has_failing_window(total):
            return _result(backends, runner, total, budget if options.gradients else None)
    # One side takes a token or a sample at a time, and its first turn agrees.
    turn = bisect.bisect_left(range(turns - 1), True, lo=1, key=fails_in)
    with measured(turn) as (runner, total):
        return _result(backends, runner, total, budget if options.gradients else None)


def _has_failing_window(total: dict[Pair, Distance]) -> bool:
    return any(x.fails for pair, x in total.items() if pair.window)


class _CandidateRunner:
    """Runs the candidate against the reference's stored values.

    Attributes:
        outputs: Both sides' outputs, from the run in which nothing was overwritten.
        overwritten: The pairs at which the candidate went on with the reference's values.
        errors: Has the values of the last run that was told to `keep` them.
    """

    def __init__(
        self, candidate: Backend, pairing: Pairing, store: ValueStore, errors: OwnErrors
    ) -> None:
        self.errors = errors
        self.outputs: dict[Activation, torch.Tensor] = {}
        self.overwritten: set[Pair] = set()
        self._candidate, self._tolerances, self.store = candidate, pairing.tolerances, store
        self.pairing, self.alignment = pairing, Alignment(pairing)

    def run(
        self, title: str, overwritable: Collection[Pair] | None = None, keep: bool = False
    ) -> dict[Pair, Distance]:
        distances: dict[Pair, Distance] = {}
        self.overwritten, at = set(), _by_candidate(self.pairing.pairs)

        def visit(activation: Activation, tensor: torch.Tensor) -> None:
            for pair in at[activation]:
                ours, theirs = self.store.get(pair.reference), on_cpu(tensor)
                tolerance = self._tolerances.between(pair.reference, activation)
                if overwritable is None:
                    pair.find_layout(ours, theirs, tolerance)
                if overwritable is None and pair.is_output:
                    self.outputs |= {pair.reference: ours, activation: theirs.clone()}
                distances[pair] = pair.measure(ours, theirs, tolerance)
                if keep:
                    self.errors.keep(pair, tensor)
                if pair in (overwritable or ()) and (
                    not distances[pair].abs_error
                    or (activation.writable and pair.overwrite(tensor, ours))
                ):
                    self.overwritten.add(pair)

        _visit(self._candidate, at, visit, title)
        return distances

    def total(self) -> dict[Pair, Distance]:
        """Align the two sides, and run with nothing overwritten."""
        self._show(self.alignment.wanted)
        self.alignment.apply()
        total = self.run("Comparing")
        if len(total) < len(self.pairing.pairs):
            raise _VariesError("candidate")
        self._show(self.alignment.repadding(total))
        return self.run("Comparing") if self.alignment.apply_repadding() else total

    def _show(self, pairs: Collection[Pair]) -> None:
        def visit(activation: Activation, tensor: torch.Tensor) -> None:
            for pair in at[activation]:
                self.alignment.see(pair, self.store.get(pair.reference), on_cpu(tensor))

        if at := _by_candidate(pairs):
            _visit(self._candidate, at, visit, "Aligning")


def _by_candidate(pairs: Collection[Pair]) -> dict[Activation, list[Pair]]:
    at: dict[Activation, list[Pair]] = {}
    for pair in pairs:
        at.setdefault(pair.candidate, []).append(pair)
    return at


def _result(
    backends: tuple[Backend, Backend],
    runner: _CandidateRunner,
    total: dict[Pair, Distance],
    gradient_budget: int | None,
) -> Result:
    pairing, alignment = runner.pairing, runner.alignment
    attribution = Attribution(pairing, total)
    isolated, notes = {pair: x for pair, x in total.items() if not x.abs_error}, []
    fails = any(x.fails for pair, x in total.items() if pair not in attribution.absorbed)
    is_lossy = precision_loss.is_quantised(pairing) or (
        fails and precision_loss.differs_in_dtype(pairing)
    )
    if fails or is_lossy:
        isolated = _isolated(runner, attribution, is_lossy)
        isolated |= runner.errors.without_input_rounding(runner.overwritten)
        notes = [_OTHER_PATH] if len(isolated) < len(total) else []
    untraced = UntracedCheck()
    if not pairing.crashes:
        untraced = check_untraced(pairing, backends, runner.outputs)
    statuses = attribution.statuses(isolated, runner.overwritten)
    loss = precision_loss.PrecisionLoss()
    if is_lossy:
        statuses, loss = precision_loss.assess(
            runner.errors,
            backends[1],
            statuses,
            (total, isolated),
            runner.overwritten,
            untraced.saturation,
        )
        notes += precision_loss.kept_wide_notes(pairing, statuses, untraced.rows)
    new = [pair for pair, status in statuses.items() if status == NEW]
    statuses |= dict.fromkeys(alignment.harmless(new), ABSORBED)
    weights = differing_weights(pairing)
    if alignment.is_found:  # a function's own batch is a stored tensor with no name
        weights = {use: how for use, how in weights.items() if use[1].name}
    notes += alignment.notes()
    evidence = Evidence(
        total,
        statuses,
        runner.overwritten,
        notes,
        isolated,
        weights,
        untraced,
        loss=loss,
        alignment=alignment,
    )
    result = conclude(pairing, attribution, evidence)
    if gradient_budget is None:
        return result
    if result.first is not None:
        return forward_differs(result)
    assert isinstance(backends[0], TorchBackend)
    assert isinstance(backends[1], TorchBackend)
    forward = ForwardPass(pairing, alike_pairs(statuses), runner.store, gradient_budget)
    return with_gradients(result, (backends[0], backends[1]), forward)


def _isolated(
    runner: _CandidateRunner, attribution: Attribution, keep: bool
) -> dict[Pair, Distance]:
    title = "Looking for new error"
    overwritable = attribution.overwritable() | precision_loss.surely_same(runner.pairing)
    isolated = runner.run(title, overwritable, keep)
    overwritten, moved = runner.overwritten, MovedTerms(isolated, runner.overwritten)
    confirmed: set[Pair] = set()
    for _ in range(_MAX_TRIALS):
        if trial := moved.next_trial():
            confirmed |= moved.confirmed(runner.run(title, overwritable - trial))
    runner.overwritten = overwritten
    attribution.absorb(confirmed)
    return runner.run(title, overwritable - confirmed, keep) if confirmed else isolated


def _visit(side: Backend, activations: Collection[Activation], visit: Visit, title: str) -> None:
    with tqdm(
        desc=title, total=len(activations), unit=" tensors", delay=2, leave=False, disable=None
    ) as bar:

        def counted(activation: Activation, tensor: torch.Tensor) -> None:
            visit(activation, tensor)
            bar.update()

        side.visit(activations, counted)
