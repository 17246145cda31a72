"""Makes the trace of a watch's bad iteration."""

import bisect
import math
import time
from dataclasses import replace

import torch
from tqdm.auto import tqdm

from tensorscope.checks.crashes.explain import explain
from tensorscope.checks.device_asserts import fatal_error
from tensorscope.checks.diagnosis import Diagnosis
from tensorscope.checks.failed_backward.stale_graphs import GRAPH_REUSED
from tensorscope.checks.gradients import gradients_of
from tensorscope.checks.numerics.wording import FindingWriter
from tensorscope.errors import ReplayError
from tensorscope.record.exceptions import exception_chain, message_of
from tensorscope.record.file.contents import Contents, Provenance
from tensorscope.record.findings import Cause, Finding
from tensorscope.record.gradients import Gradients
from tensorscope.record.notation import number_text, shortened
from tensorscope.record.steps import NOWHERE, Gap, Record
from tensorscope.replay.isolated_run import IsolatedRun, silence_warnings
from tensorscope.replay.isolation import Isolation
from tensorscope.session.kept_batch import add_batch
from tensorscope.session.recording import Recording
from tensorscope.session.run import Run
from tensorscope.session.setup import Setup
from tensorscope.torch_compat.global_state import grad_mode
from tensorscope.torch_compat.nesting import mapped
from tensorscope.tracing.backward import run_backward, step_finder
from tensorscope.tracing.calls import RAN_EAGERLY
from tensorscope.tracing.failure import read_failure
from tensorscope.tracing.tracer import Tracer
from tensorscope.training.distributed.first_fault import FirstFault, first_fault_of
from tensorscope.training.history import MetricsHistory
from tensorscope.training.incidents import Incident
from tensorscope.training.log_entries import LogEntry
from tensorscope.training.log_replay import LogReplay, with_cotangents
from tensorscope.training.measurements import loss_of
from tensorscope.training.watcher import Watcher

_PRECEDING = 5  # iterations
_ATTEMPTS = 3  # with preprocessing
_RECEIVED = Cause(
    "This rank's own forward and backward passes were sound. Most likely it came from another."
)
_OPEN_THE_DIRECTORY = "Open the directory that the ranks saved in, which names the one at fault."
_NOT_REPRODUCED = (
    "The replay did not show the fault. It may come from the loop's own code between the calls, "
    "from state that the replay does not have, or from kernels that are not deterministic."
)


def replay_iteration(
    setup: Setup, watcher: Watcher, incident: Incident, keep_batch: bool = False
) -> Run:
    """The first suspect whose replay shows the fault. Failing that, whatever was seen."""
    # Callbacks have seen this batch. Only those that change values are needed again.
    hooks = [x for x in setup.hooks if x.callback is None or x in watcher.hooks.replacing]
    setup = replace(setup, hooks=hooks, stats=True)
    calls, job = watcher.monitor.record(), watcher.job
    first_fault = first_fault_of(watcher.monitor, incident)
    if first_fault.stage == "received" and job.world_size == 1:
        first_fault = FirstFault()
    lost_a_peer = first_fault.stage == "received" and incident.kind == "error"
    run, obstacle, suspects = None, "", () if lost_a_peer else incident.suspects
    if incident.error is not None and fatal_error(incident.error):
        obstacle, suspects, keep_batch = "The GPU can no longer be used.", (), False
    # It has no total, since a bar that stops short of one stays in a notebook as a failure.
    bar = tqdm(desc="Replaying", unit=" passes", delay=2, leave=False, disable=None)
    for number, suspect in enumerate(suspects):
        bar.update()
        try:
            run = None  # one at a time in memory
            run, entries = _replayed(setup, watcher, incident, suspect)
        except Exception as error:  # it must not hide the loop's own failure
            plain = isinstance(error, ReplayError)
            obstacle = obstacle or shortened(str(error) if plain else repr(error), 300)
            continue
        part = f"{incident.labels[number]} in " if incident.labels else ""
        run.record.notes.insert(0, f"This is a replay of {part}iteration {incident.iteration}.")
        if _shows(run, incident):
            if first_fault.stage == "received":  # a reentrant checkpoint hid it from the monitor
                first_fault = FirstFault("backward", watcher.monitor.moment)
            suspects = [suspect]
            break
    else:
        run, entries = run or _unreplayed(calls, watcher.monitor.gradients(), setup.budget), []
        _add_observed_findings(run, watcher, incident, obstacle, first_fault)
    bar.close()
    if keep_batch and incident.kind != "peer":
        # A callback that replaces values has seen this batch, and is not to see others.
        varied = [] if watcher.hooks.replacing else entries
        kept = list(filter(None, suspects or incident.suspects))
        add_batch(run, watcher.modules.names, incident, kept, varied)
    if incident.is_abandoned and incident.error is not None:
        _remark_on(run, incident.error)
    _note_preceding_iterations(run.record, watcher.metrics.history, incident.iteration)
    place = job.rank, job.world_size, incident.iteration, job.name, time.time()
    loss = _loss_text(watcher.metrics.history, incident.iteration)
    run.provenance = Provenance(*place, loss, first_fault.stage, first_fault.moment)
    if incident.error is not None:
        run.finish(None, incident.error, returned=False)
    return run


