"""The CTC loss, whose lengths must describe its scores and its targets."""

from typing import Any

from tensorscope.checks.catalog import define
from tensorscope.checks.operands import Count, Operand, Size, Suspect, Values
from tensorscope.checks.registry import Violations, rule
from tensorscope.checks.rules.class_losses import BATCH_SIZE
from tensorscope.checks.rules.conditions import has_full_precision, has_rank
from tensorscope.checks.rules.layer_conditions import SETTING, not_empty, same_size
from tensorscope.checks.rules.promotion import FLOAT, INTEGER, has_kind
from tensorscope.checks.rules.sizes import integers
from tensorscope.record.notation import counted

LENGTHS = define(
    "ctc-lengths", "Each sample needs an input and a target length, within what the tensors hold."
)

_TIME_FIRST = "The scores must be (T, N, C), with time first: use `.transpose(0, 1)`."


@rule("ctc_loss", "_ctc_loss")
def ctc_loss(
    log_probs: Operand, targets: Operand, input_lengths: Any, target_lengths: Any, blank: int = 0
) -> Violations:
    yield from [*has_kind(log_probs, [FLOAT])] or has_full_precision(log_probs)
    given = [x for x in (input_lengths, target_lengths) if isinstance(x, Operand)]
    wrong = [*has_rank(log_probs, 2, 3, layout="(T, C) or (T, N, C)"), *has_rank(targets, 1, 2)]
    wrong += not_empty(log_probs, range(log_probs.ndim))
    wrong += [found for x in given for found in has_kind(x, [INTEGER])]
    if wrong:
        yield from wrong
        return
    if not 0 <= blank < log_probs.shape[-1]:
        classes = counted(log_probs.shape[-1], "class", "classes")
        details = f"`blank` is {blank}, but {log_probs} scores {classes}, the blank among them."
        yield SETTING(details, Size(log_probs, -1))
    frames, labels = _numbers(input_lengths), _numbers(target_lengths)
    if frames is None or labels is None:
        return
    if len(given) == 1 and any(x.ndim or len(frames) != 1 for x in given):
        yield LENGTHS(f"Only {given[0]} is a tensor; expected two tensors or two tuples.")
    lengths = {"input_lengths": input_lengths, "target_lengths": target_lengths}
    if wrong := [*_one_length_each(log_probs, lengths, [len(frames), len(labels)])]:
        yield from wrong
        return
    yield from _within(log_probs, 0, "frames", input_lengths, frames)
    if targets.ndim == 1:
        yield from _end_to_end(targets, target_lengths, labels)
        return
    if log_probs.ndim == 3:
        yield from same_size(BATCH_SIZE, "batch sizes", (log_probs, 1), (targets, 0))
    elif targets.shape[0] != 1:
        yield BATCH_SIZE(f"{log_probs.is_shape}, a single sample, but {targets.is_shape}.")
    yield from _within(targets, 1, "labels", target_lengths, labels)


def _numbers(lengths: Any) -> list[int] | None:
    if isinstance(lengths, Operand):
        return list(lengths.elements.flatten().tolist())
    return integers(lengths) if isinstance(lengths, list | tuple) else None


def _one_length_each(log_probs: Operand, lengths: dict[str, Any], counts: list[int]) -> Violations:
    is_batched = log_probs.ndim == 3
    batch = log_probs.shape[1] if is_batched else 1
    for (name, given), count in zip(lengths.items(), counts, strict=True):
        if count == batch:
            continue
        suspects: list[Suspect] = [Size(log_probs, 1, wanted=count)] if is_batched else []
        is_batch_first = is_batched and counts == [log_probs.shape[0]] * 2
        if isinstance(given, Operand) and not is_batch_first:
            suspects.append(Count(given, wanted=batch))
        yield BATCH_SIZE(
            f"{log_probs.is_shape}, with {counted(batch, 'sample')}{' on axis 1' * is_batched}, "
            f"but `{getattr(given, 'name', name)}` has {counted(count, 'length')}.",
            *suspects,
            hint=_TIME_FIRST if is_batch_first else "",
        )
        return


def _within(x: Operand, axis: int, what: str, given: Any, lengths: list[int]) -> Violations:
    size = x.shape[axis]
    sample = next((i for i, length in enumerate(lengths) if not 0 <= length <= size), None)
    if sample is None:
        return
    suspects: list[Suspect] = [Values(given, 0, size)] if isinstance(given, Operand) else []
    hint = ""
    if lengths[sample] > size:
        suspects.append(Size(x, axis, wanted=max(lengths)))
        if what == "frames":
            hint = "Count the frames as the model puts them out, after any stride or pooling."
    yield LENGTHS(
        f"Sample {sample} is said to have {lengths[sample]} {what}, but {x.is_shape}, "
        f"so a length must be from 0 to {size}.",
        *suspects,
        hint=hint,
    )


def _end_to_end(targets: Operand, given: Any, lengths: list[int]) -> Violations:
    if min(lengths) < 0:
        yield from _within(targets, 0, "labels", given, lengths)
    elif sum(lengths) != targets.numel:
        yield LENGTHS(
            f"{targets.is_shape}, with every sample's labels end to end, "
            f"but the target lengths add up to {sum(lengths)}.",
            Size(targets, 0, wanted=sum(lengths)),
            hint="Padded targets must keep a row for each sample, as (N, S)."
            if targets.numel > sum(lengths) and targets.numel % len(lengths) == 0
            else "",
        )
