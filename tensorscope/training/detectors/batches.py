"""Finds a loop that trains on one batch over and over, although it has more data."""

import itertools
import weakref
import zlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from tensorscope.checks.catalog import define
from tensorscope.checks.guard import guarded
from tensorscope.checks.silent.host_copies import is_ordinary
from tensorscope.checks.silent.producers import line_of, upstream
from tensorscope.record.op_traits import GATHERS
from tensorscope.record.steps import Record, Site, Step, Value
from tensorscope.torch_compat import data_loaders
from tensorscope.torch_compat.internals import no_torch_function, unobserved
from tensorscope.torch_compat.nesting import Arguments, tensors_in
from tensorscope.torch_compat.undo import UndoStack
from tensorscope.tracing.ops import Op
from tensorscope.training.detectors.detector import Detector, Loop
from tensorscope.training.events import Audit, Call

REPEATED_BATCH = define(
    "repeated-batch", "The loop trains on the same batch again within an epoch.", "warning"
)

_REPEATS = 3
_MAX_BATCHES = 24  # of each dataset are looked at
_MAX_DATASETS = 64
_MIN_ELEMENTS = 16  # a smaller batch could come again by chance
_DRAWS = ("randint", "randperm", "multinomial")


class _Batch(NamedTuple):
    checksum: int
    number: int  # within its epoch, from 1
    iteration: int
    has_more: bool


@dataclass(eq=False)
class _Dataset:
    """The first batches that one line has drawn from one.

    Attributes:
        untouched: The latest batch's tensors, until the loop uses one of them.
        unused: How many batches in a row the loop trained after, without using them.
        trained: How many batches a call with gradients came after, before any other was drawn.
    """

    site: Site
    workers: int
    batches: list[_Batch] = field(default_factory=list)
    untouched: list[weakref.ref[torch.Tensor]] = field(default_factory=list)
    unused: int = 0
    trained: int = 0
    is_done: bool = False


class Batches(Detector):
    """Takes a checksum of each loader's first batches, and looks at the rows that audits draw."""

    checks = (REPEATED_BATCH,)
    min_updates = _REPEATS

    def __init__(self, loop: Loop) -> None:
        super().__init__(loop)
        self._datasets: dict[tuple[int, Site], _Dataset] = {}
        self._iterators: dict[int, _Dataset | None] = {}
        self._latest: _Dataset | None = None  # until a call with gradients follows its batch
        self._untouched: list[_Dataset] = []
        # By line: the rows that it drew last, how often in a row, and since which iteration.
        self._draws: dict[object, tuple[object, int, int]] = {}

    def start(self, undo: UndoStack) -> None:
        data_loaders.NEXT_BATCH.hold(undo, self._next_batch)

    def before_op(self, op: Op, arguments: Arguments, site: Site) -> None:
        if self._untouched:
            self._note_use(arguments)

    def before_call(self, call: Call) -> None:
        if self._untouched:
            self._note_use(call.arguments)
        if self._latest is not None and not torch.is_grad_enabled():  # it was for a validation
            self._latest = None
        elif self._latest is not None and call.trains:
            dataset, self._latest = self._latest, None
            dataset.trained += 1
            self._judge(dataset)

    def audited(self, audit: Audit) -> None:
        """A seed that is set inside the loop draws the same rows every time."""
        if audit.update is None:
            return
        for line, (draw, picked) in dict(_random_picks(audit.record)).items():
            self.loop.checked.add(REPEATED_BATCH.code)
            before, count, first = self._draws.get(line, (None, 0, 0))
            count, first = (count + 1, first) if before == picked else (1, audit.iteration)
            self._draws[line] = picked, count, first
            if count == 2:
                self.loop.wants_audit = True
            elif count == _REPEATS:
                violation = REPEATED_BATCH(
                    f"`{draw.op}` has drawn the same rows in {count} iterations.",
                    hint="Set the seed once, before the loop.",
                )
                self.loop.report(violation, draw.site, first, op=draw.op, key=line)

    def _next_batch(self, original: Callable[[Any], Any], iterator: Any) -> Any:
        try:
            batch = original(iterator)
        except StopIteration:
            if dataset := self._iterators.pop(id(iterator), None):
                dataset.is_done = True
            raise
        epoch = data_loaders.epoch_of(iterator)
        if epoch.batches == 1 or id(iterator) not in self._iterators:
            self._meet(iterator, epoch)
        dataset = self._iterators[id(iterator)]
        self._latest = None
        if dataset is not None and not dataset.is_done:
            with (
                guarded(self.loop.record, "The check of batches"),
                no_torch_function(),
                unobserved(),
            ):
                self._add(dataset, batch, epoch.batches, data_loaders.has_more(iterator))
        return batch

    def _meet(self, iterator: Any, epoch: data_loaders.Epoch) -> None:
        """Each line has its own batches, as one may peek at those that another trains on."""
        key = epoch.dataset, self.loop.here()
        if key not in self._datasets and len(self._datasets) < _MAX_DATASETS:
            self._datasets[key] = _Dataset(key[1], epoch.workers)
        if len(self._iterators) > _MAX_DATASETS:
            self._iterators.clear()
        self._iterators[id(iterator)] = self._datasets.get(key)

    def _add(self, dataset: _Dataset, batch: Any, number: int, has_more: bool) -> None:
        tensors = [tensor for _, tensor in tensors_in(batch, thorough=True)]
        if (checksum := _checksum(batch, tensors)) is None:
            dataset.is_done = True
            return
        self.loop.checked.add(REPEATED_BATCH.code)
        batches, iteration = dataset.batches, self.loop.iterations.number
        is_passed_over = dataset in self._untouched and batches[-1].iteration < iteration
        dataset.unused = dataset.unused + 1 if is_passed_over else 0
        batches.append(_Batch(checksum, number, iteration, has_more))
        has_repeats = len(_runs(batches)) < len(batches)
        dataset.is_done = len(batches) >= (_MAX_BATCHES if has_repeats else _REPEATS + 1)
        self._untouched = [x for x in self._untouched if x is not dataset]
        if not dataset.is_done and dataset.unused == len(batches) - 1:
            dataset.untouched = [weakref.ref(x) for x in tensors]
            self._untouched.append(dataset)
        self._latest = dataset

    def _note_use(self, arguments: Arguments) -> None:
        given = {id(tensor) for _, tensor in tensors_in(arguments, thorough=True)}
        left = (x for x in self._untouched if not any(id(y()) in given for y in x.untouched))
        self._untouched = [
            x for x in left if self.loop.iterations.number <= x.batches[-1].iteration + 1
        ]

    def _judge(self, dataset: _Dataset) -> None:
        batches, site = dataset.batches, dataset.site
        if batches[0].iteration == batches[-1].iteration or dataset.trained < _REPEATS:
            return
        if (fault := _fault(dataset)) is None:
            self.loop.findings.withdraw(REPEATED_BATCH.code, site)
        else:
            violation = REPEATED_BATCH(fault[0], hint=fault[1])
            self.loop.report(violation, site.shown, batches[0].iteration, op="next", key=site)


