"""Sends each step to the detector for its op."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch

from tensorscope.checks.catalog import Violation, define
from tensorscope.checks.guard import guarded
from tensorscope.checks.lineage.search import SearchCache, find_cause
from tensorscope.checks.lineage.wording import link, step_phrase
from tensorscope.checks.located import at_step, finding
from tensorscope.checks.rules.placement import META_TENSOR, one_device
from tensorscope.checks.silent.broadcasts import PAIRWISE_LOSSES, outer_broadcast
from tensorscope.checks.silent.causal_masks import misaligned_causal_mask
from tensorscope.checks.silent.producers import named_operands, unrearranged
from tensorscope.checks.silent.zero_gradients import single_output_normalised
from tensorscope.checks.silent.zero_reasons import NORMALISING
from tensorscope.record.findings import Cause, Finding
from tensorscope.record.notation import number_text
from tensorscope.record.op_traits import DROPOUTS, JOINS
from tensorscope.record.steps import ModuleCall, Record, Step
from tensorscope.tracing.module_names import Names

DOUBLE_ACTIVATION = define(
    "probabilities-as-logits", "An op that takes logits was given probabilities.", "warning"
)
DROPOUT_IN_EVAL = define(
    "dropout-in-eval", "Dropout is active in a module that is in eval mode.", "warning"
)


@dataclass(frozen=True)
class RunContext:
    """What the detectors of one finished run share."""

    record: Record
    names: Names
    cache: SearchCache


Detector = Callable[[Step, RunContext], Finding | None]
_DETECTORS: dict[str, list[Detector]] = {}
_META = torch.device("meta")
_FROM_LOGITS = ("log_softmax", "gumbel_softmax", "logsumexp")
_STILL_PROBABILITIES = JOINS | {"mean", "clamp", "clamp_min", "clip", "div"}


def silent_findings(record: Record, names: Names) -> list[Finding]:
    """The bugs that raised nothing: one finding for each line in each module, however often it ran.

    Args:
        record: A finished run. It gets a gap for each detector that crashes.
        names: The model's modules.
    """
    found: dict[object, Finding] = {}
    context = RunContext(record, names, {})
    for step in record.steps:
        detectors: Sequence[Detector] = _DETECTORS.get(step.op, ())
        for value in step.operands:
            if value.device == _META:
                detectors = [*detectors, _meta_operand]
                break
        for detector in () if step.failed else detectors:
            if not found or (detector, step.site, step.module) not in found:
                try:
                    if result := detector(step, context):
                        found[detector, step.site, step.module] = at_step(result, step)
                except Exception:  # entering the guard takes longer than most detectors
                    with guarded(record, "A check for silent bugs"):
                        raise
    return list(found.values())


def meta_violation(step: Step) -> Violation | None:
    """Some ops take a meta operand beside real ones, and return whatever was in memory."""
    if step.failed or {value.device == _META for value in step.operands} != {True, False}:
        return None
    violation = next(one_device(step.op, named_operands(step)), None)
    return violation if violation and violation.check is META_TENSOR else None


def _detects(*ops: str) -> Callable[[Detector], Detector]:
    def register(detector: Detector) -> Detector:
        for op in ops:
            _DETECTORS.setdefault(op, []).append(detector)
        return detector

    return register


@_detects("add", "sub", "mul", "div", "eq", "ne", *PAIRWISE_LOSSES)
def _outer_broadcast(step: Step, run: RunContext) -> Finding | None:
    return outer_broadcast(step, run.record, run.cache)


@_detects("cross_entropy", "nll_loss", "binary_cross_entropy_with_logits", *_FROM_LOGITS)
def _probabilities_as_logits(step: Step, run: RunContext) -> Finding | None:
    given, taker = step.operands[0], f"`{step.op}`"
    if step.op == "logsumexp":
        following = run.record.steps[step.index + 1 : step.index + 2]
        if [(x.op, *x.operands) for x in following] != [("sub", given, *step.outputs)]:
            return None
        taker = "`x - x.logsumexp()`, as in `Categorical(logits=x)`,"
    elif step.op != "gumbel_softmax":
        given = step.argument(0, "input")
    source = unrearranged(given, run.record, _STILL_PROBABILITIES)
    maker = None if source.before else run.record.producer(source)
    activations = ("softmax",) if step.op in _FROM_LOGITS else ("softmax", "sigmoid")
    if maker is None or maker.op.strip("_") not in activations:
        return None
    scores = named_operands(step)[step.operands.index(given)]
    details = f"{scores} has been through `{maker.op}`, but {taker} takes raw scores."
    hint = f"Pass the scores from before the `{maker.op}`."
    if step.op == "nll_loss":
        details = f"{scores} has been through `{maker.op}`, but `nll_loss` takes log-probabilities."
        hint = "Use `log_softmax`."
    chain = (link(maker, source, "Made probabilities"), link(step, scores.value, "Read as logits"))
    cause = Cause(
        f"They became probabilities at {step_phrase(maker, step.index)}.", maker.index, "", chain
    )
    return finding(DOUBLE_ACTIVATION(details, hint=hint), cause=cause)


@_detects(*DROPOUTS, "scaled_dot_product_attention")
def _dropout_in_eval(step: Step, run: RunContext) -> Finding | None:
    call = step.call
    if call is None or not call.kind:
        return None
    if step.op in DROPOUTS:
        rate = step.argument(1, "p", 0)
        active = step.argument(2, "training", step.kwargs.get("train"))
        hint = "Pass `training=self.training`, or use `nn.Dropout`."
    else:
        rate, active = step.argument(4, "dropout_p", 0), True
        hint = "Pass `dropout_p=0` unless `self.training`."
    if not active or not isinstance(rate, int | float) or not rate:
        return None
    why = "The call does not depend on the module's mode."
    if call.training:
        # A submodule that is in train mode was put there, as for Monte Carlo dropout.
        owner: ModuleCall | None = call
        while owner is not None and not run.names.is_in_root({owner.path}):
            owner = owner.parent
        if owner is None or not owner.kind or owner.training:
            return None
        why = f"This {call.kind} is no submodule of the model, so `.eval()` did not reach it."
        hint = "Make it in `__init__`, as an attribute or in an `nn.ModuleList`."
    details = f"`{step.op}` drops with probability {number_text(rate)} in eval mode."
    return finding(DROPOUT_IN_EVAL(details, hint=hint), cause=Cause(why, step.index))


@_detects("scaled_dot_product_attention", "multi_head_attention_forward")
def _causal_mask_misaligned(step: Step, run: RunContext) -> Finding | None:
    return misaligned_causal_mask(step, run.record)


@_detects(*NORMALISING)
def _single_output_normalised(step: Step, run: RunContext) -> Finding | None:
    return single_output_normalised(step, run.record, run.cache)


def _meta_operand(step: Step, run: RunContext) -> Finding | None:
    if (violation := meta_violation(step)) is None:
        return None
    details = f"{violation.details} Torch did not raise, but the result means nothing."
    cause = find_cause(violation.suspects, run.record, step, step.index, run.cache)
    return finding(replace(violation, details=details), cause=cause)
