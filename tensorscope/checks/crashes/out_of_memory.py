"""Explains running out of memory by what was holding it."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import torch

from tensorscope.checks.catalog import define
from tensorscope.checks.lineage.wording import link, outside_phrase, step_phrase
from tensorscope.checks.located import finding
from tensorscope.checks.operands import Operand
from tensorscope.record.exceptions import message_of
from tensorscope.record.findings import Cause, Finding
from tensorscope.record.memory import memory_of
from tensorscope.record.notation import bytes_text, dtype_text, listed, shape_text
from tensorscope.record.steps import Record, Step, Value
from tensorscope.torch_compat.internals import no_torch_function, saved_for_backward, storage_key
from tensorscope.tracing.dataflow import Dataflow, describe
from tensorscope.tracing.nodes import autograd_graph, step_finder

OUT_OF_MEMORY = define("out-of-memory", "The device has no room for a tensor that the op needs.")

_LISTED = 5
_MESSAGE = re.compile("out of memory|can't allocate memory|not enough memory|ALLOC_FAILED")
_SIZE = r"([\d.]+) (bytes|[KMGTPE]i?B)"
_ASKED = re.compile(rf"(?:to allocate|Requested\s*:) {_SIZE}")
_FREE = re.compile(rf"of which {_SIZE} is free")
_IN_USE = re.compile(rf"{_SIZE} is allocated by PyTorch")
_GPU = re.compile(r"\bGPU (\d+)")


@dataclass(frozen=True)
class Block:
    """One storage, under the value that it was allocated for."""

    value: Value
    size: int
    for_backward: bool = False  # the autograd graph holds it


def is_out_of_memory(error: BaseException) -> bool:
    """Whether the error says that the CPU or an accelerator had no memory left."""
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return True
    return isinstance(error, RuntimeError) and bool(_MESSAGE.search(message_of(error)))


def out_of_memory(
    error: BaseException,
    step: Step | None,
    operands: Sequence[Operand],
    record: Record,
    flow: Dataflow,
) -> Finding:
    """Say what held the memory. Call it while the error's frames still have their variables.

    Args:
        error: One that `is_out_of_memory`.
        step: The step that raised it, if one did.
        operands: The failing call's tensors.
        record: The run.
        flow: Knows which of the run's tensors are alive.
    """
    with no_torch_function():
        blocks = _blocks(record, flow) if record.complete else []
    device = _device(error, blocks, operands)
    blocks = [x for x in blocks if x.value.device == device]
    asked, free, in_use = (_size(pattern, error) for pattern in (_ASKED, _FREE, _IN_USE))
    details = f"It asked for {bytes_text(asked) if asked else 'more memory'} on {device}"
    if free is not None and in_use is not None:
        details += f", which had {bytes_text(free)} free and {bytes_text(in_use)} in tensors"
    details += "."
    groups = _grouped(blocks, record)[:_LISTED]
    if groups:
        largest = "; ".join(_group_text(group, record) for group in groups)
        details += f" The run held {_shares(blocks)}. The largest: {largest}."
    if step is not None and record.complete and asked and asked > _total(blocks):
        cause = Cause("This step alone asked for more than all that the run held.", step.index)
        hint = "Check the shapes that it was given, or work through them in chunks."
    else:
        cause, hint = _largest_holder(groups[0], step, record) if groups else Cause(), _hint(blocks)
    return finding(OUT_OF_MEMORY(details, hint=hint), operands, cause)


def _blocks(record: Record, flow: Dataflow) -> list[Block]:
    live = flow.live()
    blocks: dict[int, Block] = {}
    for tensor, value in live:
        if size := _storage_size(tensor):
            blocks.setdefault(storage_key(tensor), Block(_allocation(value, record), size))
    for tensor, value in _kept_by_autograd([x for x, _ in live if x.grad_fn], record):
        if size := _storage_size(tensor):
            known = blocks.get(storage_key(tensor), Block(value, size))
            blocks[storage_key(tensor)] = replace(known, for_backward=True)
    return list(blocks.values())


def _allocation(value: Value, record: Record) -> Value:
    """Back through views and writes: an optimizer's step makes no activation of a weight."""
    while value.step is not None:
        step = record.steps[value.step]
        if value.before is not None:
            value = value.before
        elif step.operands and not memory_of(step) and "out" not in step.kwargs:
            value = step.operands[(value.position or 0) if "foreach" in step.op else 0]
        else:
            break
    return value


