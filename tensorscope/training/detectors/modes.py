"""Training that goes on in eval mode, and validation in training mode."""

import weakref
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from tensorscope.checks.catalog import define
from tensorscope.record.op_traits import DROPOUTS
from tensorscope.record.steps import Record, Site, Step
from tensorscope.torch_compat import loop_patches
from tensorscope.torch_compat.nesting import first_tensor
from tensorscope.torch_compat.undo import UndoStack
from tensorscope.tracing.source import place
from tensorscope.training.detectors.detector import Detector, Loop
from tensorscope.training.detectors.wording import quoted
from tensorscope.training.events import Audit, Call, Update

WRONG_MODE = define(
    "wrong-mode", "A model is trained in eval mode, or validated in training mode.", "warning"
)

_REPEATS = 3
_LOSSES = ("cross_entropy", "binary_cross_entropy", "binary_cross_entropy_with_logits", "kl_div")
_MAGNITUDES = ("abs", "square", "pow")


@dataclass
class _History:
    """How the loop has called one module.

    Attributes:
        training_sites: Where it has been called with gradients in training mode.
        layers: Those of its own that depend on the mode.
        validations: How many have followed an `eval()` since it was last in training mode.
    """

    training_sites: set[Site] = field(default_factory=set)
    layers: dict[str, None] = field(default_factory=dict)
    eval_at: Site | None = None
    is_validated: bool = False  # since that `eval()`
    validations: int = 0
    updates: list[int] = field(default_factory=list)  # in eval mode since then


class TrainingInEval(Detector):
    """Goes by the mode of the module that the loop calls, so frozen norms in it do not count."""

    checks = (WRONG_MODE,)

    def __init__(self, loop: Loop) -> None:
        super().__init__(loop)
        self._histories: dict[int, _History] = {}
        self._suspects: dict[int, tuple[nn.Module, Site]] = {}  # of this iteration
        self._switching: Site | None = None  # while `eval` goes through the children

    def start(self, undo: UndoStack) -> None:
        loop_patches.MODULE_TRAIN.hold(undo, self._set_mode)

    def before_call(self, call: Call) -> None:
        module = call.module
        if (history := self._histories.get(id(module))) is None:
            if next(module.parameters(), None) is None:
                return
            history = self._histories[id(module)] = _History()
            weakref.finalize(module, self._histories.pop, id(module), None).atexit = False
        if getattr(module, "training", False):
            history.is_validated, history.validations, history.updates = False, 0, []
            if call.trains:
                history.training_sites.add(call.site)
        elif call.trains and (call.site in history.training_sites or not history.training_sites):
            if history.is_validated:
                self._suspects[id(module)] = module, call.site
        elif not history.is_validated:
            history.is_validated, history.validations = True, history.validations + 1

    def audited(self, audit: Audit) -> None:
        for call in audit.calls:
            history = self._histories.get(id(call.module))
            steps = [audit.record.steps[n] for n in call.steps]
            if history is None or not (call.trains and steps):
                continue
            if _in_training_mode(steps[0]):
                history.layers = _layers(x for x in steps if _depends_on_mode(x, if_active=True))
            elif not history.training_sites:
                history.layers = _layers(x for x in steps if _depends_on_mode(x, if_active=False))

    def before_update(self, update: Update) -> None:
        self.loop.checked.add(WRONG_MODE.code)
        if not self._suspects:
            return
        suspects, self._suspects = self._suspects, {}
        updated = update.norms.keys() & map(id, update.parameters)
        for key, (module, site) in suspects.items():
            history = self._histories[key]
            # One `eval()` before any training may be meant for good, as it is in PPO.
            is_left_over = history.training_sites or history.validations > 1
            if is_left_over and not updated.isdisjoint(map(id, module.parameters())):
                history.updates = [*history.updates[: _REPEATS - 1], update.iteration]
                if len(history.updates) == _REPEATS and history.layers:
                    self._report(module, history, site)

    def model_changes(self) -> None:
        self._suspects = {}

    def _set_mode(self, original: Any, module: nn.Module, /, mode: bool = True) -> Any:
        if mode is not False:
            return original(module, mode)
        outer = self._switching
        try:
            self._switching = outer or self.loop.here()
            if (history := self._histories.get(id(module))) is not None:
                history.eval_at, history.is_validated = self._switching, False
            return original(module, mode)
        finally:
            self._switching = outer

    def _report(self, module: nn.Module, history: _History, site: Site) -> None:
        path = self.loop.modules.names.of(module).path
        layers = quoted(x for x in history.layers if x != path)
        violation = WRONG_MODE(
            f"{f'`{path}`' if path else 'The model'} is trained in eval mode ({place(site)}), so "
            f"dropout and batch statistics are off{f' in {layers}' * bool(layers)}.",
            hint="Call `.train()` after each validation, or at the start of each epoch.",
        )
        cause = "`eval()` was called for a validation, and no `train()` has followed it."
        where, first = history.eval_at or site, history.updates[0]
        self.loop.report(violation, where, first, op="eval", module=path, cause=cause, key="eval")


