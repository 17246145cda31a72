"""An extraction patches torch for its own thread only, and leaves no patch behind."""

import contextlib
import inspect
import sys

import torch
from torch.autograd import Function

import tensorscope as ts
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
