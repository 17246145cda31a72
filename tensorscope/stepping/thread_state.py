"""What torch keeps per thread, carried over to the thread that runs the pass."""

import contextvars
from typing import Any

import torch

from tensorscope.torch_compat import cuda, internals
from tensorscope.torch_compat.global_state import Modes
from tensorscope.torch_compat.undo import UndoStack
from tensorscope.tracing.tracer import Tracer


class ThreadState:
    """The calling thread's modes and context, which hold for the whole pass and every replay."""

    def __init__(self) -> None:
        self.context = contextvars.copy_context()
        self._modes = Modes.now()
        self._function_modes = [x for x in internals.function_modes() if not isinstance(x, Tracer)]
        self._dispatch_modes = internals.dispatch_modes()
        self._saved_tensor_hooks = internals.saved_tensor_hooks()
        self._stream = cuda.current_stream()

    def enter(self, undo: UndoStack) -> None:
        torch.init_num_threads()  # another count would add in another order
        self._modes.enter(undo)
        if self._saved_tensor_hooks:
            hooks = torch.autograd.graph.saved_tensors_hooks(*self._saved_tensor_hooks)
            hooks.__enter__()
            undo.callback_once(hooks.__exit__)
        cuda.use_stream(self._stream, undo)
        undo.callback(internals.set_function_modes, [])
        undo.callback(internals.set_dispatch_modes, [])
        internals.set_function_modes(self._function_modes)
        internals.set_dispatch_modes(self._dispatch_modes)


def cell_variables() -> dict[contextvars.ContextVar[Any], Any]:
    """The variables by which a Jupyter kernel knows the cell that a print belongs to."""
    return {
        name: value for name, value in contextvars.copy_context().items() if "parent" in name.name
    }
