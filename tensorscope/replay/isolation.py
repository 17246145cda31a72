"""Runs the user's model for Tensorscope's own purposes, and leaves everything as it was found."""

import functools
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any, Literal, NoReturn, Self

import torch

from tensorscope.errors import Refused, ReplayError
from tensorscope.record.steps import ModuleCall
from tensorscope.replay.containers import Change, restore, swap
from tensorscope.replay.object_kinds import Kind
from tensorscope.replay.saved_tensors import Saved
from tensorscope.replay.snapshot import CallSnapshot
from tensorscope.replay.state import FOR_A_RERUN, Resource, State
from tensorscope.replay.tensor_store import COPY_LIMIT
from tensorscope.replay.writes import WriteLog
from tensorscope.torch_compat import cuda, internals, process_groups
from tensorscope.torch_compat.global_state import Modes, RngState
from tensorscope.torch_compat.nesting import Arguments
from tensorscope.torch_compat.undo import ExitThrough, UndoStack
from tensorscope.tracing.tracer import Tracer

# Why the model runs: the user asked for new runs, as of a probe; for an old one again, as for a
# value; or for neither, and a display, a watch or a finding wants it.
Purpose = Literal["experiment", "replay", "unasked"]


class Isolation(WriteLog):
    """Inside its `with` block the model may run, and when that ends nothing has changed.

    It is an observer: give it to every tracer of the block, so that it can protect each module as
    it is met. No collective starts. What cannot be put back is swapped for a stand-in that refuses
    to be used, as far as the purpose demands.

    Attributes:
        undo: Closes with the block. Patches and modes that have to last as long go here.
    """

    def __init__(self, purpose: Purpose = "experiment") -> None:
        self.undo = UndoStack()
        super().__init__(self.undo)
        self.purpose = purpose
        self._tensors: list[torch.Tensor] = []  # found, and not yet dealt with
        self._state = State(FOR_A_RERUN, functools.partial(_collect, self._tensors))
        self._room_for_backups = COPY_LIMIT
        self._swapped: list[tuple[Change, Change]] = []

    def __enter__(self) -> Self:
        self.undo.callback(self._translate_refusal)
        self.undo.callback(RngState.now().restore)
        self.undo.callback(Modes.now().set_flags)
        process_groups.stop_collectives(self.undo)
        cuda.wait()
        self.undo.callback(cuda.wait)  # it may have stopped on a stream of the model's own
        return self

    __exit__ = ExitThrough(lambda self: self.undo)

    @property
    def met(self) -> list[object]:
        """The modules, written tensors and generators so far, for a later block to `protect`."""
        return [*self._state.modules, *self.written, *self.generators]

    def protect(self, *roots: object) -> None:
        """Whatever these lead to will be put back, even if no traced op changes it."""
        self._protect(roots, backs_up=True)
        for tensor in (x for x in roots if isinstance(x, torch.Tensor)):  # weights too
            self.back_up(tensor)

    def restore(
        self,
        snapshot: CallSnapshot,
        made: Mapping[Any, torch.Tensor] | None = None,
        differentiable: bool = False,
    ) -> Arguments:
        """Put the model and the generators as the snapshot has them, and return fresh arguments.

        Args:
            snapshot: Of the call that is about to be made again, in its modes.
            made: The tensors that earlier calls of a replay gave, by their slots' `source`.
            differentiable: Whether the floating-point inputs are to require gradients.
        """
        made = made or {}
        with internals.no_torch_function():
            tensors = snapshot.tensors(made, differentiable)
            self._apply(snapshot, tensors)
            return snapshot.arguments(made, tensors)

    def show_the_present(self, undo: UndoStack) -> None:
        """Until `undo` closes, whatever `restore` has set back and the calls have left alone is
        as the user has it now."""
        for present, past in reversed(self._swapped):
            if past.is_undone():
                undo.callback(past.undo)
                present.undo()

    def restore_state(self, snapshot: CallSnapshot) -> None:
        """As much of `restore` as can be had, for running the modules with no tracer."""
        with internals.no_torch_function(), suppress(ReplayError):
            self._apply(snapshot, snapshot.tensors(dict.fromkeys(x.source for x in snapshot.slots)))  # type: ignore[arg-type]

    def hide_gradients(self) -> None:
        """With no tracer to see it coming, a backward pass would add to them in place."""
        for parameter in self._state.parameters:
            if parameter.is_leaf:
                parameter.grad = None

    def before_call(
        self, tracer: Tracer, call: ModuleCall, target: Callable[..., Any], arguments: Arguments
    ) -> Arguments:
        if target not in self._state:
            self._protect([target], backs_up=True)
        if call.parent is not None and not call.parent.kind:  # a function may hand on a KV cache
            self._protect([*arguments[0], *arguments[1].values()], backs_up=False)
        return arguments

    def _apply(self, snapshot: CallSnapshot, tensors: Mapping[Saved, torch.Tensor]) -> None:
        self.ignore(tensor for saved, tensor in tensors.items() if saved.is_copy)
        if (state := snapshot.state) is not None:
            swapped = {x.layout.storage for x in tensors if x.layout is not None}
            self._protect([snapshot.target, *state.modules], backs_up=True, swapped=swapped)
            # The snapshot may have containers that the model has let go of since.
            held = [container for container, _ in (*state.saved, *state.lengths)]
            self._protect(held, backs_up=False, as_containers=True)
        self._swapped += snapshot.apply(tensors)
        if state is not None:
            if self.purpose == "unasked":
                _forbid([*self._state.resources, *state.resources])
            elif self.purpose == "replay":  # with other values it would be refused in any case
                _forbid(x for x in state.resources if x.kind is Kind.ITERATOR)

    def _protect(
        self,
        roots: Iterable[object],
        backs_up: bool,
        as_containers: bool = False,
        swapped: Container[int] = (),
    ) -> None:
        """`swapped` has the storages that the run will get copies of."""
        state, undo = self._state, self.undo
        parts: list[list[Any]]
        parts = [state.modules, state.saved, state.empty, state.parameters, state.resources]
        known = [len(part) for part in parts]
        with internals.no_torch_function():
            (state.include_containers if as_containers else state.include)(*roots)
            modules, saved, empty, parameters, resources = (
                part[count:] for part, count in zip(parts, known, strict=True)
            )
            tensors = self._tensors.copy()
            self._tensors.clear()
            process_groups.require_standalone(modules)
            if saved or empty:
                undo.callback(_restore_containers, saved, empty)
            self._protect_parameters(parameters)
            self.watch(tensors)
            if backs_up:
                self._back_up_early(x for x in tensors if internals.storage_key(x) not in swapped)
        process_groups.bypass_ddp(modules, undo)
        _forbid(resources if self.purpose == "unasked" else ())

    def _back_up_early(self, tensors: Iterable[torch.Tensor]) -> None:
        """A custom kernel or compiled code writes to its buffers unseen."""
        for tensor in tensors:
            size = 0 if tensor.is_nested else tensor.numel() * tensor.element_size()
            if 0 < size <= self._room_for_backups:
                self._room_for_backups -= size
                self.back_up(tensor)

    def _protect_parameters(self, parameters: Sequence[torch.Tensor]) -> None:
        before = [(x, x.grad, x.requires_grad) for x in parameters if x.is_leaf]
        if before:
            self.undo.callback(_restore_parameters, before, internals.next_hook_id())
            self.watch(gradient for _, gradient, _ in before if gradient is not None)

    def _translate_refusal(self) -> None:
        if isinstance(self.undo.error, Refused):
            raise ReplayError(str(self.undo.error)) from None


