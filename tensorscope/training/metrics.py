"""Keeps each iteration's numbers, and checks them when the optimizer is about to step."""

import math
import weakref
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch.amp.grad_scaler import GradScaler
from torch.optim import Optimizer

from tensorscope.record.steps import NOWHERE, Site, Statistics
from tensorscope.torch_compat.internals import local_part, no_torch_function, unobserved
from tensorscope.tracing.statistics import PendingStatistics, summarise
from tensorscope.training.history import MetricsHistory
from tensorscope.training.incidents import Incident, bad_gradients, bad_loss
from tensorscope.training.loop_hooks import LoopHooks
from tensorscope.training.measurements import HostTransfer, exact_norm, gradient_norms, total
from tensorscope.training.module_registry import ModuleRegistry, layer_of
from tensorscope.training.replay_log import LogEntry, bytes_held

MAX_HELD = 1 << 30  # bytes of batches in one iteration; past it the earliest cannot be replayed
MAX_PASSES = 1024  # with no step after them; then they are checked as they are
# A GradScaler cures an overflow by skipping and scaling down. These show that it cannot.
MAX_BAD_LOSSES = 3  # iterations in a row with a non-finite loss
MIN_SCALE = 2.0**-10


@dataclass
class _BackwardCall:
    """One call of `backward`."""

    loss: torch.Tensor
    entry: LogEntry | None
    site: Site
    size: int
    is_scaled: bool


