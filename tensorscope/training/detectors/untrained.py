"""Weights that get gradients, and that nothing updates."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from tensorscope.checks.catalog import Violation, define
from tensorscope.checks.located import finding
from tensorscope.checks.silent.producers import name_of
from tensorscope.record.findings import Cause, Finding
from tensorscope.record.notation import shape_text
from tensorscope.record.steps import NOWHERE, Site, Step
from tensorscope.torch_compat.internals import remove_registration_hook
from tensorscope.torch_compat.nesting import tensors_in
from tensorscope.torch_compat.undo import UndoStack
from tensorscope.tracing.source import place
from tensorscope.training.detectors.accumulation import DISCARDED
from tensorscope.training.detectors.detector import Detector, Loop
from tensorscope.training.detectors.stray_weights import Home, homes_of, left_out_of
from tensorscope.training.detectors.wording import capitalised, quoted, step_name
from tensorscope.training.events import Backward, Call, Update
from tensorscope.training.iterations import parameters_of
from tensorscope.training.measurements import HostTransfer, Reading, norms_of
from tensorscope.training.optimizer_registry import optimizers_holding

NOT_IN_OPTIMIZER = define(
    "not-in-optimizer", "A weight gets gradients, but nothing updates it.", "warning"
)

_REPEATS = 3
_MAX_ABSENCE = 8  # iterations for which a leaf is held without a further gradient
_MAX_MADE = 64
_MAX_SETTING = 4  # elements of a plain tensor that is no data, as the weights of a loss's terms
_MAX_TURN = 10  # iterations within which weights that take turns with others have had one


@dataclass
class _Suspect:
    """A leaf that has had gradients in `count` iterations, and no update."""

    leaf: torch.Tensor
    first: int
    latest: int
    count: int = 1
    norm: Reading | None = None  # of its weights, to notice an update that no event has shown
    use: Step | None = None
    name: str = ""  # as that step's line has it
    made_at: Site | None = None
    passed_at: Site = NOWHERE  # its latest backward pass


class Untrained(Detector):
    """Follows each leaf from its first gradient until something updates it.

    Weights that may yet have their turn, as a GAN's generator or a target network, are judged when
    the loop ends. A finding is withdrawn if an update does come.
    """

    checks = (NOT_IN_OPTIMIZER,)
    min_updates = _REPEATS
    reads_gradients = True

    def __init__(self, loop: Loop) -> None:
        super().__init__(loop)
        self._settled: set[int] = set()  # updated, or judged
        self._suspects: dict[int, _Suspect] = {}
        self._judged: dict[frozenset[int], Finding] = {}
        self._warned: set[frozenset[int]] = set()
        self._written: set[int] = set()  # of those, since the last update
        self._touched: set[int] = set()  # any parameters, since then
        self._passing: Counter[tuple[int, ...]] = Counter()  # by shape, those that came only once
        self._inputs: set[int] = set()  # of this iteration
        self._called: dict[int, nn.Module] = {}
        self._made_at: dict[int, Site] = {}  # the parameters that were registered in this iteration

    def start(self, undo: UndoStack) -> None:
        undo.callback(remove_registration_hook, self._registered)
        register_module_parameter_registration_hook(self._registered)

    def before_call(self, call: Call) -> None:
        if call.trains and (self._suspects or self.loop.audit is not None):
            self._called[id(call.module)] = call.module
            self.differentiated([x for _, x in tensors_in(call.arguments, objects=False)])

    def differentiated(self, inputs: Sequence[torch.Tensor]) -> None:
        self._inputs.update(id(x) for x in inputs if not isinstance(x, nn.Parameter))

    def after_backward(self, backward: Backward) -> None:
        iteration, settled = self.loop.iterations.number, self._settled
        new = [x for x in backward.leaves if id(x) not in settled and id(x) not in self._inputs]
        for leaf in new:
            suspect = self._suspects.setdefault(id(leaf), _Suspect(leaf, iteration, iteration))
            suspect.count += suspect.latest != iteration
            suspect.passed_at = backward.site
            suspect.latest, suspect.made_at = iteration, self._made_at.get(id(leaf))
        if new and iteration and (audit := self.loop.audit) is not None:
            values = {audit.tracer.flow.read(x): self._suspects[id(x)] for x in new}
            for step in reversed(audit.record.steps):
                for value in values.keys() & step.operands:
                    values[value].use = step
            for value, suspect in values.items():
                if not isinstance(suspect.leaf, nn.Parameter):
                    suspect.name = name_of(value, audit.record)

    def written(self, tensors: Sequence[torch.Tensor], by_update: bool) -> None:
        if self._warned and not by_update:
            self._touched.update(id(x) for x in tensors if isinstance(x, nn.Parameter))

    def written_by_hand(self, parameters: Sequence[torch.Tensor]) -> None:
        ids = set(map(id, parameters))
        if any(not ids.isdisjoint(x) for x in self._warned):
            self._written |= ids
        else:
            self._settle(ids)

    def before_update(self, update: Update) -> None:
        self.loop.checked.add(NOT_IN_OPTIMIZER.code)
        if self._warned:
            # Loading a checkpoint writes to the trained weights too, and takes no warning back.
            if self._touched.isdisjoint(map(id, update.parameters)):
                self._settle(self._written)
            self._written, self._touched = set(), set()
        if update.optimizer is not None and (self._suspects or self._judged):
            self._settle(set(map(id, update.parameters)))

    def after_update(self, update: Update) -> None:
        if self._suspects and update.unchecked:
            suspects = list(self._suspects.values())
            unmeasured = {id(x.leaf): x.leaf for x in suspects if x.count > 1 and x.norm is None}
            for key, norm in norms_of(unmeasured).items():
                self._suspects[key].norm = norm
            self._judge_recurring([x for x in suspects if x.count >= _REPEATS], update)
            self._judge_passing([x for x in suspects if x.count < _REPEATS], update)
        self._called, self._inputs, self._made_at = {}, set(), {}

    def model_changes(self) -> None:
        self._settled, self._called = set(), {}  # new weights may get the ids of dead ones

    def finish(self) -> None:
        for found in self._judged.values():
            if self.loop.iterations.number - (found.iteration or 0) >= _MAX_TURN:
                self.loop.findings.add(found, _key(found))
        self._suspects, self._called = {}, {}

    def _registered(self, module: nn.Module, name: str, parameter: nn.Parameter) -> None:
        if self.loop.iterations.updates and len(self._made_at) < _MAX_MADE:
            self._made_at[id(parameter)] = self.loop.here()

    def _settle(self, ids: set[int]) -> None:
        self._settled |= ids
        for key in ids & self._suspects.keys():
            del self._suspects[key]
        for judged in [x for x in self._judged if not ids.isdisjoint(x)]:
            found = self._judged.pop(judged)
            self._warned.discard(judged)
            self.loop.findings.withdraw(found.check, _key(found))

    def _judge_recurring(self, suspects: list[_Suspect], update: Update) -> None:
        if not suspects:
            return
        for suspect in suspects:
            self._settled.add(id(suspect.leaf))
            del self._suspects[id(suspect.leaf)]
        now = norms_of({id(x.leaf): x.leaf for x in suspects})
        called = list(self._called.values())

        def judge(transfer: HostTransfer) -> None:
            unchanged = [
                x
                for x in suspects
                if x.norm is not None
                and transfer.number(x.norm) == transfer.number(now[id(x.leaf)])
            ]
            self._report_unchanged(unchanged, update, called)

        self.loop.when_read([*now.values(), *(x.norm for x in suspects)], judge)

    def _report_unchanged(
        self, suspects: list[_Suspect], update: Update, called: list[nn.Module]
    ) -> None:
        modules = self.loop.modules.named_modules()
        homes = homes_of([x.leaf for x in suspects], modules)
        updated = set(map(id, update.parameters))
        trained = [m for _, m in modules if not updated.isdisjoint(map(id, m.parameters(False)))]
        # Style transfer and prompt tuning train what goes into a model, which stays as it is.
        trains_input = not trained and updated <= update.norms.keys()
        is_read = any(x.is_read for x in update.unchecked)
        groups: dict[object, list[tuple[_Suspect, Home]]] = {}
        order = {key: place for place, key in enumerate(homes)}
        for suspect in sorted(suspects, key=lambda x: order.get(id(x.leaf), 0)):
            home = homes.get(id(suspect.leaf))
            if home is None and isinstance(suspect.leaf, nn.Parameter):
                home = Home(f"a parameter of shape {shape_text(suspect.leaf.shape)}")
            elif home is None and suspect.name and suspect.leaf.numel() <= _MAX_SETTING:
                home = None if is_read or suspect.leaf.ndim > 1 else Home(f"`{suspect.name}`")
            elif home is not None and trains_input:
                home = None
            # A part in eval mode beside parts in training mode is meant to be frozen.
            if home is not None and not (home.in_eval and any(x.training for x in trained)):
                groups.setdefault((home.cause, home.site), []).append((suspect, home))
        for group in groups.values():
            self._report_group(group, update, called)

    def _report_group(
        self, group: list[tuple[_Suspect, Home]], update: Update, called: list[nn.Module]
    ) -> None:
        ids, home = frozenset(id(x.leaf) for x, _ in group), group[0][1]
        labels = list(dict.fromkeys(x.label for _, x in group))
        subject = quoted(labels) if home.path else capitalised(labels[0])
        gets = f"{subject} {'get' if home.path and len(labels) > 1 else 'gets'} gradients"
        them = "them" if len(group) > 1 else "it"
        site = self.loop.optimizers.site_of(update.optimizer, update.site)
        if holders := optimizers_holding(ids):
            cause = f"{step_name(holders[0])}, which has {them}, is never called."
            violation = DISCARDED(
                f"{gets}, but no step applies them.",
                hint="Step that optimizer too, or give the weights to the one that steps.",
            )
            site = self.loop.optimizers.site_of(holders[0], group[0][0].passed_at)
        else:
            cause, hint = home.cause, home.hint
            if not cause:
                cause, hint = left_out_of(update, site, self.loop.modules.names)
            violation = NOT_IN_OPTIMIZER(f"{gets}, but nothing updates {them}.", hint=hint)
        first = min(x.first for x, _ in group)
        found = _placed(violation, cause, home.site or site, home.path, first)
        found = self._judged.setdefault(ids, found)  # a move of the model has them judged again
        if not (holders or _is_a_twin(ids, called)):
            self._warned.add(ids)
            self.loop.findings.add(found, _key(found))

    def _judge_passing(self, suspects: list[_Suspect], update: Update) -> None:
        """A parameter that is made anew in each iteration has one gradient, and is never seen
        again. An input is too, and so are the clones of meta-learning, whose `.grad` is read."""
        gone = [x for x in suspects if x.latest < update.iteration]
        is_read = any(x.is_read for x in update.unchecked)
        named = set(self.loop.modules.parameter_names()) if gone else set()
        counted: dict[tuple[int, ...], _Suspect] = {}
        for suspect in gone:
            leaf = suspect.leaf
            if id(leaf) in named and update.iteration - suspect.latest < _MAX_ABSENCE:
                continue
            del self._suspects[id(leaf)]
            if isinstance(leaf, nn.Parameter) and id(leaf) not in named and not is_read:
                counted.setdefault(tuple(leaf.shape), suspect)
        current = {tuple(x.leaf.shape) for x in suspects if x.first == update.iteration}
        self._passing = Counter({x: self._passing[x] + 1 for x in counted if x in current})
        for shape in sorted(self._passing, key=len, reverse=True):  # a weight before its bias
            if self._passing[shape] == _REPEATS - 1:
                self._report_passing(counted[shape], update)

    def _report_passing(self, suspect: _Suspect, update: Update) -> None:
        use, shape = suspect.use, shape_text(suspect.leaf.shape)
        held = map(id, parameters_of(update.optimizer)) if update.optimizer else ()
        if id(suspect.leaf) in held:
            return
        resting = (x for _, x in self.loop.modules.names.parameters() if x.is_meta)
        if any(x.shape == suspect.leaf.shape for x in resting):
            self._report_offloaded(update)
            return
        violation = NOT_IN_OPTIMIZER(
            f"A parameter of shape {shape} gets a gradient, but nothing updates it.",
            hint="Make the layer or the parameter once, in `__init__`, before the optimizer. A "
            "weight that is computed from others stays a plain tensor, for `F.linear` and its kin.",
        )
        cause = "It is a new one in every iteration, so it is made as the model runs."
        site, module = (use.site, _caller_of(use)) if use else (update.passes[-1].site, "")
        if suspect.made_at is not None and (use is None or suspect.made_at.code is site.code):
            site = suspect.made_at
        elif suspect.made_at is not None:
            cause = f"It is a new one in every iteration, made at {place(suspect.made_at)}."
        found = _placed(violation, cause, site, module, max(update.iteration - _REPEATS + 1, 0))
        self.loop.findings.add(found, (site, "passing"))

    def _report_offloaded(self, update: Update) -> None:
        violation = NOT_IN_OPTIMIZER(
            "Offloaded weights get gradients, but nothing updates them.",
            hint="Keep the layers that you train on their device, and freeze the others.",
        )
        cause = "accelerate loads them anew for each call, and drops them with their gradients."
        first = max(update.iteration - _REPEATS + 1, 0)
        self.loop.findings.add(_placed(violation, cause, update.passes[-1].site, "", first), cause)


def _placed(violation: Violation, cause: str, site: Site, module: str, iteration: int) -> Finding:
    found = finding(violation, cause=Cause(cause))
    return replace(found, module=module, site=site, iteration=iteration)


def _key(found: Finding) -> object:
    """Further weights that the same line has left out are no new fault."""
    return found.site, found.cause.text


def _caller_of(step: Step) -> str:
    """The module whose code has the step's line."""
    calls = step.call.stack() if step.call else []
    return next((x.path for x in reversed(calls) if not x.builtin), "")


def _is_a_twin(ids: frozenset[int], called: list[nn.Module]) -> bool:
    """Whether they are the weights of a second network like another that the loop calls."""

    def build(module: nn.Module) -> object:
        return type(module), [x.shape for x in module.parameters()]

    own = [x for x in called if (mine := set(map(id, x.parameters()))) and mine <= ids]
    return any(build(x) == build(other) for x in own for other in called if other not in own)