def _forbid(resources: Iterable[Resource]) -> None:
    for container, key, member, _ in resources:
        if container is not None:
            swap(container, key, member, _Forbidden(member, key))


class _Forbidden:
    """Stands where an iterator or a file was. Any use of it ends the run."""

    def __init__(self, member: object, key: object) -> None:
        name = f" `{key}`" if isinstance(key, str) else ""
        self._reason = (
            f"The model uses the {type(member).__name__}{name}, which cannot be put back as it "
            "was, so it was not run again."
        )

    def _refuse(self, *args: object, **kwargs: object) -> NoReturn:
        raise Refused(self._reason)

    __getattr__ = __call__ = __iter__ = __next__ = __enter__ = __exit__ = _refuse
    __getitem__ = __setitem__ = __delitem__ = __contains__ = __len__ = _refuse

    def __bool__(self) -> bool:
        return True


def _collect(found: list[torch.Tensor], tensor: torch.Tensor, is_buffer: bool) -> torch.Tensor:
    found.append(tensor)
    return tensor


def _restore_containers(saved: Sequence[tuple[Any, Any]], empty: Sequence[Any]) -> None:
    with internals.no_torch_function():
        for container, held in saved:
            restore(container, held)
    for container in filter(None, empty):
        container.clear()


def _restore_parameters(
    before: Sequence[tuple[torch.Tensor, torch.Tensor | None, bool]], first_hook_id: int
) -> None:
    with internals.no_torch_function():
        for parameter, gradient, requires_grad in before:
            if parameter.grad is not gradient:
                parameter.grad = gradient
            if parameter.requires_grad != requires_grad:
                parameter.requires_grad = requires_grad
            for hooks in internals.tensor_hooks(parameter):
                for key in [key for key in hooks if key >= first_hook_id]:
                    del hooks[key]
