"""What a call started from: its arguments, and the buffers and modes of its modules."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import nn

from tensorscope.errors import ReplayError
from tensorscope.record.steps import Value
from tensorscope.replay.attributes import Attributes
from tensorscope.torch_compat.internals import (
    no_torch_function,
    own_buffers,
    own_children,
    own_parameters,
    unobserved,
    version,
)
from tensorscope.tracing.statistics import without_repeats

COPY_LIMIT = 256 << 20  # per trace; tensors beyond it are only watched for changes


class Saved:
    """A tensor from outside the trace: a copy of it, or the tensor itself and its version."""

    def __init__(self, tensor: torch.Tensor, label: str, copy: bool) -> None:
        self._label = label
        self._version = version(tensor)
        self._layout: tuple[torch.Size, tuple[int, ...]] | None = None
        self.requires_grad, self._is_leaf = tensor.requires_grad, tensor.is_leaf
        self._tensor = tensor
        if copy:
            self._tensor = without_repeats(tensor.detach()).clone()
            self._layout = (tensor.shape, tensor.stride())

    def restored(self, differentiable: bool = False) -> torch.Tensor:
        """The tensor as it was, with the same strides: a `view` may depend on them."""
        if self._layout is None:
            if version(self._tensor) != self._version:
                raise ReplayError(f"{self._label} has changed since the run. Run it again.")
            return self._tensor
        tensor = self._tensor.new_empty_strided(*self._layout)
        without_repeats(tensor).copy_(self._tensor)
        if self.requires_grad or (differentiable and tensor.is_floating_point()):
            tensor.requires_grad_()
        # The model may write to its input, which autograd allows on anything but a leaf.
        return (
            tensor
            if self._is_leaf and tensor.requires_grad == self.requires_grad
            else tensor.clone()
        )


class Safe:
    """Saves each value once, and copies no more than `COPY_LIMIT` in all."""

    def __init__(self) -> None:
        self._saved: dict[Value, Saved] = {}
        self._room = COPY_LIMIT

    def save(self, value: Value, tensor: torch.Tensor) -> Saved:
        if value not in self._saved:
            label = f"The {value.origin or 'tensor'} {value.name}".rstrip()
            with no_torch_function(), unobserved():
                size = tensor.numel() * tensor.element_size()
                plain = type(tensor) is torch.Tensor and value.stride is not None
                copy = plain and not tensor.is_quantized and size <= self._room
                try:
                    self._saved[value] = Saved(tensor, label, copy)
                    self._room -= size * copy
                except RuntimeError:  # no memory for a copy is no reason to fail the model
                    self._saved[value] = Saved(tensor, label, copy=False)
        return self._saved[value]


class ModuleState:
    """The modes, buffers and parameter versions of the modules that one call uses."""

    def __init__(self) -> None:
        self.modules: dict[int, tuple[nn.Module, bool | None]] = {}
        self.buffers: list[tuple[nn.Module, str, Saved]] = []
        self._parameters: list[tuple[nn.Module, str, nn.Parameter, int]] = []

    def include(self, module: nn.Module, save: Callable[[torch.Tensor], Saved]) -> None:
        """Add a module and all below it."""
        self.modules[id(module)] = (module, getattr(module, "training", None))
        for key, parameter in own_parameters(module).items():
            if parameter is not None:
                self._parameters.append((module, key, parameter, version(parameter)))
        for key, buffer in own_buffers(module).items():
            if buffer is not None:
                self.buffers.append((module, key, save(buffer)))
        for child in own_children(module).values():
            if child is not None and id(child) not in self.modules:
                self.include(child, save)

    def members(self) -> list[nn.Module]:
        return [module for module, _ in self.modules.values()]

    @property
    def trains(self) -> bool:
        return any(parameter.requires_grad for _, _, parameter, _ in self._parameters)

    def changed_parameter(self) -> tuple[nn.Module, str] | None:
        for module, key, parameter, count in self._parameters:
            if getattr(module, key, None) is not parameter or version(parameter) != count:
                return module, key
        return None

    @contextmanager
    def borrowed(self) -> Iterator[None]:
        """Put the modules as they were for a while, and undo what a forward then does to them.

        Buffers are swapped for copies, not overwritten, so a pending backward is not disturbed.
        """
        with ExitStack() as undo:
            attributes = Attributes()
            undo.callback(attributes.restore)
            for module, training in self.modules.values():
                attributes.include(module)
                if training is not None and training != module.training:
                    undo.callback(setattr, module, "training", module.training)
                    module.training = training
            copies: dict[Saved, torch.Tensor] = {}
            for module, key, saved in self.buffers:
                buffers = own_buffers(module)
                if key in buffers:
                    undo.callback(buffers.__setitem__, key, buffers[key])
                    if saved not in copies:
                        copies[saved] = saved.restored()
                    buffers[key] = copies[saved]
            yield
