"""The batch of a failed iteration, and which of its samples are at fault."""

import re
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import nn

from tensorscope.errors import ReplayError
from tensorscope.record.notation import listed
from tensorscope.record.steps import Record
from tensorscope.replay.saved_tensors import is_plain_array, same_bits
from tensorscope.replay.tensor_store import Slot
from tensorscope.torch_compat.nesting import mapped, tensors_in
from tensorscope.tracing import module_names
from tensorscope.tracing.ops import identify
from tensorscope.training.log_entries import LogEntry, backward_pass
from tensorscope.training.logged_graph import argument_names

PREFIX = "batch."
_MAX_AT_FAULT = 8  # more than that, and the fault is hardly the samples'
_MAX_SECONDS = 30.0  # for all experiments
_BY_CLASS = (
    "cross_entropy.weight",
    "nll_loss.weight",
    "binary_cross_entropy_with_logits.pos_weight",
)
_VARIABLE = re.compile(r"\w+(\.\w+|\['\w+'])*")
_IN_THE_BATCH = re.compile(r"^batch(?:\.|\['(\w+)'])")  # the prefix says as much

Inputs = dict[Slot, torch.Tensor]


@dataclass(frozen=True)
class BatchTensor:
    """An input, under the name that the user's line gives it, with each slot that held it."""

    name: str
    tensor: torch.Tensor
    slots: list[Slot]
    is_module_input: bool
    is_by_class: bool  # so it has no samples, even if there are as many classes


def batch_of(entries: Sequence[LogEntry]) -> list[BatchTensor]:
    """What these entries took from outside, in order. Call it with torch functions off."""
    found: list[BatchTensor] = []
    counts: Counter[str] = Counter()
    for entry in entries:
        if (snapshot := entry.snapshot) is None or snapshot.target is backward_pass:
            continue
        spelled = {
            x: name for x, name in argument_names(entry).items() if _VARIABLE.fullmatch(name)
        }
        formal = _parameter_names(entry)
        names = formal | spelled
        for slot, tensor in _inputs_of(entry):
            if twin := next((x for x in found if _is_same(x, slot, tensor)), None):
                twin.slots.append(slot)
            elif snapshot.state is None and tensor.requires_grad and tensor.is_leaf:
                continue  # a weight that is no `Parameter`
            else:
                counts[name := _IN_THE_BATCH.sub(r"\1", names[slot])] += 1
                name += f"#{counts[name]}" * (counts[name] > 1)
                kind = snapshot.state is not None, formal[slot] in _BY_CLASS
                found.append(BatchTensor(name, tensor, [slot], *kind))
    return found


