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
from tensorscope.replay.state import AT_A_CALL, State, TupleOf
from tensorscope.replay.tensor_store import SavedArray, Slot, TensorStore
from tensorscope.replay.weights import WeightsChecksum
from tensorscope.torch_compat.cuda import current_stream
from tensorscope.torch_compat.global_state import Modes, RngState
from tensorscope.torch_compat.internals import (
    MODULE_HOOKS,
    next_hook_id,
    no_torch_function,
    unobserved,
)
from tensorscope.torch_compat.nesting import Arguments, mapped
from tensorscope.tracing.module_names import Names, joined

_HELD = (torch.Tensor, np.ndarray)


class CallSnapshot:
    """The modes, random state, arguments, buffers and attributes that one call started from.

    The weights are not copied. Their checksums tell whether they are still the same.

    Attributes:
        slots: One for each tensor among the arguments.
        state: What the target leads to; None for a lone op.
        obstacle: Why the call cannot be made again, if it cannot.
    """

    def __init__(self, target: Callable[..., Any], rng: RngState | None) -> None:
        self.target, self.rng = target, rng
        self.modes, self.stream = Modes.now(), current_stream()
        self.slots: list[Slot] = []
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
        snapshot.state = State(AT_A_CALL, store.member)
        snapshot.include(target, *(snapshot._arguments or ()))
        return snapshot

    @property
    def modules(self) -> list[nn.Module]:
        return self.state.modules if self.state else []

    @property
    def parameters(self) -> list[torch.Tensor]:
        return self.state.parameters if self.state else []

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
                return f"{joined(names.of(module).path, key)} was replaced"
        for checksum in self.weights:
            if (parameter := checksum.first_written()) is not None:
                return f"{names.locate(parameter, ())[1] or 'a parameter'} was written to"
        if not all(x.matches(WeightsChecksum(x.parameters)) for x in self.weights):
            return "its weights were written to, as by a fused optimizer or through `.data`"
        return ""

    def saved_tensors(self) -> list[Saved]:
        """The inputs from outside the run, and the tensors of the state."""
        return [*(slot.saved for slot in self.slots if slot.saved is not None), *self._members()]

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
            made: The tensors that earlier calls of the replay gave, by their slots' `source`.
            differentiable: Whether the floating-point inputs are to require gradients.
        """
        if self.obstacle:
            raise ReplayError(self.obstacle)
        missing = [slot.saved for slot in self.slots if slot.source not in made]
        inputs = [saved for saved in missing if saved is not None]
        if len(inputs) < len(missing):
            raise ReplayError("An earlier call returned fewer tensors than it had in the run.")
        return all_restored([*inputs, *self._members()], inputs if differentiable else ())

    def arguments(
        self, made: Mapping[Any, torch.Tensor], tensors: Mapping[Any, torch.Tensor]
    ) -> Arguments:
        """The arguments in fresh containers, so that a KV cache of the user's does not grow."""

        @functools.cache
        def fill(slot: Slot | SavedArray) -> Any:
            if isinstance(slot, SavedArray):
                return slot.restored()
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
                for change in list(changes(container, _filled(held, tensors.__getitem__))):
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

    def _members(self) -> list[Saved]:
        members: list[Saved] = []
        for _, held in self.state.saved if self.state else ():
            _filled(held, members.append)
        return members

    def _remove_own_hooks(self) -> None:
        """Many models install hooks on their first call, and set a flag that says so. Taking back
        the flag alone would have them installed twice."""
        for module in self.modules if self._hook_ids else ():
            for hooks in filter(None, map(vars(module).get, MODULE_HOOKS)):
                for key in [key for key in hooks if key in self._hook_ids]:
                    del hooks[key]


def _filled(held: Any, fill: Callable[[Saved], Any]) -> Any:
    """A container's saved contents, with `fill` applied to the tensors in it."""

    def member(item: Any) -> Any:
        if type(item) is TupleOf:
            return getattr(item.kind, "_make", item.kind)([member(x) for x in item.members])
        return fill(item) if type(item) is Saved else item

    members = held.values() if type(held) is dict else held if type(held) is list else ()
    if {Saved, TupleOf}.isdisjoint(map(type, members)):
        return held
    filled = map(member, members)
    return dict(zip(held, filled, strict=True)) if type(held) is dict else list(filled)