class ValidationInTraining(Detector):
    """A call is a validation if its result is scored against targets, and feeds no backward pass.

    That leaves out teachers, a GAN's samples, Monte Carlo dropout and a norm's calibration.
    """

    def __init__(self, loop: Loop) -> None:
        super().__init__(loop)
        self._trained_on: weakref.ref[torch.Tensor] | None = None
        self._on_training_batch: set[Call] = set()
        self._training_sites: set[Site] = set()

    def before_call(self, call: Call) -> None:
        args = call.arguments[0]
        is_plain = bool(args) and type(args[0]) is torch.Tensor
        if not (call.trains or self.loop.audit):
            return
        batch = args[0] if is_plain else first_tensor(call.arguments)
        if self.loop.audit and self._trained_on and self._trained_on() is batch:
            self._on_training_batch.add(call)
        if call.trains and type(batch) is torch.Tensor and not batch.requires_grad:
            self._trained_on = weakref.ref(batch)

    def audited(self, audit: Audit) -> None:
        record, seen_again = audit.record, _repeated(audit)
        on_training_batch, self._on_training_batch = self._on_training_batch, set()
        judged: set[Site] = set()
        for call in audit.calls:
            if call.site in judged or call.site in self._training_sites or not call.steps:
                continue
            judged.add(call.site)
            steps = [record.steps[n] for n in call.steps]
            active = [x for x in steps if _depends_on_mode(x, if_active=True)]
            if not (active and _in_training_mode(steps[0])):
                continue
            after = _descendants(record, active)
            if any(x.op in ("backward", "grad") for x in after):
                self._training_sites.add(call.site)
                continue
            self.loop.checked.add(WRONG_MODE.code)
            # Before any update, a call with gradients may be one whose backward is yet to come.
            if call.site in seen_again or (call.trains and not self._training_sites):
                continue
            score = _score(after, of_a_part=call in on_training_batch)
            if score is not None:
                self._report(call, active, score, audit.iteration)

    def _report(self, call: Call, active: list[Step], score: Step, iteration: int) -> None:
        norms = [x for x in active if x.op == "batch_norm"]
        effects = ["dropout is active"] * (len(norms) < len(active))
        effects += ["batch norms use, and learn, the validation batch's statistics"] * bool(norms)
        layers = quoted(filter(None, _layers(active)))
        violation = WRONG_MODE(
            f"The model is validated in training mode, so {' and '.join(effects)}"
            f"{f' ({layers})' * bool(layers)}.",
            hint="Call `model.eval()` before validating, and `model.train()` afterwards.",
        )
        cause = f"Its result is scored by `{score.op}` ({place(score.site)}), and trains nothing."
        place_of = {"op": active[0].op, "module": active[0].module}
        self.loop.report(violation, call.site, iteration, **place_of, cause=cause, key="train")


def _depends_on_mode(step: Step, if_active: bool) -> bool:
    if step.op in DROPOUTS:
        is_active = step.argument(2, "training", step.kwargs.get("train"))
        rate = step.argument(1, "p", 0)
    elif step.op == "batch_norm":  # without running statistics both modes are the same
        is_active = step.argument(5, "training")
        rate = step.argument(1, "running_mean") is not None
    elif step.op == "multi_head_attention_forward":
        is_active, rate = step.argument(13, "training"), step.argument(10, "dropout_p")
    else:
        is_active, rate = True, step.op == "scaled_dot_product_attention"
        rate = rate and step.argument(4, "dropout_p")
    return bool(rate) and (bool(is_active) or not if_active)


def _in_training_mode(step: Step) -> bool:
    return step.call is not None and step.call.stack()[0].training


def _layers(steps: Iterable[Step]) -> dict[str, None]:
    return dict.fromkeys(step.module for step in steps)


def _descendants(record: Record, steps: list[Step]) -> list[Step]:
    reached = {step.index for step in steps}
    for step in record.steps[steps[0].index :]:
        # A norm's running statistics lead from one call to the next, and carry no result.
        sources = [step.operands[0].step] if step.op == "batch_norm" else step.sources
        if not reached.isdisjoint(sources):
            reached.add(step.index)
    return [record.steps[index] for index in sorted(reached)]


def _repeated(audit: Audit) -> set[Site]:
    """The lines that call a model twice on one input, which is sampling."""
    seen: set[object] = set()
    repeated = set()
    for call in (x for x in audit.calls if x.steps):
        first = audit.record.steps[call.steps[0]]
        marks = [first.outputs[0].stats] if first.outputs and first.outputs[0].stats else []
        for mark in (*marks, *first.operands[:1]):
            if (call.site, mark) in seen and getattr(mark, "origin", "") != "parameter":
                repeated.add(call.site)
            seen.add((call.site, mark))
    return repeated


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
        targets = [x for x in step.operands[:2] if x.step not in reached and x.numel > 1]
        # Real and fake, as a GAN has them, are no labels of data.
        is_data = any(not (x.stats and x.stats.min == x.stats.max) for x in targets)
        if compares and is_data and (has_part or not of_a_part):
            return step
    return None


def _is_an_error(step: Step, after: list[Step]) -> bool:
    """Whether it is a difference whose size goes on to be averaged."""
    if step.op != "sub":
        return False
    sizes = {x.index for x in after if x.op in _MAGNITUDES and step.index in x.sources}
    return any(x.op in ("mean", "sum") and not sizes.isdisjoint(x.sources) for x in after)
