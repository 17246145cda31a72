"""Why an op gave NaN or inf, judged from the op and its operands at the first bad position."""

import math
import re
from collections.abc import Sequence
from typing import NamedTuple

import torch

from tensorscope.checks.numerics.op_context import OpContext
from tensorscope.record.notation import dtype_text, number_text
from tensorscope.record.op_traits import CASTS, DROPOUTS, FUSED, RECURRENT
from tensorscope.record.steps import Opaque, Step

TO_UNIT_LENGTH = {"normalize", "_weight_norm"}

_LOGS = {"log", "log2", "log10", "xlogy"}
_BOUNDED = {"acos": "-1 to 1", "asin": "-1 to 1", "arccos": "-1 to 1", "arcsin": "-1 to 1"}
_BOUNDED |= {"atanh": "-1 to 1", "erfinv": "-1 to 1", "logit": "0 to 1", "acosh": "1 upwards"}
_BOUNDED |= {"log1p": "-1 upwards"}
_POLES = {"lgamma", "digamma", "gammaln", "ndtri", "logdet", "slogdet", "entr", "tan"}
_DIVISIONS = {"div", "divide", "true_divide", "floor_divide", "remainder", "fmod", "addcdiv"}
_ARITHMETIC = (
    "add sub rsub mul multiply addcmul lerp square diff exp exp2 expm1 ldexp sinh cosh hypot "
    "matmul mm bmm mv addmm addbmm baddbmm addmv addr dot vdot vecdot tensordot inner outer kron "
    "einsum linear bilinear convolution det matrix_power matrix_exp trace "
    "sum nansum cumsum mean prod cumprod index_add scatter_add embedding_bag interpolate "
    "norm vector_norm matrix_norm dist cdist pdist pairwise_distance copy setitem "
    "mse_loss l1_loss smooth_l1_loss huber_loss cross_entropy nll_loss "
    "binary_cross_entropy_with_logits softmax log_softmax softplus gelu silu glu selu prelu "
    "scaled_dot_product_attention multi_head_attention_forward"
)
# These are finite wherever their operands are, so only the dtype's range can make them otherwise.
_NO_POLES = CASTS | RECURRENT | DROPOUTS | FUSED | set(_ARITHMETIC.split())
_NO_POLES |= {f"{op}{n}d" for op in ("conv", "conv_transpose", "avg_pool") for n in (1, 2, 3)}
_SQUARING = re.compile(r"(native_)?(batch|layer|group|instance|rms)_norm|(var|std)(_mean)?|cov")
_FIND_THE_ZERO = "Find out why it is 0 there. Only if 0 is a valid value, {}."


class Reason(NamedTuple):
    """Why an op gave NaN or inf, as a clause, and what to try."""

    text: str
    hint: str = ""
    overflow: bool = False  # the true result is finite, but the dtype cannot hold it
    operand: int | None = None  # the index of the one at fault, if the reason singles one out
    of_zero: bool = False  # an operand or a count was 0, which can be followed further


def reason(context: OpContext, samples: Sequence[float | None], masked: bool) -> Reason:
    """Say why a step gave NaN or inf.

    Args:
        context: The step and its output.
        samples: Its arguments at the first bad position, in written order. None stands for one
            that was overwritten.
        masked: Whether an operand held infinite constants.
    """
    step, is_nan = context.step, context.kind == "nan"
    op, dtype = step.op.rstrip("_"), context.value.dtype
    if masked and op != "scaled_dot_product_attention":  # which gives 0 for a masked row
        return _from_mask(op, is_nan)
    if op == "grad":
        return Reason("the backward pass computed it", "`trace.backward(loss)` names the op.")
    if any(isinstance(x, float) and math.isnan(x) for x in (*step.args, *step.kwargs.values())):
        return Reason("it was given the constant NaN")
    if found := _outside_domain(op, is_nan, samples, dtype):
        if op in _DIVISIONS and isinstance(context.args[-1], int | float):
            return found._replace(hint="The divisor is a Python number. See why it is 0.")
        return found
    if is_nan and (found := _nothing_to_average(step) or _negative_variance(context)):
        return found
    if not step.operands or Opaque("ndarray") in step.args:
        return Reason("it may have been in the list or array that the op was given")
    if only_overflows(op) or _is_too_large(context, samples):
        return _overflow(op, dtype, "an intermediate result" if is_nan else "the result")
    hint = "See whether it stays finite in float32." if dtype.itemsize <= 2 else ""
    return Reason("its operands were finite, and nothing in them shows why", hint)


def only_overflows(op: str) -> bool:
    """Whether a NaN or inf from finite operands shows by itself that this op overflowed."""
    return op.rstrip("_") in _NO_POLES


def _is_too_large(context: OpContext, samples: Sequence[float | None]) -> bool:
    """For an op that has poles too, whether its operands show an overflow."""
    op, step = context.step.op.rstrip("_"), context.step
    if op in _DIVISIONS | {"reciprocal", "rsqrt"}:
        return bool(samples and samples[-1])
    if op in ("pow", "float_power"):
        return bool(samples and (samples[0] or (samples[-1] or 0) > 0))
    if _SQUARING.fullmatch(op):
        limit = math.sqrt(torch.finfo(context.value.dtype).max) / 2
        tensors = filter(lambda x: x.numel(), context.intact.values())
        has_epsilon = step.kwargs.get("eps", 1) != 0
        return has_epsilon and any(float(x.abs().max()) > limit for x in tensors)
    return False


