"""Notes what it would take to compute a loss again: the module calls and ops that led to it.

An entry hangs on the autograd nodes of its outputs. So it lives as long as their graph, a call that
is never differentiated costs nothing once its result is gone, and no activation is held.
"""

import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import nn

from tensorscope.record.steps import Site
from tensorscope.replay.snapshot import ModuleState, Saved
from tensorscope.replay.tape import RANDOM_OPS
from tensorscope.torch_compat.global_state import Modes, RngState
from tensorscope.torch_compat.internals import (
    autograd_number,
    next_autograd_number,
    no_torch_function,
    own_parameters,
    unobserved,
    version,
    view_base,
)
from tensorscope.torch_compat.nesting import mapped, tensors_in
from tensorscope.tracing.observer import Arguments
from tensorscope.tracing.ops import identify

_KEY = "tensorscope"
_LARGEST_COPY = 32 << 20  # bytes; a larger tensor is held as it is, and watched for changes
_STEPS_KEPT = 4  # a GAN differentiates its generator's output after the discriminator's step
_SCALARS = {bool, int, float, str, type(None)}


@dataclass(eq=False)
class Recipe:
    """How to make one call again."""

    target: Callable[..., Any]
    modes: Modes
    arguments: Any = None  # with a `Slot` for each tensor
    needs: list["Entry"] = field(default_factory=list)
    rng: RngState | None = None
    state: ModuleState | None = None
    attributes: list[tuple[nn.Module, dict[str, Any]]] = field(default_factory=list)
    parameters: list[nn.Parameter] = field(default_factory=list)
    writes: int = 0  # to those parameters, by the end of the call
    size: int = 0  # bytes held

    @property
    def is_stale(self) -> bool:
        return sum(map(version, self.parameters)) != self.writes


@dataclass(eq=False)
class Entry:
    number: int
    step: int  # how many times an optimizer had stepped
    site: Site
    recipe: Recipe | None  # None once it has lapsed
    nodes: range  # the numbers of the autograd nodes that it made

    def ancestry(self) -> list["Entry"]:
        """All that it needs and then itself, in the order in which they ran."""
        found, pending = {self}, [self]
        while pending:
            recipe = pending.pop().recipe
            new = set(recipe.needs if recipe else ()) - found
            found |= new
            pending += new
        return sorted(found, key=lambda entry: entry.number)


class Output(NamedTuple):
    entry: Entry
    position: int  # among `outputs_of`


class Inner(NamedTuple):
    """A tensor that left a call by another way, as an auxiliary loss in an attribute does."""

    entry: Entry
    offset: int  # of its autograd node, from the call's first
    node: str
    position: int  # among that node's outputs


class Slot:
    """Stands for a tensor. It has a source, or a saved value, or both in case the source fails."""

    __slots__ = ("saved", "source", "unseen")

    def __init__(
        self, source: Output | Inner | None, saved: Saved | None, unseen: str = ""
    ) -> None:
        self.source, self.saved = source, saved
        self.unseen = unseen  # the autograd node that made it, if no entry has it as an output


