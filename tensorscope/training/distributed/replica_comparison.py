"""Compares the samples of one model's replicas, and reports where they differ."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import asdict

import torch

from tensorscope.record.steps import Site
from tensorscope.training.detectors.detector import Loop
from tensorscope.training.distributed.replica_causes import OUT_OF_SYNC, Drift, explained
from tensorscope.training.distributed.replica_samples import (
    Exchange,
    PendingFingerprints,
    Sample,
    differing,
    fetched,
)
from tensorscope.training.measurements import HostTransfer

_POLLS = 6  # after each sample, since the other rank's may come a little later


class ReplicaComparison:
    """Compares one model across some ranks, and reports on each what any of them has found.

    Attributes:
        is_settled: It has reported, or has learned that the replicas are meant to differ.
        drift: What has been found. It is held back while it may be meant.
    """

    def __init__(self, loop: Loop, name: str, ranks: Sequence[int]) -> None:
        self.loop, self._exchange = loop, Exchange(loop.job, name, ranks)
        self.is_settled = False
        self.drift: Drift | None = None
        self._at_start: list[str] | None = None
        self._start = self._polls = 0

    def put(self, number: int, sample: Sample, **measured: PendingFingerprints) -> None:
        def publish(transfer: HostTransfer) -> None:
            vars(sample).update({key: fetched(x, transfer) for key, x in measured.items()})
            self._exchange.put(number, sample)
            self._polls = _POLLS

        readings = [x for one in measured.values() for pair in one.values() for x in pair]
        self.loop.when_read(readings, publish)

    def poll(self, is_last: bool = False) -> None:
        if self.drift is not None or self.is_settled or not (self._polls > 0 or is_last):
            return
        self._polls -= 1
        job, found = self.loop.job, ""
        for first, second in self._exchange.pairs():
            self.loop.checked.add(OUT_OF_SYNC.code)
            names = differing(first.weights, second.weights)
            if not (first.steps or second.steps) and self._at_start is None:
                self._at_start, self._start = names, first.iteration
            if not found and (names := self.at_fault(first, second, names)):
                at_start = set(names).intersection(self._at_start or ())
                found = json.dumps(asdict(explained(first, second, names, at_start, self._start)))
        if text := job.agree(self._exchange.key, found):
            self.drift = Drift(**json.loads(text))
            if not self.drift.may_be_meant:
                self.report()

    def at_fault(self, first: Sample, second: Sample, names: list[str]) -> list[str]:
        """Of the parameters that differ, those that ought not to."""
        trained = {*first.trained, *second.trained}
        return [x for x in names if x in trained]

    def finish(self) -> None:
        self.poll(is_last=True)
        self.report()

    def report(self) -> None:
        if (drift := self.drift) is not None and not self.is_settled:
            self.is_settled = True
            self.loop.report(
                *(OUT_OF_SYNC(drift.details, hint=drift.hint), Site(*drift.line), drift.iteration),
                module=drift.module,
                cause=drift.cause,
                key=self._exchange.key,
            )

    def named(self, parameters: Iterable[torch.Tensor]) -> dict[str, torch.Tensor]:
        """Those that the watch has a name for, in the model's order."""
        ids = set(map(id, parameters))
        return {name: x for name, x in self.loop.modules.names.parameters() if id(x) in ids}
