"""Losses that compare tensors element by element or row by row, and what all losses share."""

import torch

from tensorscope.checks.catalog import Check, define
from tensorscope.checks.operands import Operand, Rank, Size, Values
from tensorscope.checks.registry import Violations, rule
from tensorscope.checks.rules.conditions import (
    broadcast_together,
    first_outside,
    has_rank,
    is_floating,
    same_dtype,
)
from tensorscope.checks.rules.layer_conditions import (
    SETTING,
    differences,
    has_shape,
    is_one_of,
    is_positive,
    same_size,
)
from tensorscope.record.notation import shape_text

TARGET_SHAPE = define("loss-target-shape", "The target's shape must fit the input's.")
WEIGHT_SHAPE = define("loss-weight-shape", "A loss's weights must fit what they weigh.")
VALUE_RANGE = define("loss-value-range", "Probabilities and variances must lie in their range.")

_PAIRWISE = ["mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss", "kl_div", "poisson_nll_loss"]
_PAIRWISE += ["hinge_embedding_loss", "soft_margin_loss"]
_TRIPLET = ("triplet_margin_loss", "triplet_margin_with_distance_loss")


@rule(*_PAIRWISE)
def pairwise(
    input: Operand,
    target: Operand,
    *,
    weight: Operand | None = None,
    reduction: str = "mean",
    op: str,
) -> Violations:
    if op == "soft_margin_loss":
        yield from _stretches_to(input, target, TARGET_SHAPE)
    else:
        yield from broadcast_together([input, target])
    if weight is not None:
        yield from has_shape(WEIGHT_SHAPE, weight, input.shape, f"like {input}")
    elif op == "kl_div":
        yield from [*is_floating(input), *is_floating(target)]
    elif op in ("huber_loss", "hinge_embedding_loss", "soft_margin_loss"):
        yield from is_floating(input, complex_too=op == "soft_margin_loss")
    elif op == "l1_loss":
        if reduction == "mean" and not target.dtype.is_floating_point:
            yield from is_floating(input, complex_too=True)
    elif op != "poisson_nll_loss" and not target.dtype.is_floating_point:
        yield from is_floating(input)


@rule("huber_loss")
def huber_delta(*, delta: float = 1.0) -> Violations:
    yield from is_positive(delta=delta)


@rule("smooth_l1_loss")
def smooth_l1_beta(*, beta: float = 1.0) -> Violations:
    if beta < 0:
        yield SETTING(f"`beta` is {beta}; expected at least 0.")


@rule("binary_cross_entropy")
def binary_cross_entropy(
    input: Operand, target: Operand, weight: Operand | None = None
) -> Violations:
    yield from same_shape(input, target)
    yield from [*is_floating(input)] or same_dtype(input, target, autocast=True)
    logits = "If these are logits, use `binary_cross_entropy_with_logits`."
    for x, hint in {target: "", input: logits}.items():
        if x.dtype.is_floating_point and (found := first_outside(x, 0, 1)):
            yield VALUE_RANGE(
                f"{found}; expected probabilities from 0 to 1.",
                Values(x, 0, 1),
                hint="" if x.elements.isnan().any() else hint,
            )
    if weight is not None:
        yield from _stretches_to(input, weight, WEIGHT_SHAPE)


@rule("binary_cross_entropy_with_logits")
def binary_cross_entropy_with_logits(
    input: Operand,
    target: Operand,
    weight: Operand | None = None,
    *,
    pos_weight: Operand | None = None,
) -> Violations:
    yield from same_shape(input, target)
    for x in dict.fromkeys([input, target]):
        yield from is_floating(x, complex_too=x is target)
    for weights in (weight, pos_weight):
        if weights is not None:
            yield from _stretches_to(input, weights, WEIGHT_SHAPE)


