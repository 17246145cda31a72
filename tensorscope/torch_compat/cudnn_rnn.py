"""Two ways in which cuDNN's recurrent layers would keep a run from being repeated.

Their dropout draws from a state that cannot be read. It is made anew from the device's generator
at the first call after that generator's state was set. And in eval mode they have no backward.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from tensorscope.torch_compat import devices
from tensorscope.torch_compat.internals import function_modes, no_torch_function, set_function_modes
from tensorscope.torch_compat.undo import UndoStack

_OPS = (torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu)


def has_hidden_dropout(module: object) -> bool:
    if not (isinstance(module, nn.RNNBase) and module.training):
        return False
    return module.dropout > 0 and module.num_layers > 1 and _runs_on_cudnn(module)


def reseed_dropout() -> None:
    """Have the next such layer take its state from the generator, as it does in a replay."""
    for generator in devices.generators():
        generator.set_state(generator.get_state())


def set_state_midway(generator: torch.Generator, state: torch.Tensor) -> None:
    """Without reseeding the dropout. Only the object that is set notes that it was."""
    is_cuda = generator.device.type == "cuda"
    (generator.graphsafe_get_state() if is_cuda else generator).set_state(state)


def lacks_backward(modules: Iterable[nn.Module]) -> bool:
    return any(isinstance(x, nn.RNNBase) and not x.training and _runs_on_cudnn(x) for x in modules)


def allow_backward(undo: UndoStack) -> None:
    """A tracer that starts later sees the calls as the model makes them."""
    undo.callback(set_function_modes, modes := function_modes())
    set_function_modes([*modes, _TrainingWithoutDropout()])


class _TrainingWithoutDropout(TorchFunctionMode):
    """That computes what eval mode does, and keeps what the backward pass needs."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _OPS and len(args) == 9:
            rate = 6 if isinstance(args[3], list | tuple) else 5  # a packed input has its sizes
            if not args[rate + 1]:
                args = (*args[:rate], 0.0, True, *args[rate + 2 :])
        return func(*args, **(kwargs or {}))


def _runs_on_cudnn(module: nn.RNNBase) -> bool:
    with no_torch_function():
        return torch.backends.cudnn.enabled and any(x.is_cuda for x in module.parameters())
