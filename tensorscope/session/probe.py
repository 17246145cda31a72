"""Sets up the runs of `scope.probe`."""

from dataclasses import replace

from tensorscope.checks.probing.array_inputs import ArrayInput
from tensorscope.checks.probing.experiments import ProbeOptions, run_experiments
from tensorscope.checks.probing.fingerprints import Fingerprints
from tensorscope.checks.probing.first_use import (
    IteratorRefused,
    ProbeIsolation,
    protect_from_first_use,
)
from tensorscope.checks.probing.trials import Trial, TrialRunner
from tensorscope.loading.arrays import as_tensor, with_each_array
from tensorscope.record.steps import Gap
from tensorscope.replay.snapshot import CallSnapshot
from tensorscope.session.recording import Recording
from tensorscope.session.run import Run
from tensorscope.session.setup import Setup
from tensorscope.torch_compat.nesting import Arguments
from tensorscope.torch_compat.undo import UndoStack


def probe(setup: Setup, arguments: Arguments, options: ProbeOptions) -> Run:
    """Trace one call, then make the experiments. The model is left as it was.

    Args:
        setup: The scope's model and options.
        arguments: The call's arguments.
        options: Which experiments are wanted.

    Returns:
        The first run, with the experiments' findings.
    """
    model, root, prints = setup.loaded.model, setup.loaded.root, Fingerprints()
    with UndoStack() as undo:
        arguments, iterators = protect_from_first_use(model, arguments, undo)
        with ProbeIsolation(iterators) as isolation:
            recording = Recording(replace(setup, hooks=[]), [isolation, prints])
            try:
                recording.call(model, *isolation.restore(CallSnapshot.take(model, *arguments)))
            except IteratorRefused as refusal:
                recording.run.record.add_gap(Gap("skipped", f"The probe was stopped: {refusal}."))
                return recording.run
            run = recording.run
            base = Trial.of(prints, run.output)
        if run.error is not None or not run.record.complete:
            text = "The probe made no experiment, since the first run was not recorded to its end."
            run.record.add_gap(Gap("skipped", text))
            return run
        inputs = with_each_array(arguments, lambda x: ArrayInput(x, as_tensor(x)))
        runner = TrialRunner(model, root, inputs, run.record, base, setup.budget, iterators)
        run.diagnosis.observed += run_experiments(runner, options, run.output)
        run.findings()  # any replay that they need must come while lazy modules have weights
    return run
