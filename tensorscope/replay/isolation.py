"""Runs a model for Tensorscope's own purposes, leaving it as it was found."""

import functools
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch

from tensorscope.replay.snapshot import ModuleState, Safe
from tensorscope.replay.verifier import Undoer
from tensorscope.torch_compat.global_state import RngState
from tensorscope.torch_compat.nesting import mapped
from tensorscope.torch_compat.process_groups import no_collectives
from tensorscope.tracing.dataflow import describe
from tensorscope.tracing.observer import Arguments


@contextmanager
def rehearsal(root: torch.nn.Module | None) -> Iterator[Undoer]:
    """Trace with the observer that this yields. Buffers, attributes and the RNG are put back."""
    state, safe = ModuleState(), Safe()
    if root is not None:
        state.include(root, lambda buffer: safe.save(describe(buffer), buffer))
    with ExitStack() as undo:
        undo.enter_context(no_collectives(state.members()))
        undo.callback(RngState.now().restore)
        undo.enter_context(state.borrowed())
        yield Undoer(undo)


def copy_args(arguments: Arguments, clone: bool = False) -> Arguments:
    """The same tensors in fresh containers, so that a KV cache of the user's does not grow.

    With `clone`, for several runs in one rehearsal, the tensors are fresh too.
    """
    twin = functools.cache(torch.clone) if clone else lambda tensor: tensor
    copies: Arguments = mapped(arguments, torch.Tensor, twin, copy_all=True)
    return copies