class LoopMetrics:
    """Measures each iteration's loss and gradients, and makes an `Incident` of a bad one.

    Attributes:
        iteration: The one that is running.
        steps: How many iterations have ended in an optimizer's step.
        skipped: How many of those a GradScaler skipped.
    """

    def __init__(self, modules: ModuleRegistry, hooks: LoopHooks) -> None:
        self.history = MetricsHistory()
        self.iteration = 0
        self.steps = self.skipped = 0
        self._modules, self._hooks = modules, hooks
        self._passes: list[_BackwardCall] = []
        self._reached: dict[torch.Tensor, None] = {}  # the parameters of the modules behind them
        self._bad_losses = 0  # in a row
        self._broken_expectations: set[object] = set()
        # Of the iteration that ended last, since other optimizers may yet step in it. Tensors are
        # known by id, so that a model which the loop has dropped is not held.
        self._optimizers: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._norms: dict[int, float] = {}
        self._applied: dict[int, float] = {}
        self._was_skipped = False
        self._known_optimizers: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._initial: dict[int, PendingStatistics | None] = {}  # of each weight, before any step
        self._layers: dict[str, list[int]] = {}
        self._grouped: set[int | str] = set()  # the parameters and points that `_layers` covers

    @property
    def is_full(self) -> bool:
        return len(self._passes) >= MAX_PASSES

    def backward(
        self, loss: torch.Tensor, entry: LogEntry | None, site: Site, is_scaled: bool
    ) -> None:
        ancestry = entry.ancestry() if entry else []
        for snapshot in filter(None, (x.snapshot for x in ancestry)):
            self._reached |= dict.fromkeys(x for x in snapshot.parameters if x.is_leaf)
        self._passes.append(_BackwardCall(loss, entry, site, bytes_held(ancestry), is_scaled))
        excess = sum(x.size for x in self._passes) - MAX_HELD
        for earlier in self._passes[:-1] if excess > 0 else ():
            if excess > 0:
                excess, earlier.entry, earlier.size = excess - earlier.size, None, 0

    def step(self, optimizer: Optimizer, scaler: GradScaler | None, again: bool) -> list[Incident]:
        """Check the gradients that an optimizer is about to use, and write the iteration's row.

        `again` is for a further evaluation of one step's closure, which is checked but gets no
        row. A second optimizer after the same backward pass shares the first one's row.
        """
        own = [x for group in optimizer.param_groups for x in group["params"]]
        continues = bool(self._optimizers) and optimizer not in self._optimizers
        continues = continues and not self._passes
        if not (again or continues):
            self.iteration += 1
            self.steps += 1
            self._optimizers, self._applied, self._was_skipped = weakref.WeakSet(), {}, False
        if not continues:
            self._norms = {}
        self._optimizers.add(optimizer)
        if optimizer not in self._known_optimizers:  # its parameters may have the ids of dead ones
            self._known_optimizers.add(optimizer)
            self._initial |= {id(x): _summary(x) for x in own if id(x) not in self._initial}
            self._grouped = {x for x in self._grouped if isinstance(x, str)}
        # Another optimizer's gradients are checked now, while the weights allow a replay. Under a
        # scaler they would still be scaled.
        checked = dict.fromkeys(own) | ({} if scaler else self._reached)
        unread = [x for x in checked if id(x) not in self._norms]
        # A fused optimizer is handed the scale, and divides by it itself.
        scale = getattr(optimizer, "grad_scale", None) if scaler else None
        losses, points, incidents = self._read(unread, scale)
        for parameter in () if scaler else unread:
            if self._norms.get(id(parameter)) == math.inf and parameter.grad is not None:
                self._norms[id(parameter)] = exact_norm(parameter.grad)
        bad = [x for x in unread if not math.isfinite(self._norms.get(id(x), 0))]
        if not again:
            self._applied |= {id(x): self._norms[id(x)] for x in own if id(x) in self._norms}
            self._modules.note_gradients(self._applied)
            self._write(losses, points, skipped=bool(scaler and bad))
        if losses:
            self._bad_losses = 0 if all(map(math.isfinite, losses)) else self._bad_losses + 1
        if scaler is None or self._skipping_has_failed(scaler, bool(bad)):
            incidents += self._failure(self.iteration - 1, losses, bad, points, scaler is not None)
        self.close()
        return incidents

    def check_remaining(self) -> list[Incident]:
        """Check the losses that no step has followed."""
        self.iteration += bool(self._passes)
        losses, points, incidents = self._read([], None)
        if losses:
            self._optimizers, self._applied, self._was_skipped = weakref.WeakSet(), {}, False
            self._write(losses, points, skipped=False)
        if not any(x.is_scaled for x in self._passes):
            incidents += self._failure(self.iteration - 1, losses, [], points, scaled=False)
        self.close()
        return incidents

    def spoiled_weights(self) -> list[str]:
        """The weights of the last step that have gained a NaN or inf. It waits for the device."""
        pairs = {
            name: (before, now)
            for name, x in self._modules.names.parameters()
            if id(x) in self._applied
            and (before := self._initial.get(id(x)))
            and (now := _summary(x))
        }
        transfer = HostTransfer(part for pair in pairs.values() for x in pair for part in x.parts)
        counts = {
            name: [stats.nan + stats.inf for stats in (transfer.statistics([x]) for x in pair)]
            for name, pair in pairs.items()
        }
        return [name for name, (before, now) in counts.items() if now > before]

    def close(self) -> None:
        self._passes, self._reached = [], {}

    def _read(
        self, parameters: Iterable[torch.Tensor], scale: torch.Tensor | None
    ) -> tuple[list[float], dict[str, Statistics], list[Incident]]:
        norms, losses = gradient_norms(parameters), [x.loss for x in self._passes]
        transfer = HostTransfer([*norms.values(), *losses, scale, *self._hooks.readings()])
        divisor = 1.0 if scale is None else transfer.number(scale)
        for parameter, reading in norms.items():
            self._norms[id(parameter)] = transfer.number(reading) / divisor if divisor else math.nan
        points, broken = self._hooks.take(transfer)
        suspects, labels = self._suspects(range(len(losses)))
        incidents = [
            Incident(max(self.iteration - 1, 0), "expectation", suspects, text, labels=labels)
            for key, text in broken.items()
            if key not in self._broken_expectations
        ]
        self._broken_expectations.update(broken)
        return list(map(transfer.number, losses)), points, incidents

    def _skipping_has_failed(self, scaler: GradScaler, skipped: bool) -> bool:
        return skipped and (self._bad_losses >= MAX_BAD_LOSSES or scaler.get_scale() < MIN_SCALE)

    def _failure(
        self,
        iteration: int,
        losses: Sequence[float],
        bad: Sequence[torch.Tensor],
        points: Mapping[str, Statistics],
        scaled: bool,
    ) -> list[Incident]:
        first = next((n for n, loss in enumerate(losses) if not math.isfinite(loss)), None)
        if first is not None:
            point = next((name for name, stats in points.items() if stats.nan), "")
            text, found = bad_loss(losses[first], self._passes[first].site, point)
            kind, (suspects, labels) = "loss", self._suspects([first])
        elif bad:
            names = {id(x): name for name, x in self._modules.names.parameters()}
            known = [names.get(id(x), f"a tensor of shape {tuple(x.shape)}") for x in bad]
            text, found = bad_gradients(known, self._passes[-1].site if self._passes else NOWHERE)
            kind, (suspects, labels) = "gradient", self._suspects(range(len(losses)))
        else:
            return []
        text += " Skipping steps and lowering the scale has not cured it." * scaled
        return [Incident(iteration, kind, suspects, text, found, labels=labels)]

    def _suspects(self, numbers: Sequence[int]) -> tuple[list[LogEntry | None], list[str]]:
        count = len(self._passes)
        labels = [f"backward pass {n + 1} of {count}" for n in numbers] if count > 1 else []
        return [self._passes[n].entry for n in numbers], labels

    def _write(
        self, losses: Sequence[float], points: Mapping[str, Statistics], skipped: bool
    ) -> None:
        self.skipped += skipped and not self._was_skipped
        self._was_skipped |= skipped
        row = {"loss": sum(losses)} if losses else {}
        row["skipped"] = self._was_skipped
        for point, stats in points.items():
            row |= {f"{point}/{name}": x for name, x in zip(stats._fields, stats, strict=True)}
        if self._applied:
            row["grad_norm"] = total(list(self._applied.values()))
            if not self._grouped.issuperset([*self._applied, *points]):
                self._regroup(points)
            for layer, members in self._layers.items():
                if norms := [self._applied[x] for x in members if x in self._applied]:
                    row[f"{layer}/grad_norm"] = total(norms)
        self.history.put(self.iteration - 1, row)

    def _regroup(self, points: Iterable[str]) -> None:
        """Find the parameters of each block of the model, and of each hooked module."""
        self._grouped.update(self._applied, points)
        self._layers = {}
        for name, parameter in self._modules.names.parameters():
            owners = (name[:end] for end, letter in enumerate(name) if letter == ".")
            for layer in dict.fromkeys(
                [layer_of(name), *(x for x in owners if x in self._grouped)]
            ):
                self._layers.setdefault(layer, []).append(id(parameter))


def _summary(weight: torch.Tensor) -> PendingStatistics | None:
    with no_torch_function(), unobserved():
        return summarise(local_part(weight))