def _replayed(
    setup: Setup, watcher: Watcher, incident: Incident, suspect: LogEntry | None
) -> tuple[Run, list[LogEntry]]:
    """With the entries that it took. Preprocessing that does not repeat is left out."""
    if suspect is None:
        raise ReplayError("Its inputs were not kept.")
    plan = watcher.log.plan(suspect, watcher.modules.names)
    for _ in range(_ATTEMPTS):
        entries = plan.with_preprocessing()
        log_replay = LogReplay(entries)
        try:
            return _traced(setup, watcher, incident, suspect, log_replay), entries
        except Exception:
            if len(entries) == len(plan.required):
                raise
            if log_replay.entry in plan.required:
                break
            plan.doubted.add(log_replay.entry)
    return _traced(setup, watcher, incident, suspect, LogReplay(plan.required)), plan.required


def _traced(
    setup: Setup, watcher: Watcher, incident: Incident, suspect: LogEntry, log_replay: LogReplay
) -> Run:
    seeds = []
    with Isolation("unasked") as isolation:
        silence_warnings(isolation.undo)
        with grad_mode(True):  # or it would not follow the graph
            recording = Recording(setup, [isolation, log_replay], True, expects_model=False)
        run, replayer = recording.run, recording.diagnosis.replayer
        watcher.modules.extended(replayer.names)
        try:
            with recording:
                recording.caller = suspect.site
                seeds = log_replay.run(IsolatedRun(isolation, recording.tracer))
        except Exception as error:
            is_alike = type(error) in map(type, exception_chain(incident.error, explicit=True))
            if not is_alike or log_replay.entry is not suspect:
                raise
        if seeds and suspect.loss is not None:
            _require_same_loss(float(suspect.loss), float(loss_of(seeds)), run.record)
        if (
            run.error is not None and incident.finding is not None
        ):  # from the live graph or an audit
            recording.diagnosis.crash = [incident.finding]
        is_reuse = incident.finding is not None and incident.finding.check == GRAPH_REUSED.code
        if seeds and incident.kind != "loss" and suspect.snapshot is not None and not is_reuse:
            with suspect.snapshot.modes.entered(), torch.autograd.set_detect_anomaly(False):
                result = run_backward(with_cotangents(seeds))
            gradients = gradients_of(result, step_finder(replayer.record), replayer)
            recording.diagnosis.gradients = gradients
            recording.diagnosis.observed += _bad_inputs_behind(gradients, recording.diagnosis)
    run.output = mapped(run.output, torch.Tensor, torch.detach)  # frees the activations
    run.findings()  # finding them may take a replay, and the weights are about to change
    return run


def _bad_inputs_behind(gradients: Gradients, diagnosis: Diagnosis) -> list[Finding]:
    """An inf from preprocessing can vanish in a `tanh`, and come back as a NaN in a gradient."""
    record = diagnosis.replayer.record
    steps = [record.steps[found.step] for found in gradients.findings if found.step is not None]
    trails = (diagnosis.tracker.trails.fault(x) for step in steps for x in step.operands)
    for trail in filter(None, trails):
        origin = trail.origin
        if origin.reason is not None and origin.step.first_node == origin.step.stop_node:
            return [FindingWriter(record).reaching(trail, "the op whose gradient fails")]
    return []


