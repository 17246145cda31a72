"""Makes each experiment of a probe that applies, and says which were made."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from tensorscope.checks.guard import guarded
from tensorscope.checks.probing import cache, custom_gradients, padding
from tensorscope.checks.probing.axis_experiment import (
    BATCH,
    CAUSALITY,
    AxisExperiment,
    outputs_text,
)
from tensorscope.checks.probing.determinism import nondeterminism, unseeded_outputs
from tensorscope.checks.probing.named_inputs import named_arguments, named_inputs
from tensorscope.checks.probing.padding_masks import padding_masks
from tensorscope.checks.probing.trials import NotApplicableError, TrialError, TrialRunner
from tensorscope.record.findings import Finding
from tensorscope.record.notation import listed
from tensorscope.record.steps import Gap, Record


@dataclass(frozen=True)
class ProbeOptions:
    """What `scope.probe` was asked for.

    Attributes:
        batch_axis: The axis of the inputs that counts samples, or None to leave that out.
        causal_axis: The axis that counts positions, or None to leave that out.
        gradients: Whether to check each custom backward.
    """

    batch_axis: int | None
    causal_axis: int | None
    gradients: bool


def run_experiments(runner: TrialRunner, options: ProbeOptions, output: Any) -> list[Finding]:
    """Make every experiment that applies. What could not be tried becomes a gap in the record.

    Args:
        runner: Repeats the call.
        options: Which experiments are wanted.
        output: Of the first run.
    """
    record, found, unseeded = runner.record, [], []
    log, batch_axis, causal_axis = _Log(record), options.batch_axis, options.causal_axis
    with log.experiment("determinism"):
        outputs = runner.base.outputs
        if not outputs:
            raise TrialError("the model returned no tensor")
        if unread := [index for index, x in enumerate(outputs) if x is None]:
            record.add_gap(Gap("skipped", f"The probe cannot read {outputs_text(unread)}."))
        found.append(nondeterminism(runner))
        unseeded = unseeded_outputs(runner) if found[0] else []
    if batch_axis is not None:
        with log.experiment(BATCH):
            found.append(AxisExperiment(runner, BATCH, batch_axis, unseeded).batch_leak())
    if causal_axis is not None:
        with log.experiment(CAUSALITY):
            found.append(AxisExperiment(runner, CAUSALITY, causal_axis, unseeded).future_leak())
    samples_at = int(batch_axis == 1 or (batch_axis is None and causal_axis == 0))
    with guarded(record, f"The probe for {padding.SUBJECT}"):
        inputs = named_inputs(named_arguments(runner.model, runner.arguments))
        for readings in padding_masks(inputs, samples_at):
            with log.experiment(f"{padding.SUBJECT} by `{readings[0].name}`"):
                found.append(padding.padding_leak(runner, inputs, readings, samples_at))
    with log.experiment(cache.SUBJECT):
        found.append(cache.cache_mismatch(runner, samples_at, causal_axis, output))
    if options.gradients:
        with log.experiment(custom_gradients.SUBJECT):
            found += custom_gradients.wrong_gradients(runner)
    if log.made:
        record.note(f"Probed for {listed(log.made, most=len(log.made))}.")
    return list({(x.check, x.module, x.site, x.op): x for x in reversed(found) if x}.values())[::-1]


@dataclass
class _Log:
    """`made` has the subjects of the experiments that came to an answer."""

    record: Record
    made: list[str] = field(default_factory=list)

    @contextmanager
    def experiment(self, subject: str) -> Iterator[None]:
        with guarded(self.record, f"The probe for {subject}"):
            try:
                yield
                self.made.append(subject)
            except NotApplicableError:
                pass
            except TrialError as reason:
                text = f"The probe for {subject} was skipped: {reason}."
                self.record.add_gap(Gap("skipped", text))
