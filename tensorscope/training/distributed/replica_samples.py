"""What a rank tells the others about its replica of a model, and how that reaches them."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field

import torch

from tensorscope.torch_compat.internals import is_distributed
from tensorscope.training.distributed.job import Job
from tensorscope.training.measurements import HostTransfer, Reading, local_values, norms_of

Fingerprints = Mapping[str, Sequence[float]]  # each tensor's sum and norm, by name
PendingFingerprints = Mapping[str, Sequence[Reading]]
Line = tuple[str, int]  # a file, and a line of it

_ROUNDING = 1e-5  # ranks may differ in hardware, and so in the order in which they add
_EARLY, _PERIOD = 4, 1024
_MAX_WAITING = 16


@dataclass
class Sample:
    """One rank's replica, between two iterations.

    Attributes:
        moment: Samples of two ranks can be compared only if they have the same.
        line: Of the latest call of the model. `step_line` is that of the latest update.
        trained: The parameters that this rank has updated.
        added: Those that the model did not have when it was wrapped.
        unfrozen: How many more need a gradient than did then.
        unreduced: Why an update first applied this rank's own gradients: "bypass" or "no_sync".
        own_gradients: As the backward pass left them, and `gradients` as they were applied. These
            two are for a model with no wrapper.
    """

    rank: int
    iteration: int
    line: Line
    moment: Sequence[int] = ()
    weights: Fingerprints = field(default_factory=dict)
    steps: int = 0
    step_line: Line = ("", 0)
    rates: Sequence[float] = ()
    trained: Sequence[str] = ()
    added: Sequence[str] = ()
    unfrozen: int = 0
    was_wrapper_called: bool = False
    unreduced: str = ""
    unreduced_line: Line = ("", 0)
    unreduced_iteration: int = 0
    own_gradients: Fingerprints = field(default_factory=dict)
    gradients: Fingerprints = field(default_factory=dict)


class Exchange:
    """Pairs this rank's samples with another's, as they turn up in the store.

    Every rank is compared with the first, and that with the second. So only those two publish.
    """

    def __init__(self, job: Job, name: str, ranks: Sequence[int]) -> None:
        self.key = f"replicas/{name}"
        self._job, self._publishes = job, job.rank in ranks[:2]
        self._other = ranks[1] if job.rank == ranks[0] else ranks[0]
        self._waiting: dict[int, Sample] = {}

    def put(self, number: int, sample: Sample) -> None:
        if self._publishes:
            self._job.agree(f"{self.key}/{number}/{sample.rank}", json.dumps(asdict(sample)))
        self._waiting = dict([*self._waiting.items(), (number, sample)][-_MAX_WAITING:])

    def pairs(self) -> Iterator[tuple[Sample, Sample]]:
        """Those that have become complete, each with the lower rank first."""
        for number in list(self._waiting):
            if text := self._job.read(f"{self.key}/{number}/{self._other}"):
                own, other = self._waiting.pop(number), Sample(**json.loads(text))
                if list(own.moment) == other.moment:
                    yield (own, other) if own.rank < other.rank else (other, own)


def is_due(number: int) -> bool:
    """The first few, then ever fewer."""
    return number <= _EARLY or number.bit_count() == 1 or number % _PERIOD == 0


def measure(tensors: Mapping[str, torch.Tensor | None]) -> PendingFingerprints:
    """Shards are left out, since they are meant to differ."""
    parts = {
        name: local_values(x)
        for name, x in tensors.items()
        if x is not None and not (x.is_meta or is_distributed(type(x)))
    }
    norms = norms_of({id(x): x for x in parts.values()})
    return {
        name: (x.sum(dtype=torch.promote_types(x.dtype, torch.float32)), norms[id(x)])
        for name, x in parts.items()
    }


def fetched(pending: PendingFingerprints, transfer: HostTransfer) -> Fingerprints:
    return {name: list(map(transfer.number, readings)) for name, readings in pending.items()}


def differing(ours: Fingerprints, theirs: Fingerprints) -> list[str]:
    """The names of the tensors that are further apart than rounding."""
    return [
        name
        for name, numbers in ours.items()
        if any(
            abs(x - y) > _ROUNDING * sum(map(abs, numbers))
            for x, y in zip(numbers, theirs.get(name, ()), strict=False)
        )
    ]