class ReplayLog:
    def __init__(self) -> None:
        self._entries: weakref.WeakSet[Entry] = weakref.WeakSet()
        self._calls: weakref.WeakSet[Entry] = weakref.WeakSet()
        self._count = self._steps = 0
        self._rng: RngState | None = None

    def begin(self, target: Callable[..., Any], arguments: Arguments, site: Site) -> Entry:
        """Before the call. If it cannot be noted, that costs the replay and never the loop."""
        recipe: Recipe | None
        modes = Modes.now()  # out here, since `unobserved` switches autocast off
        try:
            with no_torch_function(), unobserved():
                recipe = self._recipe(target, arguments, modes)
        except Exception:
            recipe = None
        self._count += 1
        first = next_autograd_number()
        entry = Entry(self._count, self._steps, site, recipe, range(first, first))
        self._entries.add(entry)
        return entry

    def end(self, entry: Entry, arguments: Arguments, result: Any) -> None:
        entry.nodes = range(entry.nodes.start, next_autograd_number())
        if (recipe := entry.recipe) is None:
            return
        if recipe.state is not None:
            self._calls.add(entry)
            recipe.writes = sum(map(version, recipe.parameters))
        # Asking for `grad_fn` raises for a view that autograd has given up on.
        with no_torch_function(), suppress(RuntimeError):
            for position, tensor in enumerate(outputs_of(recipe.target, arguments, result)):
                if (node := tensor.grad_fn) is not None:
                    made = _tags(node).setdefault(_KEY, {})
                    made.setdefault(tensor.output_nr, Output(entry, position))

    def latest(self) -> Entry | None:
        """The last entry since a step whose result is still in use."""
        current = (entry for entry in self._entries if entry.step == self._steps)
        return max(current, key=lambda entry: entry.number, default=None)

    def stepped(self) -> None:
        self._steps += 1
        self.lapse(x for x in self._entries if x.step < self._steps - _STEPS_KEPT)

    def lapse(self, entries: Iterable[Entry] | None = None) -> None:
        """Let go of what these hold, or all. The user may keep a graph alive for ever."""
        for entry in list(self._entries if entries is None else entries):
            entry.recipe = None
            self._entries.discard(entry)
            self._calls.discard(entry)

    def _recipe(self, target: Callable[..., Any], arguments: Arguments, modes: Modes) -> Recipe:
        recipe, is_module = Recipe(target, modes), isinstance(target, nn.Module)
        slots: dict[int, Slot] = {}

        def slot(tensor: torch.Tensor) -> Slot:
            if id(tensor) not in slots:  # attention treats `query is key` specially
                slots[id(tensor)] = self._slot(recipe, tensor)
            return slots[id(tensor)]

        recipe.arguments = mapped(arguments, torch.Tensor, slot, objects=is_module, copy_all=True)
        if is_module or RANDOM_OPS.search(identify(target).name):
            recipe.rng = self._rng = RngState.now(self._rng)
        if isinstance(target, nn.Module):
            recipe.state = ModuleState()
            recipe.state.include(target, lambda buffer: _saved(recipe, buffer))
            for module, _ in recipe.state.modules.values():
                recipe.attributes.append((module, _plain_attributes(module)))
                recipe.parameters += (x for x in own_parameters(module).values() if x is not None)
            recipe.writes = sum(map(version, recipe.parameters))
        return recipe

    def _slot(self, recipe: Recipe, tensor: torch.Tensor) -> Slot:
        if (node := tensor.grad_fn) is None:
            return Slot(None, _saved(recipe, tensor))
        output: Output | None = _tags(node).get(_KEY, {}).get(tensor.output_nr)
        if output is not None and output.entry.recipe is not None:
            recipe.needs.append(output.entry)
            return Slot(output, None)
        number, inner = autograd_number(node), None
        if call := next((entry for entry in self._calls if number in entry.nodes), None):
            inner = Inner(call, number - call.nodes.start, node.name(), tensor.output_nr)
        recipe.needs += [call] if call else _entries_behind(node)
        return Slot(inner, _saved(recipe, tensor.detach()), node.name())


def outputs_of(target: Callable[..., Any], arguments: Arguments, result: Any) -> list[torch.Tensor]:
    """What a call returned, what an op wrote to, and the tensors that those are views of."""
    if isinstance(target, nn.Module):
        return [tensor for _, tensor in tensors_in(result)]
    written = identify(target).written(*arguments)
    bases = [base for base in map(view_base, written) if base is not None]
    return [*(tensor for _, tensor in tensors_in(result, objects=False)), *written, *bases]


def is_differentiated(arguments: Arguments, parameters: Iterable[torch.Tensor] = ()) -> bool:
    return torch.is_grad_enabled() and (
        any(x.requires_grad for x in parameters)
        or any(x.requires_grad for _, x in tensors_in(arguments, objects=False))
    )


def held_by(entries: Sequence[Entry]) -> int:
    return sum(entry.recipe.size for entry in entries if entry.recipe)


def _saved(recipe: Recipe, tensor: torch.Tensor) -> Saved:
    """What is being trained is not copied: a gradient has to reach the tensor itself."""
    label = "A tensor that the iteration read"
    if tensor.requires_grad:
        return Saved(tensor, label, copy=False)
    size = tensor.numel() * tensor.element_size()
    recipe.size += size
    plain = type(tensor) is torch.Tensor and tensor.layout is torch.strided
    plain = plain and not (tensor.is_quantized or tensor.is_nested)
    return Saved(tensor, label, copy=plain and size <= _LARGEST_COPY)


def _plain_attributes(module: nn.Module) -> dict[str, Any]:
    """Counters, flags and carried state. A tensor with a graph would keep activations alive."""
    return {
        key: member
        for key, member in vars(module).items()
        if type(member) in _SCALARS or (type(member) is torch.Tensor and member.grad_fn is None)
    }


def _tags(node: Any) -> dict[str, dict[int, Output]]:
    tags: dict[str, dict[int, Output]] = node.metadata  # which torch's stub calls a method
    return tags


def _entries_behind(node: Any) -> Iterator[Entry]:
    """The nearest entries on the far side of nodes that were made out of sight."""
    seen, pending = {node}, [node]
    while pending:
        node = pending.pop()
        if made := _tags(node).get(_KEY):
            yield from (output.entry for output in made.values() if output.entry.recipe)
            continue
        new = {following for following, _ in node.next_functions if following is not None} - seen
        seen |= new
        pending += new
