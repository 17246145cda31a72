"""Explains an error that happened with no tracer running."""

import functools
from collections.abc import Callable
from types import FrameType

from torch import nn

from tensorscope.errors import HookError, UsageError
from tensorscope.loading.sources import Loaded
from tensorscope.record.exceptions import exception_chain, message_of, traceback_entries
from tensorscope.replay.isolation import Isolation, Purpose
from tensorscope.replay.snapshot import CallSnapshot
from tensorscope.session.recording import Recording
from tensorscope.session.run import Run
from tensorscope.session.setup import Setup
from tensorscope.torch_compat.global_state import grad_mode, inference_mode
from tensorscope.torch_compat.internals import module_call_in
from tensorscope.torch_compat.nesting import Arguments, tensors_in
from tensorscope.tracing.sites import invoker, is_users

_ADVICE = "Put %%tensorscope at the top of the cell and run that again."


def rerun_crashed_call(error: BaseException, purpose: Purpose = "experiment") -> Run:
    """Trace the outermost module call in the error's traceback once more."""
    if isinstance(error, HookError):
        raise UsageError(f"The last error came from a callback, not from the model. {error}")
    error, callers, module, arguments = _crashed_call(error)
    # The grad mode is gone. Without gradients takes less memory, but some errors need them.
    inference = any(tensor.is_inference() for _, tensor in tensors_in(arguments))
    with inference_mode(True) if inference else grad_mode(False):
        run = _rerun(module, arguments, callers, purpose)
    if is_same_error(run.error, error):
        return run
    with grad_mode(True):
        with_gradients = _rerun(module, arguments, callers, purpose)
    if is_same_error(with_gradients.error, error):
        return with_gradients
    run.record.note(
        f"The rerun did not raise the same error ({type(error).__name__}). It may depend on "
        f"randomness, on state, or on a context such as autocast. {_ADVICE}"
    )
    return run


def _crashed_call(
    error: BaseException,
) -> tuple[BaseException, list[FrameType], nn.Module, Arguments]:
    """The error that left a module, the frames above the module's call, and that call."""
    for link in exception_chain(error):
        frames = [entry.tb_frame for entry in traceback_entries(link)]
        for depth, frame in enumerate(frames):
            if call := module_call_in(frame):
                module, args, kwargs = call
                if module is None:  # a trace drops the variables of the error that it keeps
                    raise UsageError(
                        "The last error came from an earlier trace. Its findings explain it."
                    )
                users = [x for x in frames[:depth] if is_users(x.f_code.co_filename)]
                return link, users or [frame], module, (args, kwargs)
    raise UsageError(
        f"The last error ({type(error).__name__}) did not come from inside a module call. {_ADVICE}"
    )


def is_same_error(ours: BaseException | None, theirs: BaseException) -> bool:
    return ours is not None and (type(ours), message_of(ours)) == (type(theirs), message_of(theirs))


def _rerun(
    module: nn.Module, arguments: Arguments, callers: list[FrameType], purpose: Purpose
) -> Run:
    name = getattr(module, "original_name", type(module).__name__)
    with Isolation(purpose) as isolation:
        recording = Recording(Setup(Loaded(module, name)), [isolation])
        copies = isolation.restore(CallSnapshot.take(module, *arguments))
        call: Callable[[], object] = functools.partial(recording.call, module, *copies)
        # A model from torch or a library has no line of the user's but those that led to its call.
        for frame in reversed(callers):
            call = functools.partial(invoker(frame), call, (), {})
        call()
    recording.tracer.record.note(
        f"This is a rerun of the {name} call that crashed, on the arguments that it had."
    )
    return recording.run
