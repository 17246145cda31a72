"""Explains a backward pass from a loss that has no graph."""

from dataclasses import replace

import torch

from tensorscope.checks.located import at_step, finding
from tensorscope.checks.silent.cut_search import CutSearch
from tensorscope.checks.silent.gradient_cuts import GRADIENT_CUT, cut_finding
from tensorscope.checks.silent.graph_tracker import NO_GRAD, GraphTracker
from tensorscope.checks.silent.producers import layers_phrase, upstream
from tensorscope.record.exceptions import message_of
from tensorscope.record.findings import Finding
from tensorscope.record.notation import listed
from tensorscope.record.steps import Record, Step, Value
from tensorscope.tracing.module_names import Names
from tensorscope.tracing.source import place

_MESSAGE = "of tensors does not require grad and does not have a grad_fn"


def explain_missing_graph(
    error: BaseException, record: Record, graph: GraphTracker, names: Names
) -> Finding | None:
    """Where the loss of the record's last step, which raised this, lost its graph.

    Returns:
        None for any other error, and if the record does not show the cause.
    """
    if (step := _refused_pass(error, record)) is None:
        return None
    losses = [x for x in step.operands if x not in graph.connected][:1]
    found = _at_cut(losses, step, record, graph, names) or _without_cut(losses, step, record, names)
    return found and replace(found, severity="error")


def explain_constant_loss(error: BaseException, record: Record) -> Finding | None:
    """For the same error, where the record shows no cut and no parameter behind the loss."""
    if (step := _refused_pass(error, record)) is None:
        return None
    behind = upstream(step.operands, record)
    if any(x.origin == "parameter" for x in behind):
        return None
    makers = [x.step for x in behind if x.step is not None]
    hint = "Look for a `.item()`, `.numpy()` or `detach` between the model's output and the loss."
    details = "The loss has no graph, since nothing that it is computed from has one."
    if len(makers) == len(behind):
        maker = record.steps[min(makers)]
        details = (
            f"The loss is a constant: `{maker.op}` made it from Python's numbers, and nothing with "
            f"a graph was added. So `{step.op}` ({place(step.site)}) raises."
        )
        hint += " If this batch has nothing to learn from, skip it, or use `output.sum() * 0`."
        step = maker
    return replace(at_step(finding(GRADIENT_CUT(details, hint=hint)), step), severity="error")


def _refused_pass(error: BaseException, record: Record) -> Step | None:
    step = record.steps[-1] if record.steps and record.complete else None
    is_refused = step and step.failed and step.operands and _MESSAGE in message_of(error)
    return step if is_refused else None


def _at_cut(
    losses: list[Value], step: Step, record: Record, graph: GraphTracker, names: Names
) -> Finding | None:
    cuts = CutSearch(graph, record).nearest(losses, step)
    cuts = [x for x in cuts if x.how != "requires_grad_"]  # that freezes a leaf
    # Targets are rightly made without gradients, so any other cut is more likely the one at fault.
    cuts.sort(key=lambda cut: cut.how == NO_GRAD)
    if not cuts:
        return None
    effect = f"the loss has no graph, and `{step.op}` ({place(step.site)}) raises."
    if others := list(dict.fromkeys(place(x.site) for x in cuts))[1:]:
        effect += f" Its other parts are cut off at {listed(others, most=3)}."
    if cuts[0].how == NO_GRAD and (frozen := _parameters_behind(losses, record, names, False)):
        effect += f" It also uses {layers_phrase(frozen)}, with `requires_grad=False`."
    return cut_finding(cuts[0], effect)


def _without_cut(losses: list[Value], step: Step, record: Record, names: Names) -> Finding | None:
    trainable, frozen = (_parameters_behind(losses, record, names, x) for x in (True, False))
    if trainable and not torch.is_grad_enabled():
        details = "Gradients are switched off for the whole run, so the loss has no graph."
        hint = "Look for a `torch.set_grad_enabled(False)` or a `no_grad` round it."
    elif frozen and not trainable:
        layers = layers_phrase(frozen)
        details = f"The loss has no graph, since every parameter behind it is frozen: {layers}."
        hint = "Set `requires_grad` on the parameters that are to be trained."
    else:
        return None
    return at_step(finding(GRADIENT_CUT(details, hint=hint)), step)


def _parameters_behind(
    losses: list[Value], record: Record, names: Names, trainable: bool
) -> list[str]:
    read = {x.name for x in upstream(losses, record) if x.origin == "parameter"}
    return [name for name, x in names.parameters() if name in read and x.requires_grad == trainable]
