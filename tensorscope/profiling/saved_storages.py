"""Finds the storages that autograd keeps for the backward pass, and the step that saved each."""

import weakref
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch

from tensorscope.profiling.backward import is_reentrant
from tensorscope.record.steps import Record
from tensorscope.torch_compat import internals
from tensorscope.torch_compat.nesting import Arguments, main_tensors, tensors_in
from tensorscope.torch_compat.undo import UndoStack
from tensorscope.torch_compat.wrappers import inner_tensors
from tensorscope.tracing.nodes import autograd_graph, is_custom, step_finder


class SavedStorage(NamedTuple):
    """A storage, under the first step that needs it. `address` is 0 if it has been freed."""

    step: int | None
    address: int
    bytes: int


def storage_address(tensor: torch.Tensor) -> int:
    """As its allocator reports it. A meta tensor has none, so its storage's identity serves."""
    if tensor.is_meta or internals.is_wrapper_tensor(tensor):
        return internals.storage_key(tensor)
    return tensor.untyped_storage().data_ptr()


class _Packed:
    """A saved tensor with its step. It lives for as long as the node that saved it."""

    __slots__ = ("__weakref__", "index", "tensor")

    def __init__(self, tensor: torch.Tensor, index: int | None) -> None:
        self.tensor, self.index = tensor, index


class SavedStorages:
    """Collects what one forward pass saves for backward, by hooks and from the graph.

    Hooks see what the graph does not show, such as a checkpoint's inputs and what a write to a
    view saves. The graph shows what other hooks have packed, and a custom function's attributes.

    Attributes:
        index: The step that is running.
    """

    def __init__(self, parameters: Iterable[torch.Tensor]) -> None:
        self.index: int | None = 0
        self._parameters = {internals.storage_key(x) for y in parameters for x in _parts(y)}
        self._packed: list[weakref.ref[_Packed]] = []
        self._found: list[tuple[SavedStorage, weakref.ref[torch.UntypedStorage]]] = []
        self._counted: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        self._sizes = weakref.WeakKeyDictionary[torch.UntypedStorage, int]()
        self._has_ended = False

    def stand_for(self, copies: Arguments, originals: Arguments) -> None:
        """The copy of a slice has a smaller storage than autograd would keep of the slice."""
        pairs = zip(tensors_in(copies), tensors_in(originals), strict=False)
        for (_, copy), (_, original) in pairs:
            for ours, theirs in zip(_parts(copy), _parts(original), strict=False):
                self._sizes[ours.untyped_storage()] = theirs.untyped_storage().nbytes()

    def install(self, undo: UndoStack) -> None:
        """Hooks that are in force already stay so."""
        if internals.saved_tensor_hooks() is None:
            hooks = torch.autograd.graph.saved_tensors_hooks(self._pack, self._unpack)
            undo.callback(_remove, hooks)
            hooks.__enter__()

    def kept(self, output: Any, record: Record) -> list[SavedStorage]:
        """Call it when the forward pass ends. What a dead branch saved has been freed by then."""
        packed = [(x.tensor, x.index) for ref in self._packed if (x := ref()) is not None]
        for tensor, index in (*packed, *_in_graph(output, record)):
            self._count(tensor, index)
        self._has_ended = True
        return [x._replace(address=0) if ref() is None else x for x, ref in self._found]

    def _pack(self, tensor: torch.Tensor) -> _Packed:
        with internals.no_torch_function():
            if isinstance(base := _base(tensor), torch.nn.Parameter):  # perhaps of no module
                self._parameters.update(map(internals.storage_key, _parts(base)))
            packed = _Packed(tensor.detach(), self.index)
        self._packed.append(weakref.ref(packed))
        return packed

    def _unpack(self, packed: _Packed) -> torch.Tensor:
        if not self._has_ended:  # the call runs a backward pass of its own
            self._count(packed.tensor, packed.index)
        return packed.tensor

    def _count(self, tensor: torch.Tensor, index: int | None) -> None:
        with internals.no_torch_function():
            for part in _parts(tensor):
                storage = part.untyped_storage()
                if not (
                    internals.storage_key(part) in self._parameters or storage in self._counted
                ):
                    self._counted.add(storage)
                    size = self._sizes.get(storage, storage.nbytes())
                    saved = SavedStorage(index, storage_address(part), size)
                    self._found.append((saved, weakref.ref(storage)))


def _remove(hooks: torch.autograd.graph.saved_tensors_hooks) -> None:
    if (present := internals.saved_tensor_hooks()) and present[0] == hooks.pack_hook:
        hooks.__exit__()


def _base(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if (base := internals.view_base(tensor)) is None else base


def _parts(tensor: torch.Tensor) -> list[torch.Tensor]:
    inner = inner_tensors(tensor)
    return [tensor] if inner is None else [x for part in inner for x in _parts(part)]


def _in_graph(output: Any, record: Record) -> Iterator[tuple[torch.Tensor, int | None]]:
    step_of = step_finder(record)
    outputs = [x for x in main_tensors(output) if internals.node_of(x) is not None]
    for node in sorted(autograd_graph(outputs), key=internals.autograd_number):
        held = [x.data for x in internals.saved_slots(node)]
        if is_custom(node) and not is_reentrant(node):  # which has the generators' states there
            held += vars(node).values()
        for _, tensor in tensors_in(held, objects=False):
            is_number = tensor.ndim == 0 and tensor.dtype in (torch.float64, torch.int64)
            if not is_number and (step := step_of(node)) is not None:  # as the 2 of `x * 2`
                yield tensor, step.index
