"""The two things that an extracted function can run. Neither shares a tensor with the model."""

import functools
from collections.abc import Callable, Collection, Sequence
from contextlib import ExitStack
from contextvars import ContextVar
from typing import Any

import torch
from torch import nn

from tensorscope.codegen.compiling import executed
from tensorscope.errors import UsageError
from tensorscope.extraction.listing import FunctionListing
from tensorscope.extraction.statements import Variable, copied
from tensorscope.torch_compat.global_state import Modes, inference_mode
from tensorscope.torch_compat.nesting import Arguments, main_tensors, mapped
from tensorscope.torch_compat.offloading import onloaded_copy
from tensorscope.tracing.source import place

CONDITIONS: ContextVar[list[tuple[torch.Tensor, str]]] = ContextVar("conditions")
"""During an export, each guard's condition and line, for the file to check."""


class GuardError(UsageError):
    """Python would read another value than in the traced run. The argument is the line."""


class GeneratedBody(nn.Module):
    """Runs a listing. It holds the text and not the class, so that it can be pickled."""

    def __init__(self, listing: FunctionListing) -> None:
        super().__init__()
        self._text = listing.source, listing.class_name
        self._places = {n: (step.module, place(step.site)) for n, step in listing.steps.items()}
        vars(self).update(listing.objects)
        for key, variable in listing.state.items():
            assert variable.captured is not None
            tensor = copied(variable.captured.tensor)
            if variable.captured.origin == "parameter":
                self.register_parameter(key, nn.Parameter(tensor, variable.captured.requires_grad))
            else:
                self.register_buffer(key, tensor)

    def forward(self, *inputs: torch.Tensor) -> Any:
        return _compiled_forward(*self._text)(self, *inputs)

    def require(self, condition: torch.Tensor, line: str) -> None:
        """A guard, as the listing calls it."""
        if torch.compiler.is_exporting() and (found := CONDITIONS.get(None)) is not None:
            found.append((condition.all(), line))
        elif not condition.all():
            raise GuardError(line)

    def traced_at(self, frames: Sequence[tuple[str, int]]) -> tuple[str, str] | None:
        """The module and place of the step whose line is among these files and lines."""
        own = _compiled_forward(*self._text).__code__.co_filename
        return next((self._places.get(line) for file, line in frames if file == own), None)


class ModuleCopyBody(nn.Module):
    """Calls a copy of the real module, with fresh copies of the call's other arguments."""

    def __init__(
        self,
        module: nn.Module,
        arguments: Arguments,
        inputs: Sequence[Variable],
        written: Collection[Variable],
        modes: Modes,
    ) -> None:
        """`arguments` has a variable for each tensor. Those that are no input stay as they were."""
        super().__init__()
        self.module, self.training = module, module.training
        self._autocast = [(kind, dtype) for kind, enabled, dtype in modes.autocast if enabled]
        self._written = [variable in written for variable in inputs]
        places = {variable: _TensorIndex(index) for index, variable in enumerate(inputs)}

        def index_of(variable: Variable) -> _TensorIndex:
            if variable not in places:
                assert variable.captured is not None
                key = f"unread_{len(places) - len(inputs)}"
                self.register_buffer(key, variable.captured.tensor.detach(), persistent=False)
                places[variable] = _TensorIndex(len(places))
            return places[variable]

        self._arguments = mapped(arguments, Variable, index_of)

    def forward(self, *inputs: torch.Tensor) -> Any:
        tensors = [x.clone() if w else x for x, w in zip(inputs, self._written, strict=True)]
        tensors += self.buffers(recurse=False)
        args, kwargs = mapped(self._arguments, _TensorIndex, tensors.__getitem__, copy_all=True)
        with ExitStack() as casts:
            for kind, dtype in self._autocast:
                casts.enter_context(torch.autocast(kind, dtype))
            outputs = main_tensors(self.module(*args, **kwargs))
        return outputs[0] if len(outputs) == 1 else tuple(outputs)


class _TensorIndex(int):
    """Stands for a tensor in the arguments of a `ModuleCopyBody`."""


def copy_of(module: nn.Module) -> nn.Module | None:
    """None if it holds something that cannot be copied, such as a lock."""
    members = (
        x for child in module.modules() for x in (*vars(child).values(), *child.buffers(False))
    )
    # `deepcopy` refuses a tensor that a forward has left on a module.
    memo: dict[int, Any] = {id(x): copied(x) for x in members if type(x) is torch.Tensor}
    try:
        with inference_mode(False):
            return onloaded_copy(module, memo)
    except Exception:
        return None


@functools.lru_cache(maxsize=256)
def _compiled_forward(source: str, class_name: str) -> Callable[..., Any]:
    namespace, _ = executed(source, class_name)
    forward: Callable[..., Any] = namespace[class_name].forward
    return forward