def _fault(dataset: _Dataset) -> tuple[str, str] | None:
    """What is wrong with these batches, and what to do about it."""
    batches, workers = dataset.batches, dataset.workers
    if all(x.number == 1 for x in batches):
        # A trainer that stops each epoch after one batch has been told to.
        if (
            len(_runs(batches)) > 1
            or dataset.site.in_library
            or not all(x.has_more for x in batches)
        ):
            return None
        return (
            "The loader is started anew for every step, and hands out its first batch each time.",
            "Write `for batch in loader`, or make the iterator once, before the loop.",
        )
    batches = batches[-batches[-1].number :]
    if len(batches) > _REPEATS and not batches[-1].has_more:  # the last one may be shorter
        batches = batches[:-1]
    runs = _runs(batches)
    if len(batches) < _REPEATS:
        return None
    if len(runs) == 1:
        return (
            f"The first {len(batches)} batches of one epoch are all the same.",
            "Check that the dataset uses its index, and that nothing sets a seed for each sample.",
        )
    if workers > 1 and len(runs) > 1 and set(runs[:-1]) == {workers} >= {max(runs)}:
        return (
            f"Each batch comes {workers} times in a row, once from each worker.",
            "Give each worker its own part of the data, or its own seed, by `get_worker_info()`.",
        )
    if dataset.unused >= _REPEATS and not dataset.site.in_library:
        return (
            f"The loop has drawn {dataset.unused} batches, and trains on none of them.",
            "Check that the model is given this loop's variables, and not those of an earlier one.",
        )
    return None


def _runs(batches: list[_Batch]) -> list[int]:
    return [len(list(run)) for _, run in itertools.groupby(x.checksum for x in batches)]


def _checksum(batch: Any, tensors: list[torch.Tensor]) -> int | None:
    """None unless the batch is on the CPU, and has enough in it to be told from another."""
    if not all(is_ordinary(x) and x.is_cpu for x in tensors):
        return None
    flat = [x.detach().contiguous().view(-1) for x in tensors if x.numel()]
    if sum(map(len, flat)) < _MIN_ELEMENTS or not any((x != x[0]).any() for x in flat):
        return None
    checksum = zlib.crc32(repr(list(_texts(batch))).encode(errors="replace"))
    for elements in flat:
        checksum = zlib.crc32(elements.view(torch.uint8).numpy().data, checksum)
    return checksum


def _texts(batch: Any, depth: int = 3) -> Iterator[object]:
    """What a batch has besides tensors, such as captions and file names."""
    if isinstance(batch, str | int | float):
        yield batch
    elif depth and isinstance(batch, Mapping | list | tuple):
        for item in batch.values() if isinstance(batch, Mapping) else batch:
            yield from _texts(item, depth - 1)


def _random_picks(record: Record) -> Iterator[tuple[object, tuple[Step, object]]]:
    """For each draw that picks some of a tensor's rows, the statistics of the indices."""
    if not any(step.op in _DRAWS for step in record.steps):
        return
    for step in (x for x in record.steps if x.op in GATHERS and x.call is None and x.outputs):
        index = step.operands[-1]
        is_part = step.outputs[0].numel < step.operands[0].numel and index is not step.operands[0]
        is_varied = index.numel >= _MIN_ELEMENTS // 2 and index.stats and index.stats.std
        if is_part and is_varied and (draw := _draw_of(index, record)):
            yield line_of(draw.site), (draw, index.stats)


def _draw_of(index: Value, record: Record) -> Step | None:
    makers = map(record.producer, upstream([index], record, lambda value: not value.can_be_nan))
    return next((x for x in makers if x is not None and x.op in _DRAWS), None)
