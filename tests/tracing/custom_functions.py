"""Custom autograd functions in each of their styles, and kernels that write through pointers."""

import ctypes

import numpy as np
import torch
from torch.autograd import Function
from torch.utils.checkpoint import checkpoint


def raw(tensor):
    """Its memory by address alone, which is all that a Triton kernel gets."""
    return np.ctypeslib.as_array((ctypes.c_float * tensor.numel()).from_address(tensor.data_ptr()))


class Round(Function):
    @staticmethod
    def forward(ctx, x):
        return (x * 4).round() / 4

    @staticmethod
    def backward(ctx, gradient):
        return gradient


class Cube(Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(x, scale=2.0):
        return scale * x**3

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(inputs[0])
        ctx.scale = inputs[1]

    @staticmethod
    def backward(ctx, gradient):
        return 3 * ctx.scale * ctx.saved_tensors[0] ** 2 * gradient, None


class Split(Function):
    @staticmethod
    def forward(ctx, x):
        signs = x > 0
        ctx.mark_non_differentiable(signs)
        return x * 2, signs, "a label", x + 1

    @staticmethod
    def backward(ctx, first, signs, label, second):
        return 2 * first + second


class Nested(Function):
    @staticmethod
    def forward(ctx, x):
        return Round.apply(x) + 1

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


class Halve(Function):
    @staticmethod
    def forward(ctx, x):
        ctx.mark_dirty(x)
        return x.mul_(0.5)

    @staticmethod
    def backward(ctx, gradient):
        return gradient / 2


class Reverse(Function):
    @staticmethod
    def forward(ctx, x):
        return x

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


class Kernel(Function):
    """Runs `launch(x)`, and passes the gradient straight through."""

    @staticmethod
    def forward(ctx, x, launch):
        result = launch(x)
        if result is x:
            ctx.mark_dirty(x)
        return result

    @staticmethod
    def backward(ctx, gradient):
        return gradient, None


def into_empty(x):
    out = torch.empty_like(x)
    raw(out)[:] = np.sqrt(raw(x))
    return out


def into_a_view(x):
    out = torch.empty(x.numel())
    raw(out)[:] = np.sqrt(raw(x))
    return out.view(x.shape)


def by_rows(x):
    out = x.new_empty(x.shape)
    for row in range(len(x)):
        raw(out[row])[:] = np.sqrt(raw(x[row]))
    return out


def into_zeros_then_scaled(x):
    out = torch.zeros_like(x)
    raw(out)[:] += np.sqrt(raw(x))
    return out * 2


def in_place(x):
    np.sqrt(raw(x), out=raw(x))
    return x


def by_numpy(x):
    return torch.from_numpy(np.sqrt(x.detach().numpy()))


def by_numpy_then_cast(x):
    return torch.from_numpy(np.sqrt(x.detach().numpy().astype(float))).to(x.dtype)


def by_a_copy(x):
    return torch.tensor(np.sqrt(x.detach().numpy()))


SQUARE_ROOTS = [into_empty, into_a_view, by_rows, into_zeros_then_scaled, in_place]
SQUARE_ROOTS += [by_numpy, by_numpy_then_cast, by_a_copy]


class Twice(Function):
    @staticmethod
    def forward(ctx, x):
        out = torch.empty_like(x)
        raw(out)[:] = 2 * raw(x)
        return out

    @staticmethod
    def backward(ctx, gradient):
        return gradient * 2


def split(y):
    first, _, _, second = Split.apply(y)
    return first * second


bound = Round.apply

# Each takes a (4, 4) activation. With it, the name of its step.
STYLES = {
    "old style": (lambda y: Round.apply(y), "Round"),
    "bound early": (bound, "Round"),
    "setup_context": (lambda y: Cube.apply(y), "Cube"),
    "several outputs": (split, "Split"),
    "nested": (lambda y: Nested.apply(y), "Nested"),
    "in place": (lambda y: Halve.apply(y), "Halve"),
    "in place on a view": (lambda y: (Halve.apply(y[1:]), y)[1], "Halve"),
    "identity": (lambda y: Reverse.apply(y), "Reverse"),
    "vmap": (lambda y: torch.vmap(Cube.apply)(y), "Cube"),
    "kernel": (lambda y: Twice.apply(y), "Twice"),
    "reentrant": (lambda y: checkpoint(bound, y, use_reentrant=True), "CheckpointFunction"),
    "reentrant, handing on its input": (
        lambda y: torch.mul(*checkpoint(lambda z: (z.sin(), z), y, use_reentrant=True)),
        "CheckpointFunction",
    ),
    "checkpointed": (lambda y: checkpoint(Cube.apply, y, use_reentrant=False), "Cube"),
}
