"""Compares two models by running them.

1. Each side is surveyed, and their tensors are paired.
2. The reference runs again, and its paired values are stored.
3. The candidate runs against them. These errors include all that came before.
4. If anything differs, the candidate runs once more, *steered*: each paired tensor is measured
   and then overwritten with the reference's. So every module works on the reference's inputs, and
   an error that still shows is new.
"""

from collections.abc import Collection
from contextlib import closing
from dataclasses import replace
from typing import Protocol

import torch
from tqdm.auto import tqdm

from tensorscope.comparison.conclusion import Evidence, conclude, require_pairs
from tensorscope.comparison.matching.layouts import overwrite
from tensorscope.comparison.matching.name_mapping import NameLink
from tensorscope.comparison.matching.pair import Pair
from tensorscope.comparison.matching.pairing import Pairing
from tensorscope.comparison.metrics.distance import Distance, on_cpu
from tensorscope.comparison.metrics.tolerances import Tolerances
from tensorscope.comparison.outline import Activation, Crash, RunOutline, Visit
from tensorscope.comparison.result import Result
from tensorscope.comparison.statuses import Attribution
from tensorscope.comparison.untraced_outputs import optimised_rows
from tensorscope.comparison.value_store import ValueStore
from tensorscope.comparison.weight_differences import differing_weights
from tensorscope.errors import ReplayError
from tensorscope.record.graph import Structure


class Backend(Protocol):
    def survey(self) -> RunOutline: ...

    def visit(self, activations: Collection[Activation], visit: Visit) -> None: ...

    def optimised_outputs(self) -> dict[str, torch.Tensor] | Crash | None: ...

    def structure(self) -> Structure: ...


def compare_models(
    reference: Backend,
    candidate: Backend,
    links: list[NameLink],
    rtol: float | None,
    atol: float | None,
    budget: int,
) -> Result:
    for _ in range(2):  # a first call may fill a cache, and so run more ops than any later one
        runs = reference.survey(), candidate.survey()
        pairing = Pairing(*runs, links, Tolerances(runs, rtol, atol))
        require_pairs(pairing)
        activations = {pair.reference for pair in pairing.pairs}
        with closing(ValueStore(activations, budget)) as store:
            _visit(reference, activations, store.put, "Running the reference")
            unsteady = "reference"
            if len(store) == len(activations):
                trial, unsteady = _Trial(candidate, pairing, store), "candidate"
                if len(total := trial.run("Comparing")) == len(pairing.pairs):
                    return trial.conclude(reference, total)
    raise ReplayError(
        f"The {unsteady} does not run the same ops each time that it is called with these inputs, "
        "so it cannot be compared. Compare traces of the two instead."
    )


class _Trial:
    def __init__(self, candidate: Backend, pairing: Pairing, store: ValueStore) -> None:
        self._candidate, self._pairing = candidate, pairing
        self._store = store
        self._has_onnx = pairing.reference.is_onnx or pairing.candidate.is_onnx
        self._at: dict[Activation, list[Pair]] = {}
        for pair in pairing.pairs:
            self._at.setdefault(pair.candidate, []).append(pair)
        self._overwritten: set[Pair] = set()
        self._outputs: dict[Activation, torch.Tensor] = {}

    def run(self, title: str, overwritable: Collection[Pair] | None = None) -> dict[Pair, Distance]:
        distances: dict[Pair, Distance] = {}

        def visit(activation: Activation, tensor: torch.Tensor) -> None:
            for pair in self._at[activation]:
                ours, theirs = self._store.get(pair.reference), on_cpu(tensor)
                tolerance = self._pairing.tolerances.between(pair.reference, activation)
                if overwritable is None:
                    pair.find_layout(ours, theirs, tolerance)
                if overwritable is None and pair.is_output and self._has_onnx:
                    self._outputs |= {pair.reference: ours, activation: theirs.clone()}
                distance = distances[pair] = pair.measure(ours, theirs, tolerance)
                if pair in (overwritable or ()) and (
                    not distance.abs_error
                    or (activation.writable and overwrite(tensor, ours, pair.adapter))
                ):
                    self._overwritten.add(pair)

        _visit(self._candidate, self._at, visit, title)
        return distances

    def conclude(self, reference: Backend, total: dict[Pair, Distance]) -> Result:
        pairing, attribution = self._pairing, Attribution(self._pairing, total)
        isolated, notes = (
            {x: distance for x, distance in total.items() if not distance.abs_error},
            [],
        )
        if any(distance.fails for x, distance in total.items() if x not in attribution.absorbed):
            isolated = self.run("Looking for new error", attribution.overwritable())
            if len(isolated) < len(total):
                notes.append(
                    "Given the reference's values the candidate took another path, so some rows "
                    "have no `new_error`."
                )
        sides = reference, self._candidate
        optimised = [None if pairing.crashes else side.optimised_outputs() for side in sides]
        last_rows = optimised_rows(pairing, optimised, self._outputs)
        statuses, weights = (
            attribution.statuses(isolated, self._overwritten),
            differing_weights(pairing),
        )
        evidence = Evidence(total, statuses, self._overwritten, isolated, weights, last_rows, notes)
        result = conclude(pairing, attribution, evidence, reference.structure())
        errors = (x.error for x in optimised if isinstance(x, Crash))
        return replace(result, error=next(errors, result.error))


def _visit(side: Backend, activations: Collection[Activation], visit: Visit, title: str) -> None:
    with tqdm(desc=title, total=len(activations), unit=" tensors", delay=2, leave=False) as bar:

        def counted(activation: Activation, tensor: torch.Tensor) -> None:
            visit(activation, tensor)
            bar.update()

        side.visit(activations, counted)