def _kept_by_autograd(
    ends: Sequence[torch.Tensor], record: Record
) -> Iterator[tuple[torch.Tensor, Value]]:
    """Python may have let go of these. Each is put down to the first step that saved it."""
    step_of = step_finder(record)
    savers = [(step, node) for node in autograd_graph(ends) if (step := step_of(node))]
    for step, node in sorted(savers, key=lambda pair: pair[0].index):
        for tensor in saved_for_backward(node):
            yield tensor, describe(tensor, step.index)


def _storage_size(tensor: torch.Tensor) -> int:
    try:
        return tensor.untyped_storage().nbytes()
    except RuntimeError:  # sparse and vmapped tensors have no storage
        return 0


def _device(
    error: BaseException, blocks: Sequence[Block], operands: Sequence[Operand]
) -> torch.device:
    if isinstance(error, MemoryError) or "CPUAllocator" in message_of(error):
        return torch.device("cpu")
    named = _GPU.search(message_of(error))
    if named and int(named[1]) < torch.cuda.device_count():
        return torch.device("cuda", int(named[1]))
    in_use = [x.device for x in operands] + [x.value.device for x in blocks]
    return next((device for device in in_use if device.type != "cpu"), torch.device("cpu"))


def _size(pattern: re.Pattern[str], error: BaseException) -> float | None:
    found = pattern.search(message_of(error))
    return None if found is None else float(found[1]) * (1 << 10 * "bKMGTPE".index(found[2][0]))


def _grouped(blocks: Sequence[Block], record: Record) -> list[list[Block]]:
    """What one line made in every layer is one entry. The largest come first."""
    groups: defaultdict[object, list[Block]] = defaultdict(list)
    for block in blocks:
        value, key = block.value, object()
        if value.step is not None:
            step = record.steps[value.step]
            key = (step.op, step.site, value.shape, value.dtype)
        groups[key].append(block)
    return sorted(groups.values(), key=_total, reverse=True)


def _group_text(group: Sequence[Block], record: Record) -> str:
    value, size = group[0].value, bytes_text(_total(group))
    what = f"{shape_text(value.shape)} {dtype_text(value.dtype)}"
    if value.step is None:
        return f"{size} in {outside_phrase(value)}, {what}"
    maker = f"step {value.step}, {step_phrase(record.steps[value.step])}"
    if len(group) == 1:
        return f"{size} in {what} from {maker}"
    return f"{size} in {len(group)} of {what}, the first from {maker}"


def _shares(blocks: Sequence[Block]) -> str:
    """As in: 3 GiB in activations and 1 GiB in parameters."""
    kinds: defaultdict[str, list[Block]] = defaultdict(list)
    for block in blocks:
        origin = "activation" if block.value.step is not None else block.value.origin
        kinds[f"{origin or 'other tensor'}s"].append(block)
    ranked = sorted(kinds, key=lambda kind: _total(kinds[kind]), reverse=True)
    return listed(f"{bytes_text(_total(kinds[kind]))} in {kind}" for kind in ranked)


def _largest_holder(group: Sequence[Block], failing: Step | None, record: Record) -> Cause:
    value, effect = group[0].value, f"Holds {bytes_text(group[0].size)}"
    if value.step is None:
        text = f"The most memory is in {outside_phrase(value)}."
        return Cause(text, None, value.origin, (link(None, value, effect),))
    maker = record.steps[value.step]
    phrase = step_phrase(maker, failing.index if failing else None)
    return Cause(
        f"The most memory went to {phrase}.", maker.index, "", (link(maker, value, effect),)
    )


def _hint(blocks: Sequence[Block]) -> str:
    made = [x for x in blocks if x.value.step is not None]
    if _total(made) * 2 < _total(blocks):
        return "Most of it was there before the run. Try a 16-bit dtype, or a larger device."
    if any(x.for_backward for x in made):
        return (
            "Activations are being kept for a backward pass. Use `torch.no_grad()` if there will "
            "be none, else a smaller batch or checkpointing."
        )
    return "Use a smaller batch, and let go of tensors that are no longer needed."


def _total(blocks: Sequence[Block]) -> int:
    return sum(block.size for block in blocks)