def _from_mask(op: str, is_nan: bool) -> Reason:
    if re.search("softmax|attention|encoder_layer", op) and is_nan:
        return Reason(
            "a fully masked row, which leaves nothing to attend to",
            "Check whether the mask is inverted, or a sample is all padding. "
            "Each row needs one open position.",
        )
    if op.startswith(("cross_entropy", "nll_loss")) or (
        op in ("kl_div", "ctc_loss") and not is_nan
    ):
        return Reason("the target has weight on a class that was masked with an infinite constant")
    if op in ("matmul", "linear", "bmm", "einsum") or "conv" in op:
        return Reason(
            "an infinite constant entered a sum of products",
            "Replace the infinities before this op, or mask with a finite number.",
        )
    if op == "mul":
        return Reason(
            "0 times an infinite constant", "Apply the mask with `masked_fill` or `where`."
        )
    if op in ("add", "sub", "rsub"):
        return Reason("inf - inf, between masked values")
    return Reason("an infinite constant took part in arithmetic")


def _outside_domain(
    op: str, is_nan: bool, samples: Sequence[float | None], dtype: torch.dtype
) -> Reason | None:
    floor = _FIND_THE_ZERO.format("keep it above 0 with `clamp_min`")
    if op in _LOGS:
        if is_nan:
            return Reason("the log of a negative number")
        return Reason("the log of 0", floor, of_zero=True)
    if op in ("sqrt", "rsqrt") and is_nan:
        hint = "If rounding made it so, use `clamp_min(0)`."
        return Reason("the root of a negative number", hint * _is_near(samples[0], dtype, 0))
    if op in _BOUNDED:
        text = f"{op} is defined from {_BOUNDED[op]}" if is_nan else f"{op} is infinite there"
        edges = map(int, re.findall(r"-?\d", _BOUNDED[op]))
        hint = "Clamp the operand to just inside its range."
        return Reason(text, hint * _is_near(samples[0], dtype, *edges))
    if op in ("rsqrt", "reciprocal") and not samples[0]:
        return Reason("division by 0", floor, of_zero=True)
    if op in _DIVISIONS and samples[-1:] == [0]:
        text = "0/0" if is_nan and op not in ("remainder", "fmod") else "division by 0"
        hint = _FIND_THE_ZERO.format("add an epsilon that the dtype can hold")
        return Reason(text, hint.replace("why it", "why the divisor"), of_zero=True)
    if op in ("pow", "float_power") and is_nan:
        return Reason("a negative number to a fractional power")
    if op in ("pow", "float_power") and not samples[0] and (samples[-1] or 0) < 0:
        return Reason("0 to a negative power", floor, of_zero=True)
    if op in TO_UNIT_LENGTH and is_nan:
        hint = _FIND_THE_ZERO.format("pass an `eps` that the dtype can hold") * (op == "normalize")
        return Reason("0/0 for a vector of zeros", hint, of_zero=True)
    if op == "kl_div" and is_nan:
        return Reason(
            "the log of a negative target", "For log-probabilities, set `log_target=True`."
        )
    return Reason(f"{op} is infinite or undefined there") if op in _POLES else None


def _nothing_to_average(step: Step) -> Reason | None:
    if step.operands and not step.operands[0].numel:
        return Reason(
            "the mean of no elements", "Handle the empty case before this line.", of_zero=True
        )
    if re.match("std|var|cov", step.op) and _has_one_element_each(step):
        hint = "Check the axis, and handle a batch of one: `correction=0` would only give 0."
        return Reason("the unbiased variance of a single element", hint)
    if step.op in ("cross_entropy", "nll_loss"):
        return Reason("0/0, a mean over no targets: all are ignored or have weight 0", of_zero=True)
    return None


def _has_one_element_each(step: Step) -> bool:
    x = step.operands[0]
    return (x.shape or (1,))[-1] == 1 if step.op == "cov" else x.numel == step.outputs[0].numel


def _negative_variance(context: OpContext) -> Reason | None:
    step = context.step
    if not step.op.endswith("batch_norm"):
        return None
    variance = step.argument(4 if len(step.args) > 5 else 2, "running_var")  # aten's is later
    tensor = context.intact.get(variance)
    if tensor is None or (lowest := float(tensor.min())) >= 0:
        return None
    text = f"the running variance holds {number_text(lowest)}"
    return Reason(text, operand=step.operands.index(variance))


def _is_near(sample: float | None, dtype: torch.dtype, *edges: int) -> bool:
    """Whether rounding can have carried it over an edge. Further out, a clamp would hide a bug."""
    slack = math.sqrt(torch.finfo(dtype).eps)
    return sample is not None and any(abs(sample - edge) <= slack for edge in edges)


def _overflow(op: str, dtype: torch.dtype, what: str) -> Reason:
    limit = number_text(torch.finfo(dtype).max)
    hint = ""
    if dtype == torch.float16:
        hint = "Compute this part in float32 or bfloat16, which have the range."
    elif op == "exp":
        hint = "Subtract the maximum first, or use `softmax`, `logsumexp` or `softplus`."
    return Reason(
        f"{what} is beyond the range of {dtype_text(dtype)}, ±{limit}", hint, overflow=True
    )
