"""Compares two models by running them.

1. Each side runs once for its outline, and the tensors of the two are paired.
2. The reference runs again, and its paired values are stored.
3. The candidate runs against them. These errors are the *total* ones: they include all from before.
4. If anything differs, the candidate runs once more, and each paired tensor is measured and then
   overwritten with the reference's. So every module works on the reference's inputs, and an error
   that still shows in this *isolated* run is new.
5. Both sides run untraced, as their user would run them, and those outputs are compared.
"""

from collections.abc import Collection
from contextlib import closing

import torch
from tqdm.auto import tqdm

from tensorscope.comparison.backends.protocol import Backend, Visit
from tensorscope.comparison.conclusion import Evidence, conclude, require_pairs
from tensorscope.comparison.matching.layouts import overwrite
from tensorscope.comparison.matching.pair import Pair
from tensorscope.comparison.matching.pairing import Pairing
from tensorscope.comparison.metrics.distance import Distance, on_cpu
from tensorscope.comparison.metrics.tolerances import Tolerances
from tensorscope.comparison.options import ComparisonOptions
from tensorscope.comparison.outline import Activation
from tensorscope.comparison.result import Result
from tensorscope.comparison.statuses import Attribution
from tensorscope.comparison.untraced_outputs import UntracedCheck, check_untraced
from tensorscope.comparison.value_store import ValueStore
from tensorscope.comparison.weight_differences import differing_weights
from tensorscope.errors import ReplayError

_OTHER_PATH = (
    "Given the reference's values the candidate took another path, so some rows have no "
    "`new_error`."
)


def compare_models(
    reference: Backend, candidate: Backend, options: ComparisonOptions, budget: int
) -> Result:
    """`budget` is how many bytes of the reference's values may stay in memory."""
    for _ in range(2):  # a first call may fill a cache, and so run more ops than any later one
        runs = reference.outline(), candidate.outline()
        pairing = Pairing(*runs, options.links, Tolerances(runs, options.rtol, options.atol))
        require_pairs(pairing)
        wanted = {pair.reference for pair in pairing.pairs}
        with closing(ValueStore(wanted, budget)) as store:
            _visit(reference, wanted, store.put, "Running the reference")
            varying = "reference"
            if len(store) == len(wanted):
                runner, varying = _CandidateRunner(candidate, pairing, store), "candidate"
                if len(total := runner.run("Comparing")) == len(pairing.pairs):
                    return _result(pairing, (reference, candidate), runner, total)
    raise ReplayError(
        f"The {varying} is not deterministic: it runs other ops each time that it is called with "
        "these inputs, so it cannot be compared. Compare traces of the two instead."
    )


class _CandidateRunner:
    """Runs the candidate against the reference's stored values.

    Attributes:
        outputs: Both sides' outputs, from the run in which nothing was overwritten.
        overwritten: The pairs at which the candidate went on with the reference's values.
    """

    def __init__(self, candidate: Backend, pairing: Pairing, store: ValueStore) -> None:
        self.outputs: dict[Activation, torch.Tensor] = {}
        self.overwritten: set[Pair] = set()
        self._candidate, self._tolerances, self._store = candidate, pairing.tolerances, store
        self._at: dict[Activation, list[Pair]] = {}
        for pair in pairing.pairs:
            self._at.setdefault(pair.candidate, []).append(pair)

    def run(self, title: str, overwritable: Collection[Pair] | None = None) -> dict[Pair, Distance]:
        distances: dict[Pair, Distance] = {}

        def visit(activation: Activation, tensor: torch.Tensor) -> None:
            for pair in self._at[activation]:
                ours, theirs = self._store.get(pair.reference), on_cpu(tensor)
                tolerance = self._tolerances.between(pair.reference, activation)
                if overwritable is None:
                    pair.find_layout(ours, theirs, tolerance)
                if overwritable is None and pair.is_output:
                    self.outputs |= {pair.reference: ours, activation: theirs.clone()}
                distances[pair] = pair.measure(ours, theirs, tolerance)
                if pair in (overwritable or ()) and (
                    not distances[pair].abs_error
                    or (activation.writable and overwrite(tensor, ours, pair.adapter))
                ):
                    self.overwritten.add(pair)

        _visit(self._candidate, self._at, visit, title)
        return distances


def _result(
    pairing: Pairing,
    backends: tuple[Backend, Backend],
    runner: _CandidateRunner,
    total: dict[Pair, Distance],
) -> Result:
    attribution = Attribution(pairing, total)
    isolated, notes = {pair: x for pair, x in total.items() if not x.abs_error}, []
    if any(x.fails for pair, x in total.items() if pair not in attribution.absorbed):
        isolated = runner.run("Looking for new error", attribution.overwritable())
        notes = [_OTHER_PATH] if len(isolated) < len(total) else []
    untraced = UntracedCheck()
    if not pairing.crashes:
        untraced = check_untraced(pairing, backends, runner.outputs)
    statuses = attribution.statuses(isolated, runner.overwritten)
    weights = differing_weights(pairing)
    evidence = Evidence(total, statuses, runner.overwritten, notes, isolated, weights, untraced)
    return conclude(pairing, attribution, evidence)


def _visit(side: Backend, activations: Collection[Activation], visit: Visit, title: str) -> None:
    with tqdm(
        desc=title, total=len(activations), unit=" tensors", delay=2, leave=False, disable=None
    ) as bar:

        def counted(activation: Activation, tensor: torch.Tensor) -> None:
            visit(activation, tensor)
            bar.update()

        side.visit(activations, counted)
