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
from tensorscope.comparison.matching.layouts import steer
from tensorscope.comparison.matching.name_mapping import Link
from tensorscope.comparison.matching.pair import Pair
from tensorscope.comparison.matching.pairing import Pairing
from tensorscope.comparison.metrics.distance import Gap, plain
from tensorscope.comparison.metrics.tolerances import Tolerances
from tensorscope.comparison.outline import Crash, Point, Run, Visit
from tensorscope.comparison.result import Result
from tensorscope.comparison.statuses import Judge
from tensorscope.comparison.untraced_outputs import optimised_rows
from tensorscope.comparison.value_store import Store
from tensorscope.comparison.weight_differences import differing_weights
from tensorscope.errors import ReplayError
from tensorscope.record.graph import Structure


class Side(Protocol):
    def survey(self) -> Run: ...

    def visit(self, points: Collection[Point], visit: Visit) -> None: ...

    def optimised_outputs(self) -> dict[str, torch.Tensor] | Crash | None: ...

    def structure(self) -> Structure: ...


def compare_sides(
    reference: Side,
    candidate: Side,
    links: list[Link],
    rtol: float | None,
    atol: float | None,
    budget: int,
) -> Result:
    for _ in range(2):  # a first call may fill a cache, and so run more ops than any later one
        runs = reference.survey(), candidate.survey()
        pairing = Pairing(*runs, links, Tolerances(runs, rtol, atol))
        require_pairs(pairing)
        points = {pair.reference for pair in pairing.pairs}
        with closing(Store(points, budget)) as store:
            _visit(reference, points, store.put, "Running the reference")
            unsteady = "reference"
            if len(store) == len(points):
                trial, unsteady = _Trial(candidate, pairing, store), "candidate"
                if len(free := trial.run("Comparing")) == len(pairing.pairs):
                    return trial.conclude(reference, free)
    raise ReplayError(
        f"The {unsteady} does not run the same ops each time that it is called with these inputs, "
        "so it cannot be compared. Compare traces of the two instead."
    )


class _Trial:
    def __init__(self, candidate: Side, pairing: Pairing, store: Store) -> None:
        self._candidate, self._pairing = candidate, pairing
        self._store = store
        self._has_onnx = pairing.reference.is_onnx or pairing.candidate.is_onnx
        self._at: dict[Point, list[Pair]] = {}
        for pair in pairing.pairs:
            self._at.setdefault(pair.candidate, []).append(pair)
        self._steered: set[Pair] = set()
        self._outputs: dict[Point, torch.Tensor] = {}

    def run(self, title: str, steerable: Collection[Pair] | None = None) -> dict[Pair, Gap]:
        gaps: dict[Pair, Gap] = {}

        def visit(point: Point, tensor: torch.Tensor) -> None:
            for pair in self._at[point]:
                ours, theirs = self._store.get(pair.reference), plain(tensor)
                tolerance = self._pairing.tolerances.between(pair.reference, point)
                if steerable is None:
                    pair.find_layout(ours, theirs, tolerance)
                if steerable is None and pair.is_output and self._has_onnx:
                    self._outputs |= {pair.reference: ours, point: theirs.clone()}
                gap = gaps[pair] = pair.measure(ours, theirs, tolerance)
                if pair in (steerable or ()) and (
                    not gap.abs_error or (point.writable and steer(tensor, ours, pair.adapter))
                ):
                    self._steered.add(pair)

        _visit(self._candidate, self._at, visit, title)
        return gaps

    def conclude(self, reference: Side, free: dict[Pair, Gap]) -> Result:
        pairing, judge = self._pairing, Judge(self._pairing, free)
        local, notes = {x: gap for x, gap in free.items() if not gap.abs_error}, []
        if any(gap.fails for x, gap in free.items() if x not in judge.absorbed):
            local = self.run("Looking for new error", judge.steerable())
            if len(local) < len(free):
                notes.append(
                    "Given the reference's values the candidate took another path, so some rows "
                    "have no `new_error`."
                )
        sides = reference, self._candidate
        optimised = [None if pairing.crashes else side.optimised_outputs() for side in sides]
        last_rows = optimised_rows(pairing, optimised, self._outputs)
        statuses, weights = judge.statuses(local, self._steered), differing_weights(pairing)
        evidence = Evidence(free, statuses, self._steered, local, weights, last_rows, notes)
        result = conclude(pairing, judge, evidence, reference.structure())
        errors = (x.error for x in optimised if isinstance(x, Crash))
        return replace(result, error=next(errors, result.error))


def _visit(side: Side, points: Collection[Point], visit: Visit, title: str) -> None:
    with tqdm(desc=title, total=len(points), unit=" tensors", delay=2, leave=False) as bar:

        def counted(point: Point, tensor: torch.Tensor) -> None:
            visit(point, tensor)
            bar.update()

        side.visit(points, counted)
