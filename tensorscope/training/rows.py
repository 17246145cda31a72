"""Puts each iteration's numbers in the history, by layer and by optimizer."""

import itertools
import math
import weakref
from collections.abc import Iterable, Mapping, Sequence

from torch.optim import Optimizer

from tensorscope.record.steps import Statistics
from tensorscope.training.envelope import MISSING
from tensorscope.training.events import Update
from tensorscope.training.history import MetricsHistory
from tensorscope.training.measurements import total
from tensorscope.training.module_registry import ModuleRegistry, layer_of
from tensorscope.training.weight_samples import Movement

OWN_NORM = "optimizer_norm"  # of one optimizer's gradients, where there are several


class RowWriter:
    """Writes the rows of a history. The updates that share an iteration add to one row."""

    def __init__(self, modules: ModuleRegistry, history: MetricsHistory) -> None:
        self.history = history
        self._modules = modules
        self._applied: dict[int, float] = {}  # in the latest row
        self._unclipped: dict[int, float] = {}
        self._rate = -math.inf
        self._layers: dict[str, list[int]] = {}
        self._grouped: set[int | str] = set()  # the parameters and points that `_layers` covers
        self._series: weakref.WeakKeyDictionary[Optimizer, str] = weakref.WeakKeyDictionary()

    def write_losses(
        self, iteration: int, losses: Sequence[float], points: Mapping[str, Statistics]
    ) -> None:
        """For an iteration that has no update."""
        self.history.put(iteration, {"loss": sum(losses), **_statistics(points)})

    def write_update(
        self, update: Update, unclipped: Mapping[int, float], points: Mapping[str, Statistics]
    ) -> None:
        if not update.shares:
            self._applied, self._unclipped, self._rate = {}, {}, -math.inf
        if update.retracts:
            self.history.retract(update.iteration + 1)
        if update.optimizer is not None and update.optimizer not in self._series:
            self._series[update.optimizer] = self._name_of(update)
            # Its parameters may have the ids of dead ones.
            self._grouped = {x for x in self._grouped if isinstance(x, str)}
        own = {key: update.norms[key] for key in map(id, update.parameters) if key in update.norms}
        self._applied |= own
        self._unclipped |= {key: unclipped.get(key, x) for key, x in own.items()}
        row = _statistics(points)
        if update.passes:
            row["loss"] = sum(x.loss for x in update.passes)
        if update.skipped:
            row["skipped"] = True
        if update.optimizer is not None:
            row |= self._of_optimizer(update, self._series[update.optimizer], own)
        self.history.put(update.iteration, row | self._gradients(points))

    def narrow(self, update: Update) -> None:
        """An update by hand has ended, and it is known which parameters it wrote to."""
        if (written := set(map(id, update.parameters))) < self._applied.keys():
            before = self._gradients(())
            self._applied = {key: self._applied[key] for key in written}
            self._unclipped = {key: self._unclipped[key] for key in written}
            now = dict.fromkeys(before, MISSING) | self._gradients(())
            self.history.amend(update.iteration, now)

    def write_movement(self, update: Update, movement: Movement) -> None:
        ids = set(map(id, update.parameters))
        place = {key: n for n, key in enumerate(movement.ids) if key in ids}
        row, weights, changes = {}, movement.weights, movement.changes
        for layer, members in self._layers.items():
            if places := [place[x] for x in members if x in place]:
                size = sum([weights[n] for n in places])
                change = sum([changes[n] for n in places])
                ratio = math.sqrt(change / size) if size else change and math.inf
                row[f"{layer}/update_ratio"] = ratio
        self.history.amend(update.iteration, row)

    def _gradients(self, points: Iterable[str]) -> dict[str, float]:
        if not (applied := self._applied):
            return {}
        row = {"grad_norm": total(list(applied.values()))}
        row["unclipped_grad_norm"] = total(list(self._unclipped.values()))
        if not (self._grouped.issuperset(applied) and self._grouped.issuperset(points)):
            self._regroup(points)
        for layer, members in self._layers.items():
            if norms := [applied[x] for x in members if x in applied]:
                row[f"{layer}/grad_norm"] = total(norms)
        return row

    def _of_optimizer(
        self, update: Update, name: str, own: Mapping[int, float]
    ) -> dict[str, float]:
        row = (
            {f"{name}/{OWN_NORM}": total(list(own.values()))}
            if own and len(self._series) > 1
            else {}
        )
        if rates := [x for x in update.rates if not math.isnan(x)]:
            row[f"{name}/lr"] = max(rates)
            row["lr"] = self._rate = max(self._rate, *rates)
        if passes := update.passes:
            if len(passes) > 1:
                passes = [x for x in passes if x.parameter_ids.intersection(own) - x.cleared_ids]
            row[f"{name}/loss"] = sum(x.loss for x in passes or update.passes)
        return row

    def _name_of(self, update: Update) -> str:
        """The module that has all of an optimizer's parameters, or the few that do."""
        ids = set(map(id, update.parameters))
        known = list(self._modules.names.parameters())
        paths = [name.split(".") for name, x in known if id(x) in ids]
        if not paths:
            return type(update.optimizer).__name__
        levels = zip(*(x[:-1] or x for x in paths), strict=False)
        if common := [x[0] for x in itertools.takewhile(lambda x: len(set(x)) == 1, levels)]:
            return ".".join(common)
        parts = dict.fromkeys(x[0] for x in paths)
        return "model" if len(paths) == len(known) else "+".join(parts)

    def _regroup(self, points: Iterable[str]) -> None:
        """Find the parameters of each block of the model, and of each hooked module."""
        self._grouped = {x for x in self._grouped if isinstance(x, str)}
        self._grouped.update(self._applied, points)
        self._layers = {}
        for name, parameter in self._modules.names.parameters():
            self._grouped.add(id(parameter))
            owners = (name[:end] for end, letter in enumerate(name) if letter == ".")
            for layer in dict.fromkeys(
                [layer_of(name), *(x for x in owners if x in self._grouped)]
            ):
                self._layers.setdefault(layer, []).append(id(parameter))


def _statistics(points: Mapping[str, Statistics]) -> dict[str, float]:
    return {
        f"{point}/{name}": x
        for point, stats in points.items()
        for name, x in zip(stats._fields, stats, strict=True)
    }
