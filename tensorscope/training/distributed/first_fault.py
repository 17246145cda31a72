"""Finds where a rank first met a fault, and whether that was its own."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from tensorscope.checks.device_asserts import fatal_error
from tensorscope.checks.gradients import NONFINITE_GRADIENT
from tensorscope.checks.located import finding
from tensorscope.checks.numerics.wording import NONFINITE, NONFINITE_SOURCE
from tensorscope.record.findings import Cause, Finding
from tensorscope.record.notation import nonfinite_text, shape_text
from tensorscope.record.steps import ModuleCall
from tensorscope.torch_compat.internals import local_part, own_parameters
from tensorscope.tracing.module_names import joined
from tensorscope.tracing.statistics import statistics
from tensorscope.training.distributed.rank_monitor import Observation, RankMonitor
from tensorscope.training.incidents import Incident

_GLOO = re.compile(r"gloo/transport/|Connection (closed|reset) by peer")  # a plain RuntimeError
_TO_SEE_THE_OP = "Run that batch through the model in one process, with scope.run, to see the op."


@dataclass(frozen=True)
class FirstFault:
    """The stage and moment at which one rank first met a fault."""

    stage: str = ""  # as in a `Provenance`
    moment: int = 0
    finding: Finding | None = None  # for when there is no replay


def first_fault_of(monitor: RankMonitor, incident: Incident) -> FirstFault:
    """Call it after `monitor.record`, which fetches the measurements."""
    if incident.kind in ("expectation", "inference", "peer") or not (
        monitor.modules or incident.error
    ):
        return FirstFault()
    if incident.error is not None and _lost_a_peer(incident.error):
        return FirstFault("received")
    bad = [seen for seen in monitor.observations if seen.is_bad]
    # A NaN that reached neither the loss nor a gradient was masked.
    is_summed = incident.kind == "gradient" or not (incident.error or incident.is_abandoned)
    if is_summed and all(seen.total is None for seen in bad):
        return FirstFault("received")
    if not bad:
        return FirstFault("loss" if incident.kind == "loss" else "exception", monitor.moment)
    first = bad[0]
    stage, found = _described(monitor, first)
    found = found and replace(found, site=first.site)
    return FirstFault(stage, first.moment, found)


def _lost_a_peer(error: BaseException) -> bool:
    """Whether the error says that another rank has gone, or has not answered in time."""
    if fatal_error(error):  # NCCL reports this rank's own failed kernel too
        return False
    if type(error) is RuntimeError and _GLOO.search(str(error)):
        return True
    kinds = ("DistBackendError", "DistNetworkError", "DistStoreError")
    return type(error).__name__ in kinds and type(error).__module__.startswith("torch")


def _described(monitor: RankMonitor, seen: Observation) -> tuple[str, Finding | None]:
    call, value = seen.call, seen.value
    if seen.kind == "gradient":
        return "backward", _in_backward(seen)
    earlier = _earlier_inf(monitor.observations, seen)
    if call is None or value is None:
        details = f"The loss is {seen.total:g}, though no module returned a NaN."
        hint = "Look at the code between the model's output and `backward`."
        return "loss", replace(finding(NONFINITE(details, hint=hint), cause=earlier), op="backward")
    held = f"{nonfinite_text(value.stats) or 'NaN'} in {shape_text(value.shape)}"
    details = f"`{_label(call)}` is the first module to return a NaN: {held}."
    if seen.kind == "input":
        cause = Cause(f"It came from the input `{value.name}`.", origin="input")
        stage, found = "input", finding(NONFINITE_SOURCE(f"`{value.name}` has {held}."), (), cause)
    elif weight := _bad_weight(call, monitor.modules[call]):
        cause = Cause(f"It came from this rank's part of `{weight}`.", origin="parameter")
        stage, found = "parameter", finding(NONFINITE_SOURCE(details), cause=cause)
    else:
        stage, found = "forward", finding(NONFINITE(details, hint=_TO_SEE_THE_OP), cause=earlier)
    return stage, replace(found, module=call.path)


def _in_backward(seen: Observation) -> Finding:
    """Every earlier gradient was finite, so the fault lies in whatever read this tensor."""
    boundary = seen.boundary
    if boundary.parameter:
        whose, module = f"`{boundary.parameter}`", boundary.parameter.rpartition(".")[0]
    elif boundary.given_to is not None:
        whose, module = f"the input of `{_label(boundary.given_to)}`", boundary.given_to.path
    elif boundary.returned_by is not None:
        caller = boundary.returned_by.parent
        whose, module = (
            f"the output of `{_label(boundary.returned_by)}`",
            caller.path if caller else "",
        )
    else:
        whose, module = "an input", ""
    details = f"The first gradient to hold NaN or inf is that of {whose}."
    hint = "Trace that batch in one process, and call trace.backward() to see the op."
    cause = Cause("It first appeared in this rank's backward pass, before the reduction.")
    found = finding(NONFINITE_GRADIENT(details, hint=hint), cause=cause)
    return replace(found, op="backward", module=module)


def _bad_weight(call: ModuleCall, module: torch.nn.Module) -> str:
    for key, parameter in own_parameters(module).items():
        part = None if parameter is None else local_part(parameter)
        # Sharded training frees a weight's storage, and reading it then would end the process.
        if part is not None and part.layout is torch.strided and part.untyped_storage().nbytes():
            stats = statistics(part)
            if stats and not stats.finite:
                return joined(call.path, key)
    return ""


def _earlier_inf(observations: Sequence[Observation], until: Observation) -> Cause:
    for seen in observations:
        if seen is until:
            break
        if seen.call and seen.value and seen.value.is_nonfinite:
            source, held = seen.value.name or _label(seen.call), nonfinite_text(seen.value.stats)
            return Cause(f"Before that, `{source}` had {held or 'inf'}.")
    return Cause()


def _label(call: ModuleCall) -> str:
    return call.path or call.kind
