"""Where the log of 0 comes from spelling out what torch has in one stable op."""

from collections.abc import Sequence

from tensorscope.record.op_traits import GATHERS
from tensorscope.record.steps import Step, Value
from tensorscope.tracing.ops import args_as_written

# By the ops before the log, the latest first.
_FORMS = {
    ("softmax",): "Use `log_softmax` on the logits",
    ("sigmoid",): "Use `F.logsigmoid` on the logits",
    ("1 -", "sigmoid"): "Use `F.logsigmoid` on the negated logits",
    ("sum", "exp"): "Use `logsumexp`",
}


def stable_form(log: Step, steps: Sequence[Step]) -> str:
    """A hint, or "" if this is no such log."""
    # A NaN means that the operand was negative, which none of the forms can be.
    if log.op.rstrip("_") != "log" or log.outputs[0].has_nan:
        return ""
    ops: list[str] = []
    value = log.operands[0]
    while len(ops) < 2 and value.step is not None and value.before is None:
        step = steps[value.step]
        if step.op not in GATHERS:
            ops.append("1 -" if _is_complement(step) else step.op)
        if not step.operands:
            break
        value = step.operands[0]
        if (form := _FORMS.get(tuple(ops))) and _are_plain_logits(value):
            return f"{form}, which does not round to 0 on the way."
    return ""


def _are_plain_logits(value: Value) -> bool:
    """A mask or an empty sum gives a true 0, and the stable op gives -inf for that too."""
    return value.numel > 0 and not value.is_nonfinite


def _is_complement(step: Step) -> bool:
    args = args_as_written(step)
    return step.op == "sub" and len(args) == 2 and not isinstance(args[0], Value) and args[0] == 1
