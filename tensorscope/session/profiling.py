"""Sets up `scope.profile`."""

import numbers
from collections.abc import Mapping
from dataclasses import dataclass

import torch

from tensorscope.errors import UsageError
from tensorscope.profiling.backward import Loss
from tensorscope.profiling.profiler import ProfileOptions, profile_call
from tensorscope.profiling.result import Measurements
from tensorscope.record.steps import Gap
from tensorscope.session.setup import Setup
from tensorscope.torch_compat.nesting import Arguments
from tensorscope.tracing.module_names import Names


@dataclass(frozen=True, eq=False)
class Profiled:
    """A profile's measurements, and the model that they are of."""

    found: Measurements
    setup: Setup
    names: Names


def profile_options(
    kwargs: object, backward: object, loss: Loss | None, repeats: object
) -> ProfileOptions:
    if not isinstance(kwargs, Mapping | None):
        raise UsageError("`kwargs` is a dict of the model's keywords, as in kwargs={'mask': m}.")
    if callable(backward) or isinstance(backward, str | torch.Tensor):
        raise UsageError("`backward` is True or False. Give a function of the output as `loss`.")
    if not (loss is None or callable(loss)):
        raise UsageError("`loss` is a function of the output, as in lambda out: out.sum().")
    if not (repeats is None or (isinstance(repeats, numbers.Integral) and int(repeats) > 0)):
        raise UsageError(f"`repeats` is a whole number from 1 up, not {repeats!r}.")
    count = None if repeats is None else int(repeats)
    return ProfileOptions(bool(backward) or loss is not None, loss, count)


def profile(setup: Setup, arguments: Arguments, options: ProfileOptions) -> Profiled:
    loaded, names = setup.loaded, Names(setup.loaded.root)
    found = profile_call(loaded.name, loaded.model, names, arguments, options)
    if note := setup.input_note:
        found.record.add_gap(note) if isinstance(note, Gap) else found.record.note(note)
    if setup.hooks:
        found.record.note(
            "The scope's hooks did not fire, so their cost and their edits are absent."
        )
    if loaded.onnx is not None:
        found.record.note("This is the file run as PyTorch code. onnxruntime's times will differ.")
    return Profiled(found, setup, names)
