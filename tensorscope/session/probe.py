"""Sets up the runs of `scope.probe`."""

from dataclasses import replace

from tensorscope.checks.probing.experiments import Bench
from tensorscope.checks.probing.fingerprints import Fingerprints
from tensorscope.checks.probing.trials import Trial, run_trial
from tensorscope.replay.isolation import copy_args, rehearsal
from tensorscope.session.recording import Recording
from tensorscope.session.run import Run
from tensorscope.session.setup import Setup
from tensorscope.tracing.module_names import Names
from tensorscope.tracing.observer import Arguments


def probe(
    setup: Setup, arguments: Arguments, batch_axis: int | None, causal_axis: int | None
) -> Run:
    model, root = setup.loaded.model, setup.loaded.root

    def rerun(changed: Arguments) -> Trial:
        with rehearsal(root) as undoer:
            return run_trial(model, Names(root), copy_args(changed), undoer)

    with rehearsal(root) as undoer:
        prints = Fingerprints()
        recording = Recording(replace(setup, hooks=[]), [undoer, prints])
        run = recording.call(model, *copy_args(arguments, clone=True))
        if run.error is not None:
            return run
        bench = Bench(recording.tracer.record, Trial.of(prints, run.output), arguments, rerun)
        second = run_trial(model, Names(root), copy_args(arguments, clone=True), undoer)

    findings = [bench.repeatability(second)]
    # A model with a generator of its own differs everywhere, whatever is changed.
    if findings[0] and bench.repeatability(rerun(arguments)):
        bench.record.note(
            "The model does not repeat even from one seed, so nothing else was probed."
        )
    else:
        findings.append(None if batch_axis is None else bench.batch(batch_axis))
        findings.append(None if causal_axis is None else bench.causality(causal_axis))
    run.diagnosis.observed += filter(None, findings)
    return run
