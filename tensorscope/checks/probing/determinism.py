"""The experiment of running the model twice on one input."""

import torch

from tensorscope.checks.catalog import define
from tensorscope.checks.lineage.wording import step_phrase
from tensorscope.checks.probing.blame import affected_path, blamed
from tensorscope.checks.probing.fingerprints import Fingerprints, has_changes
from tensorscope.checks.probing.rounding import RoundingRemover
from tensorscope.checks.probing.sampling import SameDraws, meant_draws, samples_with_numpy
from tensorscope.checks.probing.trials import Trial, TrialRunner
from tensorscope.record.findings import Finding
from tensorscope.record.notation import listed, number_text, shape_text
from tensorscope.record.steps import Step, Value
from tensorscope.torch_compat.devices import widest_float

NOT_REPEATABLE = define(
    "not-repeatable", "Two runs on the same input gave different outputs.", "warning"
)


def nondeterminism(runner: TrialRunner) -> Finding | None:
    """The first step that differs between two runs in a row, if their outputs do.

    A kernel that adds in another order each time is blamed only if nothing else explains it.
    Sampling that is meant draws the same numbers in both, so that it hides nothing else.
    """
    record = runner.record
    found = _first_difference(runner, SameDraws(meant := meant_draws(record)))
    step = None if found is None or found.step is None else record.steps[found.step]
    if step is not None and samples_with_numpy(step, record):
        rest = _first_difference(runner, SameDraws(meant, numpy=True))
        if rest is None or rest.step != step.index:
            found, meant = rest, [*meant, step]
    if meant:
        where = listed(dict.fromkeys(map(step_phrase, meant)), most=3)
        record.note(f"The model samples at {where}. That is taken as meant, and was held fixed.")
    return found


def _first_difference(runner: TrialRunner, draws: SameDraws) -> Finding | None:
    record, before = runner.record, runner.base
    after = runner.twice(Fingerprints(), Fingerprints(), draws)[1]
    if not (differing := _differing_outputs(before, after)):
        return None
    index, reference = differing[0], runner.new_reference()
    details = f"The output {_difference(before, after, index)}."
    without_rounding = runner.twice(reference, RoundingRemover(reference, None), draws)
    is_rounding = index not in _differing_outputs(*without_rounding)
    if is_rounding:
        details += " The difference starts as small as rounding, and later steps amplify it."
    else:
        before, after = without_rounding

    def differs(value: Value) -> bool:
        changes = before.prints.changes(after.prints, runner.base.prints.key_of(value))
        if changes is None:  # a first state of zeros is made in one run only
            return bool((step := record.producer(value)) and step.operands)
        return has_changes(changes)

    path = affected_path(record.results[index], record, differs)
    hint = train_mode_hint(record.producer(path[0]))
    if is_rounding and path[0].device.type != "cpu":
        hint = "If the kernel is the reason, `torch.use_deterministic_algorithms(True)` fixes it."
    violation = NOT_REPEATABLE(details, hint=hint)
    return blamed(violation, path, record, "differ between the runs", reference.stop)


def unseeded_outputs(runner: TrialRunner) -> list[int]:
    """The outputs that differ by more than rounding even from one state and one seed."""
    if not _differing_outputs(runner.base, runner.once(runner.arguments)):
        return []
    reference = runner.new_reference()
    before = runner.once(runner.arguments, reference)
    after = runner.once(runner.arguments, RoundingRemover(reference, None))
    return _differing_outputs(before, after)


def train_mode_hint(step: Step | None) -> str:
    """A hint if the step is in one of torch's modules that is in train mode, else ""."""
    if step and step.call and step.call.training and step.call.builtin:
        return f"This {step.call.kind} is in train mode. For inference, call `.eval()`."
    return ""


def _differing_outputs(before: Trial, after: Trial) -> list[int]:
    changed = {index for index, where in before.changed_outputs(after, kernels=1) if where.any()}
    indices = range(min(len(before.outputs), len(after.outputs)))
    return [x for x in indices if x in changed or before.shape(x) != after.shape(x)]


def _difference(before: Trial, after: Trial, index: int) -> str:
    ours, theirs = before.outputs[index], after.outputs[index]
    if ours is None or theirs is None or ours.shape != theirs.shape:
        return f"was {shape_text(before.shape(index))}, then {shape_text(after.shape(index))}"
    distance = torch.sub(widest_float(ours), widest_float(theirs)).nan_to_num(0).abs().max()
    return f"moved by up to {number_text(distance.item())}"
