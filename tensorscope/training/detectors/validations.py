"""Validation in training mode."""

import weakref
from collections.abc import Sequence

import torch

from tensorscope.checks.lineage.tracked import shape_of
from tensorscope.checks.silent.gradient_cuts import losses_of
from tensorscope.checks.silent.producers import has_weights, is_state, upstream
from tensorscope.record.op_traits import draws_random_numbers
from tensorscope.record.steps import Record, Site, Step, Value
from tensorscope.torch_compat.nesting import first_tensor
from tensorscope.tracing.source import place
from tensorscope.training.detectors.detector import Detector, Loop
from tensorscope.training.detectors.modes import WRONG_MODE, depends_on_mode
from tensorscope.training.detectors.target_reader import BINARY_LOSSES, CLASS_LOSSES
from tensorscope.training.detectors.wording import quoted
from tensorscope.training.events import Audit, Call

_LOSSES = (*CLASS_LOSSES, *BINARY_LOSSES, "kl_div")
_MAGNITUDES = ("abs", "square", "pow")

_Line = tuple[Site, bool]  # and whether it runs with gradients: one function may serve both phases


class ValidationInTraining(Detector):
    """A call is a validation if its result feeds no backward pass, and is scored against targets.

    That leaves out teachers, a GAN's samples, Monte Carlo dropout and a norm's calibration. The
    score may be out of sight, in NumPy or after the last batch. So it is enough that a model which
    was trained on targets is asked for predictions, with no `train()` to say that this is meant.
    """

    def __init__(self, loop: Loop) -> None:
        super().__init__(loop)
        self._trained_on: weakref.ref[torch.Tensor] | None = None
        self._on_training_batch: set[Call] = set()
        self._left_in_training: set[Call] = set()  # no `train()` has come since the last update
        self._training_lines: set[_Line] = set()
        self._early_lines: set[_Line] = set()  # they ran before any update, as a policy does
        self._supervised: dict[str, bool] = {}  # by the last layer of each model

    def before_call(self, call: Call) -> None:
        loop, args = self.loop, call.arguments[0]
        if not (call.trains or loop.audit):
            return
        is_plain = bool(args) and type(args[0]) is torch.Tensor
        batch = args[0] if is_plain else first_tensor(call.arguments)
        if loop.audit:
            if self._trained_on and self._trained_on() is batch:
                self._on_training_batch.add(call)
            if not loop.iterations.updates:
                self._early_lines.add((call.site, call.trains))
            elif loop.train_called_in != loop.iterations.number:
                self._left_in_training.add(call)
        if call.trains and type(batch) is torch.Tensor and not batch.requires_grad:
            self._trained_on = weakref.ref(batch)

    def audited(self, audit: Audit) -> None:
        lines: dict[_Line, list[Call]] = {}  # `model.forward(x)` is a call of each of its layers
        for call in (x for x in audit.calls if x.steps):
            lines.setdefault((call.site, call.trains), []).append(call)
        for line in (x for x in lines if x not in self._training_lines):
            self._judge(line, lines[line], audit)
        self._on_training_batch, self._left_in_training = set(), set()

    def _judge(self, line: _Line, calls: list[Call], audit: Audit) -> None:
        record, call = audit.record, calls[0]
        steps = [record.steps[n] for x in calls for n in x.steps]
        active = [x for x in steps if depends_on_mode(x, if_active=True)]
        layers = [x for x in steps if has_weights(x)]
        if not (active and _in_training_mode(layers or active)):
            return
        after = _descendants(record, active)
        if any(x.op in ("backward", "grad") for x in after):
            self._training_lines.add(line)
            self._note_supervision(after)
            return
        self.loop.checked.add(WRONG_MODE.code)
        # Before any update, a call with gradients may be one whose backward is yet to come.
        if _is_repeated(calls, record) or (call.trains and not self._training_lines):
            return
        if score := _score(after, of_a_part=call in self._on_training_batch):
            fate = f"Its result is scored by `{score.op}` ({place(score.site)})"
        elif self._is_prediction(line, call, layers) and _is_collected(calls, after, audit):
            fate = "Its predictions are collected without gradients"
        else:
            return
        self._report(call, active, f"{fate}, and no training comes of that.", audit.iteration)

    def _note_supervision(self, after: list[Step]) -> None:
        """A GAN's halves are looked at as they are. One makes pictures, and the other is trained
        from several lines."""
        head = next((x.module for x in reversed(after) if has_weights(x)), "")
        score = _score(after, of_a_part=False)
        self._supervised[head] = score is not None and (
            score.op in CLASS_LOSSES
            or (head not in self._supervised and len(shape_of(score.operands[0])) < 3)
        )

    def _is_prediction(self, line: _Line, call: Call, layers: list[Step]) -> bool:
        if call.trains or line in self._early_lines or call in self._on_training_batch:
            return False
        is_supervised = any(self._supervised.get(x.module) for x in layers)
        return is_supervised and call in self._left_in_training

    def _report(self, call: Call, active: list[Step], cause: str, iteration: int) -> None:
        norms = [x for x in active if x.op == "batch_norm"]
        effects = ["dropout is active"] * (len(norms) < len(active))
        effects += ["batch norms use, and learn, the validation batch's statistics"] * bool(norms)
        layers = quoted(x.module for x in active if x.module)
        violation = WRONG_MODE(
            f"The model is validated in training mode, so {' and '.join(effects)}"
            f"{f' ({layers})' * bool(layers)}.",
            hint="Call `model.eval()` before validating, and `model.train()` afterwards.",
        )
        place_of = {"op": active[0].op, "module": active[0].module}
        self.loop.report(violation, call.site, iteration, **place_of, cause=cause, key="train")


