"""Says where a loss, a term of it or a parameter is cut off from the gradient."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace

from tensorscope.checks.catalog import define
from tensorscope.checks.lineage.wording import link
from tensorscope.checks.located import at_step, finding
from tensorscope.checks.silent.cut_search import CutSearch
from tensorscope.checks.silent.fixed_samples import fixed_sample
from tensorscope.checks.silent.graph_tracker import NO_GRAD, REWRAPPED, Cut, GraphTracker
from tensorscope.checks.silent.producers import layers_phrase, line_of, name_of, upstream
from tensorscope.record.findings import Cause, Finding
from tensorscope.record.gradients import Gradients
from tensorscope.record.notation import dtype_text
from tensorscope.record.op_traits import CASTS
from tensorscope.record.steps import Record, Value
from tensorscope.tracing.source import place

GRADIENT_CUT = define(
    "gradient-cut",
    "The loss, a term of it, or a parameter that an optimizer holds is cut off from the gradient.",
    "warning",
)

_MARKED = " Marking the result as needing a gradient does not bring the graph back."
_STAY = "Compute this part with torch's own ops."
_KEEP = "Keep the tensor for the loss, and take numbers out only to log them."
_STACK = "Use the tensor itself, or `torch.stack` for a list of them."
# What each does, and what to do about it.
_WORDING = {
    "detach": ("`detach` leaves the graph behind", "Drop the `detach`."),
    "data": ("`.data` leaves the graph behind", "Use the tensor itself, not its `.data`."),
    "item": ("`.item()` gives a Python number, which has no graph", _KEEP),
    "float": ("`float()` gives a Python number, which has no graph", _KEEP),
    "tolist": ("`.tolist()` gives Python numbers, which have no graph", _KEEP),
    "numpy": ("The values are detached and go through NumPy, which keeps no graph", _STAY),
    "tensor": ("`torch.tensor` copies the values without their graph", _STACK),
    "as_tensor": ("`torch.as_tensor` copies a list's values without their graph", _STACK),
    "new_tensor": ("`new_tensor` copies the values without their graph", _STACK),
    "grad": (
        "A gradient has no graph of its own by default",
        "Take it with `torch.autograd.grad(..., create_graph=True)`.",
    ),
    "CheckpointFunction": (
        "A reentrant checkpoint has no graph unless one of its inputs has",
        "Pass `use_reentrant=False`.",
    ),
    "normal": (
        "A draw by `sample()` or `torch.normal` is a constant to autograd",
        "Use `rsample()`, or `mean + std * torch.randn_like(std)`.",
    ),
    NO_GRAD: (
        "Gradients are switched off here, as by `no_grad`",
        "Compute this part with gradients on.",
    ),
    REWRAPPED: (
        "The result is wrapped in a new `Variable` or `Parameter`, which has no graph",
        "Use the result itself.",
    ),
    "copy": (
        "A parameter takes the values that are written into it, without their graph",
        "Use the computed weights themselves, with `F.linear` or `torch.func.functional_call`.",
    ),
}
_WORDING["array"], _WORDING["set_data"] = _WORDING["numpy"], _WORDING["copy"]


def losses_of(record: Record) -> list[Value]:
    """What the run's own backward passes started from."""
    passes = (step for step in record.steps if step.op == "backward" and step.operands)
    return [step.operands[0] for step in passes]


def loss_cuts(graph: GraphTracker, record: Record, losses: Sequence[Value]) -> Iterator[Finding]:
    """A finding for each cut that leaves one of these losses, or a term of it, with no effect."""
    search = CutSearch(graph, record)
    for loss in losses:
        if loss in graph.hollow and (cuts := search.nearest([loss])):
            cut = _likeliest(cuts)
            behind = search.parameters_behind([loss])
            yield cut_finding(cut, _loss_effect(behind, record) + _MARKED)
        elif loss in graph.hollow:
            yield from _all_frozen(loss, record)
    cuts = list({line_of(cut.site): cut for cut in search.idle_terms(losses)}.values())
    for cut in [x for x in cuts if x.how != NO_GRAD] or cuts:
        effect = "this term changes the loss's value, but sends back no gradient."
        yield cut_finding(cut, effect)
    if draw := fixed_sample(graph.connected, record, losses):
        cut = Cut(draw.op, draw, draw.site, draw.module, tuple(draw.operands))
        yield cut_finding(cut, "the layers after it send no gradient to those before it.")


