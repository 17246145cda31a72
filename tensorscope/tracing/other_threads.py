"""Notices a part of the model that runs on another thread, where no op of it is seen."""

import threading

from torch import nn

from tensorscope.record.steps import Gap
from tensorscope.torch_compat import patches
from tensorscope.torch_compat.internals import is_in_backward, is_replica
from tensorscope.torch_compat.nesting import Arguments, main_tensors
from tensorscope.torch_compat.undo import UndoStack
from tensorscope.tracing.tracer import Tracer

_ELSEWHERE = Gap(
    "skipped",
    "A module ran on another thread, so its ops were not recorded or checked. Trace it on one "
    "thread: for `nn.DataParallel`, trace its `module`.",
)


def note_other_threads(tracer: Tracer, undo: UndoStack) -> None:
    """Until the stack closes, such a call is a gap in this tracer's record."""
    is_rootless = not tracer.names.modules  # a function may call any module
    # One that was running already has work of its own, such as a server's, unless it is a pool's.
    busy = {x for x in threading.enumerate() if not x.name.startswith("ThreadPoolExecutor")}

    def called(module: nn.Module, arguments: Arguments) -> None:
        if threading.current_thread() in busy:
            is_models = tracer.names.knows(module) or (
                is_rootless and any(map(tracer.flow.knows, main_tensors(arguments)))
            )
        else:
            is_models = is_rootless or tracer.names.knows(module) or is_replica(module)
        # On a GPU, autograd recomputes checkpoints on a thread of its own.
        if is_models and not (tracer.record.suspended or is_in_backward()):
            tracer.record.add_gap(_ELSEWHERE)

    patches.listen_to_other_threads(called, undo)
