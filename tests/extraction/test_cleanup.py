"""An extraction patches torch for its own thread only, and leaves no patch behind."""

import contextlib
import inspect
import sys
import threading

import pytest
import torch
from torch.autograd import Function

import tensorscope as ts
from tensorscope.torch_compat import custom_functions
from tensorscope.torch_compat.undo import UndoStack
from tests.conftest import torch_state


class Round(Function):
    @staticmethod
    def forward(ctx, x):
        return x.round()

    @staticmethod
    def backward(ctx, gradient):
        return gradient


rounded = Round.apply


def patched_state():
    members = (vars(x).get(name) for x in Round.__mro__ for name in ("apply", "forward"))
    return torch_state(), list(members), torch.is_grad_enabled()


@pytest.mark.parametrize("by_forward", sorted({True, custom_functions.APPLY_IS_NATIVE}))
def test_only_this_threads_custom_functions_are_seen(by_forward, monkeypatch):
    def handler(kind, arguments, modes, call):
        seen.append((kind, arguments[0][0].item()))
        return call()

    monkeypatch.setattr(custom_functions, "APPLY_IS_NATIVE", by_forward)
    seen, results, before = [], [], patched_state()
    with UndoStack() as undo:
        custom_functions.intercept_custom_functions(handler, undo)
        other = threading.Thread(target=lambda: results.append(rounded(torch.tensor(2.25))))
        other.start()
        other.join()
        results.append(rounded(torch.tensor(1.25)))
    rounded(torch.tensor(3.25))
    assert (seen, results) == ([(Round, 1.25)], [2, 1])
    assert patched_state() == before


def test_an_interrupt_anywhere_leaves_torch_clean():
    def finishes(countdown):
        def interrupt(frame, event, argument):
            nonlocal countdown
            if frame.f_code.co_flags & inspect.CO_GENERATOR:
                return  # Python ignores what is raised while it closes one
            countdown -= 1
            if countdown == 0:
                raise KeyboardInterrupt

        with contextlib.suppress(KeyboardInterrupt):
            try:
                sys.settrace(interrupt)
                trace.extract()
            finally:
                sys.settrace(previous)
        return countdown > 0

    with torch.no_grad():
        trace = ts.trace(lambda x: rounded(x), torch.ones(2))
    trace.extract()
    previous, before, countdown = sys.gettrace(), patched_state(), 1
    while not finishes(countdown):
        assert patched_state() == before, f"after an interrupt at call {countdown}"
        countdown += 5
    assert countdown > 100
