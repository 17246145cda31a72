"""Takes back what ops do in place to the user's own tensors, gradients and generators."""

from collections.abc import Iterable, Sequence

import torch

from tensorscope.record.op_traits import EXPOSING
from tensorscope.record.steps import Step
from tensorscope.replay.saved_tensors import is_plain_array, same_bits
from tensorscope.replay.verifier import live_operands
from tensorscope.torch_compat import internals
from tensorscope.torch_compat.global_state import grad_mode, inference_mode
from tensorscope.torch_compat.nesting import Arguments, main_tensors
from tensorscope.torch_compat.undo import UndoStack
from tensorscope.tracing.backward import autograd_graph
from tensorscope.tracing.chunks import without_repeats
from tensorscope.tracing.nodes import is_leaf_node
from tensorscope.tracing.observer import Observer
from tensorscope.tracing.ops import Op
from tensorscope.tracing.statistics import is_readable
from tensorscope.tracing.tracer import Tracer


class WriteLog(Observer):
    """Copies memory from outside the run before its first write, and no more than twice in all.

    Attributes:
        written: The tensors that will be put back.
        generators: Likewise.
    """

    def __init__(self, undo: UndoStack) -> None:
        self.written: list[torch.Tensor] = []
        self.generators: list[torch.Generator] = []
        self._undo = undo
        self._outside: set[int] = set()  # storages
        self._own: set[int] = set()
        self._covered: set[object] = set()  # tensors, views and generators that have a backup
        self._room: dict[int, int] = {}  # by storage, the bytes until it is copied whole

    def ignore(self, copies: Iterable[torch.Tensor]) -> None:
        """These were made for the run, so it may write to them."""
        self._own.update(map(internals.storage_key, copies))

    def watch(self, tensors: Iterable[torch.Tensor]) -> None:
        """These are the user's, even if a step hands them out, as `.grad` does."""
        self._outside.update(map(internals.storage_key, tensors))

    def back_up(self, tensor: torch.Tensor) -> None:
        """Its elements, its shape and its version are as now once the stack has closed."""
        key = internals.storage_key(tensor)
        if key in self._own:
            return
        with internals.no_torch_function(), internals.unobserved_for(tensor):
            if id(tensor) not in self._covered and tensor.layout is torch.strided:
                self._covered.add(id(tensor))
                self.written.append(tensor)
                was_leaf, count = tensor.is_leaf, internals.version(tensor)
                self._undo.callback(_restore_metadata, tensor, tensor.data, count, was_leaf)
            if is_readable(tensor):
                self._back_up_elements(tensor.data, key)

    def op_starts(self, tracer: Tracer, step: Step, op: Op, arguments: Arguments) -> None:
        if any(value.step is None for value in step.operands):
            self.watch(x for value, x in live_operands(step, arguments) if value.step is None)
        for generator in (*arguments[0], *arguments[1].values()):
            if isinstance(generator, torch.Generator) and id(generator) not in self._covered:
                self._covered.add(id(generator))
                self.generators.append(generator)
                self._undo.callback(generator.set_state, generator.get_state())
        if op.name in EXPOSING and internals.storage_key(arguments[0][0]) in self._outside:
            self.before_exposure(arguments[0][0])
        elif op.name in ("grad", "set_grad") and isinstance(arguments[0][0], torch.Tensor):
            self._protect_gradient(arguments[0][0])
        elif op.name == "backward":
            with internals.no_torch_function():
                self._back_up_gradients(main_tensors(arguments[0][0]))

    def before_exposure(self, tensor: torch.Tensor) -> None:
        """NumPy is about to get the memory of one of the user's tensors."""
        self.back_up(tensor)

    def before_write(self, tracer: Tracer, tensors: Sequence[torch.Tensor]) -> None:
        for tensor in tensors:
            if internals.storage_key(tensor) in self._outside:
                self.back_up(tensor)

    def _back_up_elements(self, data: torch.Tensor, key: int) -> None:
        if not is_plain_array(data):
            self._undo.callback(_restore_elements, data, data.clone())
            return
        storage = data.untyped_storage()
        view = (key, data.storage_offset(), data.shape, data.stride(), data.dtype)
        room = self._room.get(key, storage.nbytes())
        if view in self._covered or room <= 0:
            return
        data = without_repeats(data)
        self._covered.add(view)
        self._room[key] = room = room - data.nbytes
        if room <= 0:
            data = data.new_empty(0, dtype=torch.uint8).set_(storage)
        self._undo.callback(_restore_elements, data, data.clone())

    def _back_up_gradients(self, outputs: Sequence[torch.Tensor]) -> None:
        for node in autograd_graph([x for x in outputs if x.requires_grad]):
            if is_leaf_node(node):
                leaf = node.variable
                self._protect_gradient(leaf)
                if leaf.grad is not None and internals.storage_key(leaf.grad) in self._outside:
                    self.back_up(leaf.grad)

    def _protect_gradient(self, leaf: torch.Tensor) -> None:
        with internals.no_torch_function():
            if leaf.is_leaf and (place := ("grad", id(leaf))) not in self._covered:
                self._covered.add(place)
                self._undo.callback(setattr, leaf, "grad", leaf.grad)
                self.watch([] if leaf.grad is None else [leaf.grad])


def _restore_elements(data: torch.Tensor, before: torch.Tensor) -> None:
    with internals.no_torch_function(), inference_mode(data.is_inference()), grad_mode(False):
        is_comparable = data.is_cpu and is_plain_array(data)
        # What was only read may be a read-only map of a file.
        if is_readable(data) and not (is_comparable and same_bits(data, before)):
            data.copy_(before)


def _restore_metadata(tensor: torch.Tensor, data: torch.Tensor, count: int, was_leaf: bool) -> None:
    with internals.no_torch_function(), inference_mode(tensor.is_inference()):
        if was_leaf and not tensor.is_leaf and internals.view_base(tensor) is None:
            tensor.detach_()  # it was assigned something that has a graph
        if not tensor.is_nested:
            tensor.data = data
        internals.set_version(tensor, count)
