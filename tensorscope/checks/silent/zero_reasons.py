"""Why an op that gets a gradient passes none on."""

import enum
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from tensorscope.checks.lineage.axes import as_list
from tensorscope.checks.lineage.tracked import shape_of
from tensorscope.record.notation import number_text
from tensorscope.record.op_traits import DROPOUTS, RECURRENT
from tensorscope.record.steps import Step, Value

# Flat at both ends. Their slopes are below 1 everywhere, so a chain of them adds up.
SQUASHING = frozenset({"sigmoid", "tanh", "softsign", "erf"})
SOFTMAXES = frozenset({"softmax", "log_softmax"})
CLAMPS = frozenset({"clamp", "clip", "clamp_min", "clamp_max", "hardtanh", "hardsigmoid", "relu6"})
RECTIFIERS = frozenset(
    ["relu", "threshold", "gelu", "silu", "mish", "elu", "selu", "celu", "softplus", "hardswish"]
)
STEP_FUNCTIONS = frozenset({"round", "floor", "ceil", "trunc", "fix", "sign", "sgn"})
NORMALISING = SOFTMAXES | {"cross_entropy", "layer_norm", "normalize"}

_PRODUCTS = ("mul", "multiply", "linear", "conv", "matmul", "mm", "bmm", "einsum")
_SUMS_OF_PRODUCTS = ("addmm", "baddbmm", "addcmul")
_STANDARDISE = "Standardise the inputs, and check the scale of the weights."
_SMALLEST_HALF = 2.0**-24


class Kind(enum.Enum):
    STEP_FUNCTION = enum.auto()  # it has no slope, whatever it is given
    SINGLE = enum.auto()  # it normalises one element
    SATURATED = enum.auto()  # it has no slope where its input lies
    ZERO_START = enum.auto()  # two zero factors, each of which keeps the other from moving
    ZERO_FACTOR = enum.auto()
    UNDERFLOW = enum.auto()
    OTHER = enum.auto()


class Reason(NamedTuple):
    kind: Kind
    text: str
    hint: str = ""


def factors(step: Step) -> list[Value]:
    """The operands that a product multiplies, as opposed to a bias. Empty for any other op."""
    op = step.op.rstrip("_")
    if op in _SUMS_OF_PRODUCTS:
        return step.operands[1:3]
    if op in ("layer_norm", "group_norm", "batch_norm", "rms_norm"):
        weight = step.kwargs.get("weight")
        return [step.operands[0], weight] if isinstance(weight, Value) else []
    return step.operands[:2] if op in _PRODUCTS or op.startswith("conv") else []


def single_axis(step: Step) -> int | None:
    """The axis of size 1 that this step normalises its first operand over, if it does."""
    shape = shape_of(step.operands[0]) if step.operands else ()
    if step.op in SOFTMAXES:
        axis = step.argument(1, "dim")
    elif step.op == "layer_norm":
        sizes = as_list(step.argument(1, "normalized_shape"))
        axis = -1 if all(size == 1 for size in sizes) else None
    elif step.op == "normalize":
        axis = step.argument(2, "dim", 1)
    else:
        axis = int(len(shape) > 1) if step.op == "cross_entropy" else None
    return axis % len(shape) if isinstance(axis, int) and shape and shape[axis] == 1 else None


def has_one_key(step: Step) -> bool:
    is_attention = step.op == "scaled_dot_product_attention"
    return is_attention and shape_of(step.argument(1, "key"))[-2:-1] == (1,)


def single_reason(step: Step) -> Reason:
    """For a step that has a `single_axis`, or one key."""
    if has_one_key(step):
        text = "Attention has one key to choose from, so its weight is always 1"
        return Reason(Kind.SINGLE, text, "Check that the sequence is on the second to last axis.")
    if step.op == "cross_entropy":
        text = "`cross_entropy` is given scores for one class, so the loss is always 0"
        hint = "Give each class a score, or use `binary_cross_entropy_with_logits` for one score."
        return Reason(Kind.SINGLE, text, hint)
    result = "only its sign is left" if step.op == "normalize" else "its result is constant"
    text = f"`{step.op}` works over axis {single_axis(step)}, which has size 1, so {result}"
    hint = "Use the axis that has the alternatives, or `sigmoid` for one score."
    return Reason(Kind.SINGLE, text, hint if step.op in SOFTMAXES else "Check the axis.")


