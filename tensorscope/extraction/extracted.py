"""The state of an extracted function, and what a call of it does."""

from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from typing import Any

import torch
from torch import nn

from tensorscope.errors import UsageError
from tensorscope.extraction.assembly import FunctionParts
from tensorscope.extraction.bodies import GuardError, ModuleCopyBody
from tensorscope.extraction.custom_gradient import GradientRule, call_with_gradient
from tensorscope.extraction.examples import Examples
from tensorscope.extraction.signature import Signature, binding_findings, value_finding
from tensorscope.record.findings import Finding
from tensorscope.record.notation import counted

DOMAIN = "tensorscope"
"""That of the ONNX functions which extracted functions become."""
LOCAL_NAMES: ContextVar[dict["ExtractedModule", str]] = ContextVar("local_names")
"""During an export, the names of the local functions that are called in place of these."""


class ExtractedModule(nn.Module):
    """What the engine knows of a `ts.Function`. Its `examples` are None once it is closed."""

    def __init__(self, parts: FunctionParts) -> None:
        super().__init__()
        self.name, self.body, self.training = parts.name, parts.body, parts.body.training
        self.attributes = parts.attributes
        self.gradient: GradientRule | None = None
        self.examples: Examples | None = Examples(parts)


def examples_of(function: ExtractedModule) -> Examples:
    if function.examples is None:
        raise UsageError(f"{function.name} has been closed. Extract it again.")
    return function.examples


def signature_of(function: ExtractedModule) -> Signature:
    return examples_of(function).signature(function.name)


def runs_module_copy(function: ExtractedModule) -> bool:
    """Such a function works its sizes out at each call. Any other has them fixed."""
    return isinstance(function.body, ModuleCopyBody)


def summary_of(function: ExtractedModule) -> list[str]:
    """Its size, device, mode and kind, in a few words each."""
    return [
        counted(sum(x.numel() for x in function.parameters()), "parameter"),
        str(examples_of(function).device),
        "train mode" if function.training else "eval mode",
        "runs a copy of the module" if runs_module_copy(function) else "fixed sizes",
    ]


def call_function(
    function: ExtractedModule,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    error_for: Callable[[str, Sequence[Finding]], Exception],
) -> Any:
    """`error_for` makes the error for wrong arguments, from the function's name and the faults."""
    examples = examples_of(function)
    if wrong := list(binding_findings(examples.names, args, kwargs)):
        raise error_for(function.name, wrong)
    inputs = (*args, *(kwargs[name] for name in examples.names[len(args) :]))
    if wrong := examples.mismatches(inputs, any_size=runs_module_copy(function)):
        raise error_for(function.name, wrong)
    is_local = function in LOCAL_NAMES.get({}) and torch.compiler.is_exporting()
    if is_local and not examples.mismatches(inputs):
        return _local_call(LOCAL_NAMES.get()[function], signature_of(function), inputs)
    try:
        if function.gradient is None or not any(x.requires_grad for x in inputs):
            return function.body(*inputs)
        return call_with_gradient(function.body, inputs, function.gradient)
    except GuardError as error:
        raise error_for(function.name, [value_finding(*error.args)]) from None
    except Exception as error:
        if wrong := examples.mismatches(inputs):
            raise error_for(function.name, wrong) from error
        raise


def _local_call(name: str, signature: Signature, inputs: Sequence[torch.Tensor]) -> Any:
    """During an export, a node that calls a local function."""
    outputs = torch.onnx.ops.symbolic_multi_out(
        f"{DOMAIN}::{name}",
        inputs,
        dtypes=[port.dtype for port in signature.outputs],
        shapes=[port.shape or () for port in signature.outputs],
        version=1,
    )
    return outputs[0] if len(outputs) == 1 else tuple(outputs)