class Samples:
    """A batch as a row of samples.

    Attributes:
        count: 0 if the batch has no axis for them.
    """

    def __init__(self, batch: Sequence[BatchTensor], count: int | None = None) -> None:
        """`count` is for where something else than the shapes has told it."""
        self._batch = [x for x in batch if is_plain_array(x.tensor.detach()) and not x.is_by_class]
        self._batch.sort(key=lambda x: not x.is_module_input)
        sizes = self._batch[0].tensor.shape[:2] if self._batch else ()
        if count is None or count not in sizes:  # sequence-first data has labels of its second size
            shared = (n for n in sizes if all(n in x.tensor.shape[:2] for x in self._batch))
            count = next(shared, sizes[0] if sizes else 0)
        self.count, self._axis = count, sizes.index(count) if sizes else 0

    def nonfinite(self) -> str:
        """A sentence on the samples that hold a NaN or inf; empty if none does, or all do."""
        for rows, held in self._nonfinite_rows():
            verb = "holds" if len(rows) == 1 else "hold"
            return f"{self._named(rows, held)} {verb} NaN or inf."
        return ""

    def _nonfinite_rows(self) -> Iterator[tuple[list[int], BatchTensor]]:
        for held in self._batch:
            tensor, axis = held.tensor.detach(), self._axis_of(held.tensor)
            if axis is None or not (
                tensor.is_floating_point() and tensor.itemsize > 1 and tensor.numel()
            ):
                continue
            bad = ~tensor.isfinite()
            if ((tensor == 0) | tensor.isneginf()).all():  # a mask
                continue
            rows = bad.movedim(axis, 0).reshape(self.count, -1).any(1).nonzero()[:, 0].tolist()
            if 0 < len(rows) < self.count:
                yield rows, held

    def by_experiment(self, fails: Callable[[Inputs], bool]) -> str:
        """A sentence on the samples without which the failure goes away; empty if none is found.

        Args:
            fails: Replays the iteration on other inputs. They have the batch's shapes, since the
                loop's own code may have those built in: samples are left out by repeating others.
        """
        deadline = time.monotonic() + _MAX_SECONDS

        def fails_with(rows: Sequence[int]) -> bool:
            if time.monotonic() > deadline:
                raise TimeoutError
            return fails(self._made_of([rows[n % len(rows)] for n in range(self.count)]))

        try:
            suspects = self._fail_alone(fails_with) if self.count > 1 else []
            sound = [n for n in range(self.count) if n not in suspects]
            if not suspects or not sound or fails_with(sound):
                return ""
            # Copies of one sample can fail for being alike, as in a standard deviation.
            rows = [n for n in suspects if fails_with([n, *sound])]
            rest = [n for n in range(self.count) if n not in rows]
            if not rows or (rows != suspects and fails_with(rest)):
                return ""
        except TimeoutError:
            return ""
        it = "it" if len(rows) == 1 else "them"
        held = next((x for bad, x in self._nonfinite_rows() if bad == rows), self._batch[0])
        return (
            f"{self._named(rows, held)} {'is' if len(rows) == 1 else 'are'} at fault: "
            f"with other samples in place of {it}, the iteration does not fail."
        )

    def _fail_alone(self, fails_with: Callable[[Sequence[int]], bool]) -> list[int]:
        """By bisection. Empty if there are too many."""
        found, pending = list[int](), [range(self.count)]
        while pending and len(found) <= _MAX_AT_FAULT:
            if len(rows := pending.pop()) == 1:
                found += rows
            else:
                halves = rows[len(rows) // 2 :], rows[: len(rows) // 2]
                pending += filter(fails_with, halves)
        return found if len(found) <= _MAX_AT_FAULT else []

    def _made_of(self, rows: list[int]) -> Inputs:
        inputs: Inputs = {}
        for held in self._batch:
            tensor = held.tensor.detach()
            index = torch.tensor(rows, device=tensor.device)
            if (axis := self._axis_of(tensor)) is not None:
                picked = tensor.index_select(axis, index)
            elif len(tensor) and len(tensor) % self.count == 0 and self._is_flattened(tensor):
                grouped = (-1, self.count) if self._axis else (self.count, -1)
                picked = tensor.unflatten(0, grouped).index_select(self._axis, index).flatten(0, 1)
            else:
                continue
            picked.requires_grad_(held.tensor.requires_grad)
            inputs |= {x: picked if picked.requires_grad else picked.clone() for x in held.slots}
        return inputs

    def _is_flattened(self, tensor: torch.Tensor) -> bool:
        """As the labels of a sequence are, for the loss."""
        first = self._batch[0].tensor
        length = first.shape[1 - self._axis] if first.ndim > 1 else 0
        return len(tensor) // self.count in (length, length - 1)  # they may be shifted

    def _axis_of(self, tensor: torch.Tensor) -> int | None:
        axes = (x for x in (self._axis, 1 - self._axis) if x < tensor.ndim)
        return next((x for x in axes if tensor.shape[x] == self.count), None)

    def _named(self, rows: list[int], held: BatchTensor) -> str:
        index = ":, " * (self._axis_of(held.tensor) or 0) + str(rows if rows[1:] else rows[0])
        where = PREFIX + held.name + f"[{index}]" * (len(rows) <= _MAX_AT_FAULT)
        noun = "Sample" if len(rows) == 1 else "Samples"
        return f"{noun} {listed(rows, most=_MAX_AT_FAULT)} of {self.count} (`{where}`)"


def sequence_first_count(
    entries: Sequence[LogEntry], record: Record, names: module_names.Names
) -> int | None:
    """How many samples the first of torch's sequence-first layers was given, if one ran."""
    modules = (x for entry in entries if entry.snapshot for x in entry.snapshot.modules)
    paths = {names.of(x).path for x in modules if vars(x).get("batch_first") is False}
    for call in (x for x in record.calls if x.path in paths):
        shapes = (x.shape for step in record.steps[call.start : call.stop] for x in step.operands)
        return next((shape[1] for shape in shapes if shape and len(shape) == 3), None)
    return None


def _inputs_of(entry: LogEntry) -> Iterator[tuple[Slot, torch.Tensor]]:
    for slot in entry.snapshot.slots if entry.snapshot else ():
        if slot.saved is not None and slot not in entry.untraced:
            try:
                tensor = slot.saved.restored()
            except ReplayError:  # it was too large to copy, and has been overwritten
                continue
            if not isinstance(tensor, nn.Parameter) and tensor.ndim:
                yield slot, tensor


def _parameter_names(entry: LogEntry) -> dict[Slot, str]:
    """For where the line has no name, as in `model(**batch)`: what the callee calls each."""
    assert entry.snapshot is not None
    target, slots = entry.snapshot.target, entry.snapshot.slots
    stand_ins = {slot: torch.empty(0) for slot in slots}
    args, kwargs = mapped(entry.snapshot.held_arguments, Slot, stand_ins.get)
    named = (
        *zip(module_names.argument_names(target, len(args)), args, strict=True),
        *kwargs.items(),
    )
    paths = {id(x): path for name, argument in named for path, x in tensors_in(argument, name)}
    owner = "" if isinstance(target, nn.Module) else f"{identify(target).name}."
    return {slot: owner + paths.get(id(x), "input") for slot, x in stand_ins.items()}


def _is_same(held: BatchTensor, slot: Slot, tensor: torch.Tensor) -> bool:
    ours, theirs = (x.saved.layout if x.saved else None for x in (held.slots[0], slot))
    if ours is None or theirs is None:
        return held.tensor is tensor
    return ours == theirs and same_bits(held.tensor.detach(), tensor.detach())
