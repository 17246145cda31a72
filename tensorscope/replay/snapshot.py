"""All that one call started from, so that it can be made again."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, Self

import numpy as np
import torch
from torch import nn

from tensorscope.errors import ReplayError
from tensorscope.replay.containers import Change, changes, truncate
from tensorscope.replay.saved_tensors import Saved, all_restored
from tensorscope.replay.state import AT_A_CALL, Member, State, TupleOf
from tensorscope.replay.tensor_store import SavedArray, Slot, TensorStore
from tensorscope.replay.weights import WeightsChecksum
from tensorscope.torch_compat.cuda import current_stream
from tensorscope.torch_compat.global_state import Modes, RngState
from tensorscope.torch_compat.internals import (
    MODULE_HOOKS,
    next_hook_id,
    no_torch_function,
    own_buffers,
    unobserved,
)
from tensorscope.torch_compat.nesting import Arguments, mapped
from tensorscope.torch_compat.offloading import is_offloaded, moves_whole
from tensorscope.tracing.module_names import Names, joined

_HELD = (torch.Tensor, np.ndarray)


class CallSnapshot:
    """The modes, random state, arguments, buffers and attributes that one call started from.

    The weights are not copied. Their checksums tell whether they are still the same.

    Attributes:
        slots: One for each tensor among the arguments.
        state: What the target leads to; None for a lone op.
        members: The tensors of the state, in the order of the `Member`s that stand for them.
        obstacle: Why the call cannot be made again, if it cannot.
    """

    def __init__(
        self, target: Callable[..., Any], rng: RngState | None, modes: Modes | None = None
    ) -> None:
        self.target, self.rng = target, rng
        self.modes, self.stream = modes or Modes.now(), current_stream()
        self.slots: list[Slot] = []
        self.members: list[Saved] = []
        self.state: State | None = None
        self.obstacle = ""
        self.weights: list[WeightsChecksum] = []
        self._arguments: Any = None
        self._hook_ids = range(next_hook_id(), 0)  # of the hooks that the call itself registers

    @classmethod
    def take(
        cls,
        target: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: Mapping[str, Any],
        store: TensorStore | None = None,
        rng: RngState | None = None,
    ) -> Self:
        """The snapshot of a call that is about to be made. It never raises.

        Args:
            target: A module or a function.
            args: The call's positional arguments.
            kwargs: Its keyword arguments.
            store: Holds the tensors. Snapshots that share one share their copies.
            rng: The random state, if the caller has it already.
        """
        snapshot, store = cls(target, rng or RngState.now()), store or TensorStore()
        snapshot.hold_arguments((args, dict(kwargs)), store)
        snapshot.state = State(AT_A_CALL, functools.partial(_keep, snapshot.members, store))
        snapshot.include(target, *(snapshot._arguments or ()))
        return snapshot

    @property
    def modules(self) -> list[nn.Module]:
        modules = self.state.modules if self.state else []
        if isinstance(self.target, nn.Module) and self.target not in modules:
            return [self.target, *modules]
        return modules

    @property
    def parameters(self) -> list[torch.Tensor]:
        return self.state.parameters if self.state else []

    @property
    def held_arguments(self) -> Arguments:
        """The arguments with a `Slot` for each tensor; none if they could not be copied."""
        args, kwargs = self._arguments or ((), {})
        return tuple(args), kwargs

    def hold(self, arguments: Arguments, slots: list[Slot]) -> None:
        """Arguments in which these slots stand for the tensors already."""
        self._arguments, self.slots = arguments, slots

    def hold_arguments(
        self, arguments: Arguments, store: TensorStore, objects: bool = True
    ) -> None:
        """An object that refuses to be copied costs the replay, never the run."""
        held: dict[int, Slot | SavedArray] = {}

        def hold(item: Any) -> Slot | SavedArray:
            if id(item) not in held:  # attention treats `query is key` specially
                held[id(item)] = (
                    store.array(item) if isinstance(item, np.ndarray) else store.argument(item)
                )
            return held[id(item)]

        try:
            with no_torch_function(), unobserved():
                listed = list(arguments[0]), arguments[1]
                self._arguments = mapped(listed, _HELD, hold, objects, copy_all=True)
            self.slots = [x for x in held.values() if isinstance(x, Slot)]
        except Exception:
            self.obstacle = "The call's arguments could not be copied for a replay."

    def include(self, *roots: object) -> None:
        """Add a module that the call is about to use for the first time."""
        try:
            with no_torch_function(), unobserved():
                if self.state is not None:
                    self.state.include(*roots)
        except Exception as error:
            self.obstacle = f"The model's state could not be copied ({type(error).__name__})."

    def add_checksums(self) -> None:
        """For the parameters that have been included since the last time."""
        if new := self.parameters[sum(len(x.parameters) for x in self.weights) :]:
            self.weights.append(WeightsChecksum(new))

    def seal(self) -> None:
        """The call has ended."""
        self._hook_ids = range(self._hook_ids.start, next_hook_id())
        if self.state is not None:
            self.state.seal()

    def changed_weights(self, names: Names) -> str:
        """What has become of the weights since their checksums, if anything has."""
        for module, members, held in self.state.structure if self.state else ():
            now = dict(members.items())
            for key in (key for key, member in held.items() if now.get(key) is not member):
                owner: Any = self.target if module is None else module
                if not is_offloaded(held[key], now.get(key), owner, self.modules):
                    return f"{joined(names.of(owner).path, key)} was replaced"
        for checksum in self.weights:
            if (parameter := checksum.first_written()) is not None:
                return f"{names.locate(parameter, ())[1] or 'a parameter'} was written to"
        # A checksum holds for one device only.
        if not (all(x.is_current() for x in self.weights) or any(map(moves_whole, self.modules))):
            return "its weights were written to, as by a fused optimizer or through `.data`"
        return ""

    def saved_tensors(self) -> list[Saved]:
        """The inputs from outside the run, and the tensors of the state."""
        return [*(slot.saved for slot in self.slots if slot.saved is not None), *self.members]

    def member_name(self, member: Saved, names: Names) -> str:
        """The attribute that held this tensor, with its module's path if it is directly in one."""
        owners = {
            id(x): module for module in self.modules for x in (vars(module), own_buffers(module))
        }
        for container, held in self.state.saved if self.state else ():
            for key, item in held.items() if type(held) is dict else ():
                found: list[Member] = []
                _filled(self._contents_of(item), found.append)
                if any(self.members[x.position] is member for x in found):
                    owner = owners.get(id(container))
                    return joined("" if owner is None else names.of(owner).path, str(key))
        return ""

    def additions(self) -> list[tuple[Any, str]]:
        """The parameters, buffers and children that the modules have gained, as dict and key."""
        if self.state is None:
            return []
        known = [(x, held) for _, x, held in self.state.structure if type(x) is dict]
        known += [(members, {}) for members in filter(None, self.state.empty)]
        return [(members, key) for members, held in known for key in members if key not in held]

    def tensors(
        self, made: Mapping[Any, torch.Tensor], differentiable: bool = False
    ) -> dict[Saved, torch.Tensor]:
        """Fresh copies of the inputs and of the state's tensors, which may share their memory.

        Args:
            made: The tensors that earlier calls of the replay gave, by their slots' `source`. One
                under a slot itself takes the place of whatever that slot stands for.
            differentiable: Whether the floating-point inputs are to require gradients.
        """
        if self.obstacle:
            raise ReplayError(self.obstacle)
        missing = [
            slot.saved for slot in self.slots if slot.source not in made and slot not in made
        ]
        inputs = [saved for saved in missing if saved is not None]
        if len(inputs) < len(missing):
            raise ReplayError("An earlier call returned fewer tensors than it had in the run.")
        return all_restored([*inputs, *self.members], inputs if differentiable else ())

    def arguments(
        self, made: Mapping[Any, torch.Tensor], tensors: Mapping[Any, torch.Tensor]
    ) -> Arguments:
        """The arguments in fresh containers, so that a KV cache of the user's does not grow."""

        @functools.cache
        def fill(slot: Slot | SavedArray) -> Any:
            if isinstance(slot, SavedArray):
                return slot.restored()
            if slot in made:
                return made[slot]
            return made[slot.source] if slot.source in made else tensors[slot.saved]

        args, kwargs = mapped(self._arguments, (Slot, SavedArray), fill, copy_all=True)
        return tuple(args), kwargs

    def apply(self, tensors: Mapping[Saved, torch.Tensor]) -> list[tuple[Change, Change]]:
        """Write the state into the user's objects. Only an `Isolation` may, as it can undo that.

        Tensors are swapped for copies, not overwritten, so a pending backward is not disturbed.
        For each thing that it has changed, it returns the present and the past.
        """
        present: list[tuple[Change, Change]] = []
        if self.state is not None:
            for container, held in self.state.saved:
                past = _filled(held, lambda x: tensors[self.members[x.position]])
                for change in list(changes(container, past)):
                    present.append((change.inverse(), change))
                    change.undo()
            for container, length in self.state.lengths:
                truncate(container, length)
            for members, key in self.additions():
                del members[key]
            self._remove_own_hooks()
        if self.rng is not None:
            self.rng.restore()
        return present

    def _contents_of(self, item: Any) -> Any:
        """The saved contents of a container in the state. Any other item stands in a list."""
        saved = self.state.saved if self.state else ()
        return next((held for container, held in saved if container is item), [item])

    def _remove_own_hooks(self) -> None:
        """Many models install hooks on their first call, and set a flag that says so. Taking back
        the flag alone would have them installed twice."""
        for module in self.modules if self._hook_ids else ():
            for hooks in filter(None, map(vars(module).get, MODULE_HOOKS)):
                for key in [key for key in hooks if key in self._hook_ids]:
                    del hooks[key]


def _keep(
    members: list[Saved], store: TensorStore, tensor: torch.Tensor, is_buffer: bool
) -> Member:
    members.append(store.member(tensor, is_buffer))
    return Member(len(members) - 1)


def _filled(held: Any, fill: Callable[[Member], Any]) -> Any:
    """A container's saved contents, with `fill` applied to the tensors in it."""
    members = held.values() if type(held) is dict else held if type(held) is list else ()
    if {Member, TupleOf}.isdisjoint(map(type, members)):
        return held
    filled = [_filled_item(x, fill) for x in members]
    return dict(zip(held, filled, strict=True)) if type(held) is dict else filled


def _filled_item(item: Any, fill: Callable[[Member], Any]) -> Any:
    """A closure that called itself would hold the tensors until the collector ran."""
    if type(item) is TupleOf:
        return getattr(item.kind, "_make", item.kind)([_filled_item(x, fill) for x in item.members])
    return fill(item) if type(item) is Member else item
