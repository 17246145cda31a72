"""Training that goes on in eval mode."""

import weakref
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from tensorscope.checks.catalog import define
from tensorscope.record.op_traits import DROPOUTS, RECURRENT
from tensorscope.record.steps import Site, Step
from tensorscope.torch_compat import loop_patches
from tensorscope.torch_compat.undo import UndoStack
from tensorscope.tracing.source import place
from tensorscope.training.detectors.detector import Detector, Loop
from tensorscope.training.detectors.wording import quoted
from tensorscope.training.events import Audit, Call, Update

WRONG_MODE = define(
    "wrong-mode", "A model is trained in eval mode, or validated in training mode.", "warning"
)

_REPEATS = 3
_DROPOUT_LAYERS = (nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d, nn.AlphaDropout)


@dataclass
class _History:
    """How the loop has called one module.

    Attributes:
        training_sites: Where it has been called with gradients in training mode.
        layers: Those of its own that depend on the mode.
        validations: How many have followed an `eval()` since it was last in training mode.
        calls: How many with gradients it has had in `iteration`.
        most_calls: The same for its busiest iteration in training mode.
    """

    training_sites: set[Site] = field(default_factory=set)
    layers: dict[str, None] = field(default_factory=dict)
    eval_at: Site | None = None
    is_validated: bool = False  # since that `eval()`
    validations: int = 0
    updates: list[int] = field(default_factory=list)  # in eval mode since then
    iteration: int = -1
    calls: int = 0
    most_calls: int = 0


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
            # Under `model.forward(x)`, the loop calls each layer itself.
            if next(module.parameters(), None) is None and not _is_dropout(module):
                return
            history = self._histories[id(module)] = _History()
            weakref.finalize(module, self._histories.pop, id(module), None).atexit = False
        iteration = self.loop.iterations.number
        history.calls = history.calls * (history.iteration == iteration) + call.trains
        history.iteration = iteration
        if getattr(module, "training", False):
            history.is_validated, history.validations, history.updates = False, 0, []
            if call.trains:
                history.training_sites.add(call.site)
                history.most_calls = max(history.most_calls, history.calls)
        elif call.trains and (call.site in history.training_sites or not history.training_sites):
            # More calls than training ever made are a validation that shares its code.
            history.is_validated |= history.calls > history.most_calls > 0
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
                history.layers = _layers(x for x in steps if depends_on_mode(x, if_active=True))
            elif not history.training_sites:
                history.layers = _layers(x for x in steps if depends_on_mode(x, if_active=False))

    def before_update(self, update: Update) -> None:
        self.loop.checked.add(WRONG_MODE.code)
        if not self._suspects:
            return
        suspects, self._suspects = self._suspects, {}
        updated = update.norms.keys() & map(id, update.parameters)
        for key, (module, site) in suspects.items():
            history = self._histories[key]
            # One `eval()` before any training may be meant for good, as it is in PPO. So is that
            # of a part, if the loop goes on calling `train()` for the others.
            is_never_undone = history.validations > 1 and self.loop.train_called_in <= 0
            is_left_over = history.training_sites or is_never_undone
            is_trained = _is_dropout(module) or not updated.isdisjoint(map(id, module.parameters()))
            if not is_trained and history.iteration >= update.iteration:
                self._suspects[key] = module, site  # as a generator runs before the critic's step
            elif is_left_over and is_trained:
                history.updates = [*history.updates[: _REPEATS - 1], update.iteration]
                if len(history.updates) == _REPEATS and history.layers:
                    self._report(module, history, site)

    def model_changes(self) -> None:
        self._suspects = {}

    def _set_mode(self, original: Any, module: nn.Module, /, mode: bool = True) -> Any:
        if mode is not False:
            self.loop.train_called_in = self.loop.iterations.number
            return original(module, mode)
        outer = self._switching
        try:
            self._switching = outer or self.loop.here()
            if (history := self._histories.get(id(module))) is not None:
                history.eval_at, history.is_validated = self._switching, False
                if outer is None and (_is_dropout(module) or hasattr(module, "running_mean")):
                    history.layers = {}  # one layer is switched off on purpose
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


def depends_on_mode(step: Step, if_active: bool) -> bool:
    if step.op in DROPOUTS:
        is_active = step.argument(2, "training", step.kwargs.get("train"))
        rate = step.argument(1, "p", 0)
    elif step.op == "batch_norm":  # without running statistics both modes are the same
        is_active = step.argument(5, "training")
        rate = step.argument(1, "running_mean") is not None
    elif step.op in RECURRENT:  # a packed sequence is two arguments
        shift = isinstance(step.argument(3, "has_biases"), list | tuple)
        is_active = step.argument(6 + shift, "train")
        rate = step.argument(4 + shift, "num_layers") > 1 and step.argument(5 + shift, "dropout")
    elif step.op == "multi_head_attention_forward":
        is_active, rate = step.argument(13, "training"), step.argument(10, "dropout_p")
    else:
        is_active, rate = True, step.op == "scaled_dot_product_attention"
        rate = rate and step.argument(4, "dropout_p")
    return bool(rate) and (bool(is_active) or not if_active)


def _is_dropout(module: nn.Module) -> bool:
    return isinstance(module, _DROPOUT_LAYERS)


def _in_training_mode(step: Step) -> bool:
    return step.call is not None and step.call.stack()[0].training


def _layers(steps: Iterable[Step]) -> dict[str, None]:
    return dict.fromkeys(step.module for step in steps)