def _require_same_loss(seen: float, replayed: float, record: Record) -> None:
    """The log has no checksum of the weights, and not all of the model's state."""
    if RAN_EAGERLY in record.gaps:  # compiled code rounds otherwise, and draws other numbers
        return
    if math.isfinite(replayed) and not math.isfinite(seen):  # it shows no fault, so misleads nobody
        return
    dtypes = {x.dtype for step in record.steps for x in step.outputs if x.dtype.is_floating_point}
    on_cpu = all(x.device.type == "cpu" for step in record.steps for x in step.outputs)
    eps = max((torch.finfo(x).eps for x in dtypes if x.itemsize > 1), default=0)
    slack = max(4 * eps, 1e-5 if on_cpu else 1e-3)  # an accelerator's sums have no fixed order
    is_same = math.isclose(seen, replayed, rel_tol=slack, abs_tol=slack * 0.01)
    if not (is_same or (math.isnan(seen) and math.isnan(replayed))):
        raise ReplayError(
            f"The replay's loss was {replayed:.6g} and the loop's {seen:.6g}, so the weights or "
            "some other state must have changed unseen."
        )


def _shows(run: Run, incident: Incident) -> bool:
    checks = [found.check for found in run.findings() if found.severity == "error"]
    if incident.kind == "error":
        return run.error is not None or "backward-error" in checks
    family = "expected-" if incident.kind == "expectation" else "nonfinite"
    return any(check.startswith(family) for check in checks)


def _unreplayed(calls: Record, gradients: Gradients | None, budget: int) -> Run:
    contents = Contents("", calls, [], gradients, (), (), budget, None, Provenance())
    return Run.saved(contents, "This iteration could not be replayed")


def _add_observed_findings(
    run: Run, watcher: Watcher, incident: Incident, obstacle: str, first_fault: FirstFault
) -> None:
    record, observed = run.record, run.diagnosis.observed
    if obstacle:
        kept = " Its module calls are in trace.modules." * bool(record.calls and not record.steps)
        text = f"Iteration {incident.iteration} was not replayed in full. {obstacle}{kept}"
        record.add_gap(Gap("skipped", text))
    elif incident.suspects and incident.error is None and first_fault.stage != "received":
        record.note(_NOT_REPRODUCED)
    if first_fault.finding is not None:
        observed.append(first_fault.finding)
    if incident.error is not None and incident.finding is not None:
        observed.insert(0, incident.finding)
    elif incident.error is not None:
        module = watcher.monitor.innermost_failure()
        observed[:0] = [replace(x, module=module) for x in _explained(incident.error, watcher)]
    elif incident.finding is not None and not _shows(run, incident):
        observed.append(incident.finding)
    if first_fault.stage == "received":
        observed[:] = [replace(x, cause=_RECEIVED, hint=_OPEN_THE_DIRECTORY) for x in observed]


def _remark_on(run: Run, error: Exception) -> None:
    said = ": ".join(filter(None, [type(error).__name__, shortened(message_of(error), 200)]))
    for found in run.findings()[:1]:
        run.add_remark(found, f"The loop then raised {said.rstrip('.')}.")


def _loss_text(history: MetricsHistory, iteration: int) -> str:
    iterations, cells = history.table()
    return str(cells[-1, 0]) if iterations[-1:] == [iteration] else ""


def _note_preceding_iterations(record: Record, history: MetricsHistory, iteration: int) -> None:
    """A file has no history, and this tells a slow divergence from a sudden fault."""
    iterations, cells = history.table()
    if len(before := cells[: bisect.bisect_left(iterations, iteration)][-_PRECEDING:]):
        losses, norms = (", ".join(map(number_text, before[:, column])) for column in (0, 1))
        record.note(f"Leading up to it, the loss was {losses}; the gradient's norm was {norms}.")


def _explained(error: Exception, watcher: Watcher) -> list[Finding]:
    """From the traceback alone."""
    idle = Tracer(watcher.modules.names, None)
    return explain(read_failure(error, idle, NOWHERE), Record(), idle.flow)