@rule("gaussian_nll_loss")
def gaussian_nll_loss(input: Operand, target: Operand, var: Operand | float) -> Violations:
    yield from broadcast_together([input, target])
    if not isinstance(var, Operand):
        if var < 0:
            yield SETTING(f"`var` is {var}; expected at least 0.")
        return
    odd = [size for size, full in zip(var.shape, input.shape, strict=False) if size != full]
    if var.shape != input.shape[:-1] and (var.ndim != input.ndim or sum(odd) != 1):
        reason = f"like {input}, or with a 1 on one axis, or without the last"
        yield from has_shape(WEIGHT_SHAPE, var, input.shape, reason)
    if var.device.type != "meta" and (var.elements < 0).any():
        found = first_outside(var, 0, torch.inf)
        yield VALUE_RANGE(f"{found}; a variance is at least 0.", Values(var, 0, torch.inf))


@rule("margin_ranking_loss")
def margin_ranking_loss(input1: Operand, input2: Operand, target: Operand) -> Violations:
    yield from _aligned(input1, input2, target)


@rule("cosine_embedding_loss")
def cosine_embedding_loss(input1: Operand, input2: Operand, target: Operand) -> Violations:
    wrong = [*has_rank(target, 0, 1)] or [*has_rank(input1, target.ndim + 1)]
    wrong = wrong or [*_aligned(input1, input2)]
    yield from wrong
    rows = [x for x in (input1, input2) if x.ndim == 2 and x.shape[0] != 1]
    if rows and not wrong and target.numel != 1:
        yield from same_size(TARGET_SHAPE, "batch sizes", (rows[0], 0), (target, 0))


@rule(*_TRIPLET)
def triplet_margin_loss(
    anchor: Operand, positive: Operand, negative: Operand, *, distance_function: object = None
) -> Violations:
    if distance_function is None:
        yield from _aligned(anchor, positive, negative)


@rule(*_TRIPLET)
def triplet_margin(*, margin: float = 1.0) -> Violations:
    yield from is_positive(margin=margin)


@rule(*_PAIRWISE, *_TRIPLET, "binary_cross_entropy", "binary_cross_entropy_with_logits")
@rule("cross_entropy", "nll_loss", "multi_margin_loss", "multilabel_margin_loss")
@rule("gaussian_nll_loss", "margin_ranking_loss", "cosine_embedding_loss")
def known_reduction(
    *, op: str, reduction: object = "mean", size_average: object = None, reduce: object = None
) -> Violations:
    is_read = isinstance(reduction, str) and size_average is None and reduce is None
    if is_read and reduction != "elementwise_mean":  # an old name for the mean
        extra = ["batchmean"] if op == "kl_div" else []
        yield from is_one_of("reduction", reduction, ["none", "mean", "sum", *extra])


def same_shape(input: Operand, target: Operand) -> Violations:
    """The prediction and its target have one shape."""
    if input.shape != target.shape:
        hint = ""
        if [size for size in input.shape if size != 1] == [s for s in target.shape if s != 1]:
            hint = f"They differ only by axes of size 1: use `{target.name}.view_as({input.name})`."
        yield TARGET_SHAPE(
            f"{input.is_shape} but {target.is_shape}; this loss does not broadcast.",
            *differences(input, target.shape),
            *differences(target, input.shape),
            hint=hint,
        )


def _stretches_to(input: Operand, other: Operand, check: Check) -> Violations:
    details = f"{other.is_shape}, which does not broadcast to {input}, {shape_text(input.shape)}."
    if other.ndim > input.ndim:
        yield check(details, Rank(input, wanted=other.ndim), Rank(other, wanted=input.ndim))
    elif odd := [i for i in range(-other.ndim, 0) if other.shape[i] not in (1, input.shape[i])]:
        yield check(
            details,
            *(Size(input, axis, wanted=other.shape[axis]) for axis in odd),
            *(Size(other, axis, wanted=input.shape[axis]) for axis in odd),
        )


def _aligned(first: Operand, *others: Operand) -> Violations:
    """The operands have one rank, and broadcast."""
    wrong = [found for x in others for found in has_rank(x, first.ndim, layout=str(first))]
    yield from wrong or broadcast_together([first, *others])