def cut_findings(graph: GraphTracker, record: Record, gradients: Gradients | None) -> list[Finding]:
    """What one run can tell. It has no optimizer, so a part that is cut off may be meant to be."""
    returned = [x for x in record.results if x.shape == () and x.can_be_nan][:1]
    found = list(loss_cuts(graph, record, losses_of(record) or returned))
    if found or gradients is None or gradients.findings:
        return list({line_of(x.site): x for x in found}.values())
    is_cut_off = all(row.status in ("unused", "frozen") for row in gradients.parameters)
    return list(_cut_outputs(graph, record, returned)) if is_cut_off else []


def cut_finding(cut: Cut, effect: str, advice: str = "") -> Finding:
    """The finding at a cut.

    Args:
        cut: Where the graph ends.
        effect: What follows from it, as the end of a sentence.
        advice: Goes after the hint.
    """
    what, hint = _wording(cut)
    source = cut.sources[0]
    op = cut.step.op if cut.how == REWRAPPED else cut.how
    where = replace(link(cut.step, source, "The graph ends"), op=op, site=cut.site)
    cause = Cause(f"The graph ends at {place(cut.site)}.", cut.step.index, "", (where,))
    if not cut.site.file:
        cause = Cause()
    found = finding(GRADIENT_CUT(f"{what}, so {effect}", hint=hint + advice), cause=cause)
    return replace(found, step=cut.step.index, op=op, module=cut.module, site=cut.site)


def _cut_outputs(graph: GraphTracker, record: Record, losses: list[Value]) -> Iterator[Finding]:
    """`backward` reached no parameter. Predictions are often cut off on purpose, and losses not."""
    outputs = losses or [x for x in record.results if x.can_be_nan]
    behind = CutSearch(graph, record).parameters_behind(outputs)
    if behind:
        cut = _likeliest(behind.values())
        is_training = cut.step.call is None or cut.step.call.training or not cut.step.call.kind
        if losses or (is_training and cut.how in _WORDING and cut.how != NO_GRAD):
            yield cut_finding(cut, _loss_effect(behind, record))


def _all_frozen(loss: Value, record: Record) -> Iterator[Finding]:
    weights = [x.name for x in upstream([loss], record) if x.origin == "parameter"]
    if weights and (step := record.producer(loss)):
        violation = GRADIENT_CUT(
            f"Every weight that the loss depends on is frozen: {layers_phrase(reversed(weights))}."
            + _MARKED,
            hint="Call `requires_grad_(True)` on the layers that are meant to train.",
        )
        yield at_step(finding(violation), step)


def _likeliest(cuts: Iterable[Cut]) -> Cut:
    """Targets are rightly made without gradients, so any other cut is the one at fault."""
    return min(cuts, key=lambda cut: cut.how == NO_GRAD)


def _loss_effect(parameters: Collection[Value], record: Record) -> str:
    if not parameters:
        return "the loss has no gradient to give."
    names = [name_of(x, record) for x in parameters]
    return f"no gradient of the loss reaches {layers_phrase(reversed(names))}."


def _wording(cut: Cut) -> tuple[str, str]:
    if known := _WORDING.get(cut.how.rstrip("_")):
        return known
    kinds = [x.dtype for x in cut.step.outputs if not x.can_be_nan]
    if not kinds:
        return f"`{cut.how}` has no gradient", _STAY
    what = f"`{cut.how}` gives {dtype_text(kinds[0])}, which has no gradient"
    if cut.how in CASTS:
        return what, "Keep the values in floating point for the loss."
    return what, (
        "Train on the scores, or on a soft form such as their softmax or sigmoid. To keep a hard "
        "choice, pass the gradient round it: `x + (y - x).detach()`."
    )
