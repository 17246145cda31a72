"""Sets up the runs of `scope.probe`."""

from dataclasses import replace

from tensorscope.checks.probing.array_inputs import ArrayInput
from tensorscope.checks.probing.experiments import run_experiments
from tensorscope.checks.probing.fingerprints import Fingerprints
from tensorscope.checks.probing.trials import Trial, TrialRunner
from tensorscope.loading.arrays import as_tensor, with_each_array
from tensorscope.record.steps import Gap
from tensorscope.replay.isolation import Isolation
from tensorscope.replay.snapshot import CallSnapshot
from tensorscope.session.recording import Recording
from tensorscope.session.run import Run
from tensorscope.session.setup import Setup
from tensorscope.torch_compat.nesting import Arguments


def probe(
    setup: Setup, arguments: Arguments, batch_axis: int | None, causal_axis: int | None
) -> Run:
    """Trace one call, then make the experiments. The model is left as it was.

    Args:
        setup: The scope's model and options.
        arguments: The call's arguments.
        batch_axis: The axis of the inputs that counts samples, or None.
        causal_axis: The axis that counts positions, or None.

    Returns:
        The first run, with the experiments' findings.
    """
    model, root, prints = setup.loaded.model, setup.loaded.root, Fingerprints()
    with Isolation() as isolation:
        recording = Recording(replace(setup, hooks=[]), [isolation, prints])
        run = recording.call(model, *isolation.restore(CallSnapshot.take(model, *arguments)))
        base = Trial.of(prints, run.output)
    if run.error is not None or not run.record.complete:
        text = "The probe made no experiment, since the first run was not recorded to its end."
        run.record.add_gap(Gap("skipped", text))
        return run
    inputs = with_each_array(arguments, lambda x: ArrayInput(x, as_tensor(x)))
    runner = TrialRunner(model, root, inputs, run.record, base, setup.budget)
    run.diagnosis.observed += run_experiments(runner, batch_axis, causal_axis)
    return run