def _in_training_mode(layers: list[Step]) -> bool:
    """The outermost module is, or all in it are: `model.training = False` reaches none of them."""
    calls = [x.call for x in layers if x.call is not None]
    return bool(calls) and (calls[-1].stack()[0].training or all(x.training for x in calls))


def _descendants(record: Record, steps: list[Step]) -> list[Step]:
    reached = {step.index for step in steps}
    for step in record.steps[steps[0].index :]:
        # A norm's running statistics lead from one call to the next, and carry no result.
        sources = [step.operands[0].step] if step.op == "batch_norm" else step.sources
        if not reached.isdisjoint(sources):
            reached.add(step.index)
    return [record.steps[index] for index in sorted(reached)]


def _is_repeated(calls: list[Call], record: Record) -> bool:
    """Whether they give a model one input twice, which is sampling."""
    marks: list[object] = []
    for first in (record.steps[x.steps[0]] for x in calls if x.module is calls[0].module):
        marks += [x.stats for x in first.outputs[:1] if x.stats]
        marks += [x for x in first.operands[:1] if x.origin != "parameter"]
    return len(set(marks)) < len(marks)


def _score(after: list[Step], of_a_part: bool) -> Step | None:
    """The step that compares the result with targets. On the training batch itself that is only a
    progress report, unless it takes a part of the result, as a graph's validation mask does."""
    reached = {step.index for step in after}
    has_part = False
    for step in after:
        has_part |= step.op == "getitem" and step.call is None
        compares = step.op in _LOSSES or step.op.endswith("_loss")
        if step.call is None:
            compares |= step.op in ("eq", "ne") or _is_an_error(step, after)
        is_data = any(x.step not in reached and _is_data(x) for x in step.operands[:2])
        if compares and is_data and (has_part or not of_a_part):
            return step
    return None


def _is_data(target: Value) -> bool:
    """Real and fake, as a GAN has them, are no labels of data."""
    if target.numel == 1:
        return target.dtype is torch.int64
    return target.numel > 1 and not (target.stats and target.stats.min == target.stats.max)


def _is_an_error(step: Step, after: list[Step]) -> bool:
    """Whether it is a difference whose size goes on to be averaged."""
    if step.op != "sub":
        return False
    sizes = {x.index for x in after if x.op in _MAGNITUDES and step.index in x.sources}
    return any(x.op in ("mean", "sum") and not sizes.isdisjoint(x.sources) for x in after)


def _is_collected(calls: Sequence[Call], after: list[Step], audit: Audit) -> bool:
    """Whether the results for a batch are kept or read, and neither sampled from nor trained on."""
    record = audit.record
    given = [x for x in record.steps[calls[0].steps[0]].operands if not is_state(x)][:1]
    outside = [x for x in after if x.call is None]
    if not given or len(shape_of(given[0])) < 2 or shape_of(given[0])[0] < 2:
        return False
    if any(draws_random_numbers(x.op) for x in outside):
        return False
    if not upstream(given, record).keys().isdisjoint(upstream(losses_of(record), record)):
        return False
    # A norm's calibration drops each result, but for the one that a variable still holds.
    ends = {x.steps[-1] for x in calls}
    is_kept = sum(value.step in ends for _, value in audit.tracer.flow.live()) > 1
    return is_kept or any(not x.outputs or x.outputs[0].numel > 1 for x in outside)
