"""Puts the batch of a failed iteration in its trace, and names the samples at fault."""

import math
from collections.abc import Sequence

from tensorscope.checks.guard import guarded
from tensorscope.hooks.kept import TensorKey
from tensorscope.record.notation import bytes_text, listed
from tensorscope.replay.isolated_run import isolated_run, silence_warnings
from tensorscope.session.run import Run
from tensorscope.torch_compat.internals import no_torch_function
from tensorscope.tracing.backward import run_backward
from tensorscope.tracing.module_names import Names
from tensorscope.training.failing_batch import (
    PREFIX,
    Inputs,
    Samples,
    batch_of,
    sequence_first_count,
)
from tensorscope.training.incidents import Incident
from tensorscope.training.log_entries import LogEntry
from tensorscope.training.log_replay import LogReplay, with_cotangents
from tensorscope.training.measurements import loss_of


def add_batch(
    run: Run,
    names: Names,
    incident: Incident,
    suspects: Sequence[LogEntry],
    replayed: Sequence[LogEntry],
) -> None:
    """Keep the inputs of the suspects in `run.tensors`.

    Args:
        run: The iteration's.
        names: Of the loop's modules.
        incident: What went wrong.
        suspects: The backward passes, or the call that raised, whose batches to keep.
        replayed: The entries of a replay that showed the fault, if it can be varied.
    """
    record, kept = run.record, dict[str, None]()
    with guarded(record, "The keeping of the batch"):
        for suspect in suspects:
            required = suspect.ancestry()
            with no_torch_function():
                batch = batch_of(required)
                samples = Samples(batch, sequence_first_count(required, record, names))
                everything = batch_of([*required, *(x for x in replayed if x not in required)])
            # Of the preprocessing, only the raw data that has a row for each sample.
            raw = everything[len(batch) :]
            raw = [x for x in raw if not batch or samples.count in x.tensor.shape[:2]]
            for held in (*batch, *raw):
                run.tensors.keep(TensorKey(PREFIX + held.name, "input"), held.tensor, tap=False)
                kept[PREFIX + held.name] = None
            if len(suspects) == 1:
                experiment = _Experiment(names, incident, required) if replayed else None
                _name_samples(run, samples, experiment)
    if found := [repr(name) for name in kept if name in run.tensors.latest()]:
        record.note(f"Its batch is in trace.tensors, as {listed(found)}.")
    if len(found) < len(kept):
        limit = bytes_text(run.tensors.budget.limit)
        record.note(f"Some of its batch did not fit in the budget of {limit}. Raise scope.budget.")
    elif not kept:
        record.note("It has no batch to keep: no call that led to the failure had an input left.")


class _Experiment:
    """Tells whether an iteration fails in the same way on other inputs."""

    def __init__(self, names: Names, incident: Incident, entries: list[LogEntry]) -> None:
        self._names, self._incident, self._entries = names, incident, entries

    def __call__(self, inputs: Inputs) -> bool:
        replay, last = LogReplay(self._entries, inputs=inputs), self._entries[-1].snapshot
        try:
            with isolated_run([replay], names=self._names, purpose="unasked") as run:
                silence_warnings(run.isolation.undo)
                seeds = replay.run(run)
                if not seeds or last is None:
                    return False
                if self._incident.kind == "loss":
                    return not math.isfinite(loss_of(seeds))
                with last.modes.entered():
                    result = run_backward(with_cotangents(seeds))
                return bool(result.error or any(x and not x.finite for x in result.leaves.values()))
        except Exception:  # another error is no proof that these samples are sound
            return True


def _name_samples(run: Run, samples: Samples, experiment: _Experiment | None) -> None:
    found = next((x for x in run.findings() if x.severity == "error"), None)
    if found is None or not samples.count:
        return
    with no_torch_function():
        fact = samples.nonfinite() if found.check.startswith("nonfinite") else ""
    is_settled = bool(fact) and found.cause.origin == "input"
    sentence = "" if is_settled or experiment is None else samples.by_experiment(experiment)
    if sentence := sentence or fact:
        run.add_remark(found, sentence)