def underflow_reason(step: Step, incoming: float) -> Reason | None:
    """If the length of the gradient that came to this step is too small to share out in float16."""
    halves = [x.numel for x in step.operands if x.dtype is torch.float16]
    if not halves or incoming / max(max(halves), 1) > _SMALLEST_HALF:
        return None
    text = f"The gradient underflows to 0 in float16 at `{step.op}`"
    return Reason(Kind.UNDERFLOW, text, "Use a `GradScaler`, or bfloat16.")


def reason_for(step: Step, share: float, chain: int, lengths: Sequence[float | None]) -> Reason:
    """Why this step stops a gradient.

    Args:
        step: It got a gradient, and gave as good as none to some operand.
        share: How much of the gradient is left after it.
        chain: How many squashing ops, this one included, took their part of it.
        lengths: The gradient's length at each of the step's `factors`, where it has one.
    """
    op = step.op.rstrip("_")
    if op in STEP_FUNCTIONS or step.kwargs.get("rounding_mode"):
        hint = "To train through it, pass the gradient round it: `x + (y - x).detach()`."
        return Reason(Kind.STEP_FUNCTION, f"`{op}` has a slope of 0 everywhere", hint)
    if single_axis(step) is not None or has_one_key(step):
        return single_reason(step)
    if op in DROPOUTS and step.argument(1, "p") == 1:
        text = f"`{op}` drops every element"
        return Reason(Kind.STEP_FUNCTION, text, "`p` is the share to drop, not the share to keep.")
    if len(step.operands) == 2 and step.operands[0] is step.operands[1] and op not in _PRODUCTS:
        hint = "Check that one variable has not overwritten the other. Detach a fixed reference."
        return Reason(Kind.OTHER, f"`{op}` is given the same tensor twice, which cancels", hint)
    if pair := factors(step):
        return _product_reason(step, pair, lengths)
    span = _span(step)
    if op in RECTIFIERS:
        hint = "Check the scale of the input, the biases and the learning rate."
        if op == "relu":
            hint += " `leaky_relu` and `softplus` keep a slope below 0."
        return Reason(Kind.SATURATED, f"`{op}` is dead for every element{span}", hint)
    if op in CLAMPS:
        hint = "Bring its input within the bounds, or bound it smoothly."
        return Reason(Kind.SATURATED, f"`{op}` holds every element at a bound{span}", hint)
    if op in RECURRENT and not share:
        return Reason(Kind.SATURATED, f"Every gate of `{op}` is saturated{span}", _STANDARDISE)
    left = f"passes on {share:.0e} of its gradient" if share else "passes on no gradient"
    if op in SQUASHING and chain > 1:
        text = f"A chain of {chain} ops such as this `{op}` {left}, which vanishes on the way"
        return Reason(Kind.SATURATED, text, "Use ReLU or its kin, skip connections or norms.")
    stats = step.outputs[0].stats
    if op in SQUASHING or (op == "softmax" and stats is not None and stats.max > 0.999):
        return Reason(Kind.SATURATED, f"`{op}` is saturated and {left}{span}", _STANDARDISE)
    return Reason(Kind.OTHER, f"`{op}` gets a gradient and passes none on")


def _product_reason(step: Step, pair: list[Value], lengths: Sequence[float | None]) -> Reason:
    """One factor's gradient is zero because the other is."""
    weights = [x for x in pair if x.origin == "parameter"]
    if list(lengths) == [0, 0]:
        both = f"`{weights[0].name}` and its input are" if weights else "Both factors are"
        text = f"{both} all zero at `{step.op}`, so each keeps the other's gradient at zero"
        return Reason(Kind.ZERO_START, text, "Start at least one of the two at random values.")
    return Reason(Kind.ZERO_FACTOR, f"`{step.op}` multiplies by zero", "See why that factor is 0.")


def _span(step: Step) -> str:
    stats = step.operands[0].stats
    if stats is None or math.isnan(stats.min):
        return ""
    return f": its input ranges from {number_text(stats.min)} to {number_text(stats.max)}"
