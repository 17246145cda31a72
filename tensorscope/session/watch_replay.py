"""Makes the trace of a watch's bad iteration."""

import bisect
import time
from dataclasses import replace

import torch
from tqdm.auto import tqdm

from tensorscope.checks.crashes.explain import explain
from tensorscope.checks.gradients import gradients_of
from tensorscope.errors import ReplayError
from tensorscope.record.exceptions import exception_chain
from tensorscope.record.file.contents import Contents, Provenance
from tensorscope.record.findings import Cause, Finding
from tensorscope.record.gradients import Gradients
from tensorscope.record.notation import number_text, shortened
from tensorscope.record.steps import NOWHERE, Gap, Record
from tensorscope.replay.isolated_run import IsolatedRun, silence_warnings
from tensorscope.replay.isolation import Isolation
from tensorscope.session.recording import Recording
from tensorscope.session.run import Run
from tensorscope.session.setup import Setup
from tensorscope.torch_compat.nesting import mapped
from tensorscope.tracing.backward import run_backward, step_finder
from tensorscope.tracing.failure import read_failure
from tensorscope.tracing.tracer import Tracer
from tensorscope.training.distributed.first_fault import FirstFault, first_fault_of
from tensorscope.training.history import MetricsHistory
from tensorscope.training.incidents import Incident
from tensorscope.training.log_replay import LogReplay
from tensorscope.training.replay_log import LogEntry
from tensorscope.training.watcher import Watcher

_PRECEDING = 5  # iterations
_RECEIVED = Cause(
    "This rank's own forward and backward passes were sound. Most likely it came from another."
)
_OPEN_THE_DIRECTORY = "Open the directory that the ranks saved in, which names the one at fault."
_NOT_REPRODUCED = (
    "The replay did not show the fault. It may come from the loop's own code between the calls, "
    "from state that the replay does not have, or from kernels that are not deterministic."
)


def replay_iteration(setup: Setup, watcher: Watcher, incident: Incident) -> Run:
    """The first suspect whose replay shows the fault. Failing that, whatever was seen."""
    # Callbacks have seen this batch. Only those that change values are needed again.
    hooks = [x for x in setup.hooks if x.callback is None or x in watcher.hooks.replacing]
    setup = replace(setup, hooks=hooks, stats=True)
    calls, job = watcher.monitor.record(), watcher.job
    first_fault = first_fault_of(watcher.monitor, incident)
    if first_fault.stage == "received" and job.world_size == 1:
        first_fault = FirstFault()
    lost_a_peer = first_fault.stage == "received" and incident.error is not None
    run, obstacle, suspects = None, "", () if lost_a_peer else incident.suspects
    # It has no total, since a bar that stops short of one stays in a notebook as a failure.
    bar = tqdm(desc="Replaying", unit=" passes", delay=2, leave=False)
    for number, suspect in enumerate(suspects):
        bar.update()
        try:
            run = None  # one at a time in memory
            run = _replayed(setup, watcher, incident, suspect)
        except Exception as error:  # it must not hide the loop's own failure
            plain = isinstance(error, ReplayError)
            obstacle = obstacle or shortened(str(error) if plain else repr(error), 300)
            continue
        part = f"{incident.labels[number]} in " if incident.labels else ""
        run.record.notes.insert(0, f"This is a replay of {part}iteration {incident.iteration}.")
        if _shows(run, incident):
            if first_fault.stage == "received":  # a reentrant checkpoint hid it from the monitor
                first_fault = FirstFault("backward", watcher.monitor.moment)
            break
    else:
        run = run or _unreplayed(calls, watcher.monitor.gradients())
        _add_observed_findings(run, watcher, incident, obstacle, first_fault)
    bar.close()
    _note_preceding_iterations(run.record, watcher.metrics.history, incident.iteration)
    run.name = f"{setup.loaded.name}, iteration {incident.iteration}"
    place = job.rank, job.world_size, incident.iteration, job.name, time.time()
    loss = _loss_text(watcher.metrics.history, incident.iteration)
    run.provenance = Provenance(*place, loss, first_fault.stage, first_fault.moment)
    if incident.error is not None:
        run.finish(None, incident.error, returned=False)
    return run


def _replayed(setup: Setup, watcher: Watcher, incident: Incident, suspect: LogEntry | None) -> Run:
    if suspect is None:
        raise ReplayError("Its inputs were not kept.")
    log_replay, seeds = LogReplay(suspect), []
    with Isolation("unasked") as isolation:
        silence_warnings(isolation.undo)
        recording = Recording(setup, [isolation, log_replay], True, expects_model=False)
        run, replayer = recording.run, recording.diagnosis.replayer
        watcher.modules.extended(replayer.names)
        try:
            with recording:
                recording.caller = suspect.site
                seeds = log_replay.run(IsolatedRun(isolation, recording.tracer))
        except Exception as error:
            if type(error) not in map(type, exception_chain(incident.error, explicit=True)):
                raise
        if seeds and incident.kind != "loss" and suspect.snapshot is not None:
            with suspect.snapshot.modes.entered():
                result = run_backward(
                    [(x, torch.ones_like(x) if y is None else y) for x, y in seeds]
                )
            gradients = gradients_of(result, step_finder(replayer.record), replayer)
            recording.diagnosis.gradients = gradients
    run.output = mapped(run.output, torch.Tensor, torch.detach)  # frees the activations
    run.findings()  # finding them may take a replay, and the weights are about to change
    return run


def _shows(run: Run, incident: Incident) -> bool:
    checks = [found.check for found in run.findings() if found.severity == "error"]
    if incident.kind == "error":
        return run.error is not None or "backward-error" in checks
    family = "expected-" if incident.kind == "expectation" else "nonfinite"
    return any(check.startswith(family) for check in checks)


def _unreplayed(calls: Record, gradients: Gradients | None) -> Run:
    contents = Contents("", calls, [], gradients, (), (), 0, None, Provenance())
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
    if incident.error is not None:
        module = watcher.monitor.innermost_failure()
        observed[:0] = [replace(x, module=module) for x in _explained(incident.error, watcher)]
    elif incident.finding is not None and not _shows(run, incident):
        observed.append(incident.finding)
    if first_fault.stage == "received":
        observed[:] = [replace(x, cause=_RECEIVED, hint=_OPEN_THE_DIRECTORY) for x in observed]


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
