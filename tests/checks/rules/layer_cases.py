"""Draws for layer calls that are mostly right, and modules as the oracle for their own checks."""

import random
import warnings

import torch

from tensorscope.checks.registry import Call, apply, rules_for
from tensorscope.tracing.dataflow import describe


def rarely(rng, usual, *others):
    return rng.choice(others) if rng.random() < 0.07 else usual


def near(rng, *shape, dtype=torch.float32, dtypes=(torch.float64, torch.int64), ranks=True):
    """Ones of this shape and dtype, now and then with a size, an axis or the dtype changed."""
    shape = list(shape)
    if shape and rng.random() < 0.1:
        shape[rng.randrange(len(shape))] = rng.randint(1, 5)
    if ranks:
        shape = rarely(rng, shape, shape[1:], [2, *shape], [*shape, 1])
    return torch.ones(shape, dtype=rarely(rng, dtype, *dtypes or [dtype]))


def maybe(rng, value):
    return value if rng.random() < 0.5 else None


def module_violations(module, *args, **kwargs):
    call = Call(type(module).__name__.lower(), args, kwargs, describe, module=module)
    return [found for function in rules_for(call) for found in apply(function, call) or ()]


def agree_with_module(draw, rounds=300):
    """A module that passes is never accused, and one that fails its own checks always is."""
    rng, refused = random.Random(0), 0
    for _ in range(rounds):
        module, args = draw(rng)
        found = module_violations(module, *args)
        with warnings.catch_warnings(action="ignore"), _FailedOps() as ops:
            try:
                module(*args)
            except Exception as error:
                refused += not ops.failed
                assert found or ops.failed, (module, _shapes(args), error)  # noqa: PT017
            else:
                assert not found, (module, _shapes(args), found)
    assert refused >= rounds * 0.03


class _FailedOps(torch.overrides.TorchFunctionMode):
    failed = False

    def __torch_function__(self, func, types, args=(), kwargs=None):
        try:
            return func(*args, **kwargs or {})
        except Exception:
            self.failed = True
            raise


def _shapes(args):
    return torch.utils._pytree.tree_map_only(torch.Tensor, lambda x: (x.dtype, x.shape), args)
