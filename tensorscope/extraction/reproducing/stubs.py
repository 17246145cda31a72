"""Stubs for the objects in a failure that have no literal: layers, classes and functions."""

import ast
import inspect
import sys
import textwrap
from collections.abc import Callable
from types import FunctionType, MethodType, ModuleType
from typing import Any

import torch
from torch import nn

from tensorscope.codegen.lines import block, module_class
from tensorscope.codegen.names import Identifiers, is_identifier
from tensorscope.errors import ReplayError
from tensorscope.extraction.torch_calls import TorchCallWriter, torch_path

# The arguments that torch's layers do not keep under their own names.
_ARGUMENTS: dict[str, Callable[[Any], Any]] = {
    "bias": lambda x: not list(x.parameters()) or any("bias" in key for key in x.state_dict()),
    "add_bias_kv": lambda x: x.bias_k is not None,
    "d_model": lambda x: _attention(x).embed_dim,
    "nhead": lambda x: _attention(x).num_heads,
    "batch_first": lambda x: (x if hasattr(x, "batch_first") else _attention(x)).batch_first,
    "encoder_layer": lambda x: x.layers[0],
    "decoder_layer": lambda x: x.layers[0],
}


def is_importable(module: ModuleType) -> bool:
    return module.__name__.partition(".")[0] in {"torch", "numpy", *sys.stdlib_module_names}


def layer_code(layer: nn.Module, writer: TorchCallWriter) -> str | None:
    """One of torch's own layers, with fresh weights: no op has read them."""
    kind = type(layer)
    if (path := torch_path(kind)) is None:
        return None
    if isinstance(layer, nn.Sequential):
        return writer.call(path, *layer)
    settings = {}
    signature = inspect.signature(nn.RNNBase if isinstance(layer, nn.RNNBase) else kind)
    for key, parameter in signature.parameters.items():
        value = (
            _ARGUMENTS[key](layer) if key in _ARGUMENTS else getattr(layer, key, parameter.default)
        )
        is_required = parameter.default is parameter.empty
        is_plain = isinstance(value, int | float | str | tuple) or (
            is_required and value is not parameter.empty
        )
        if is_plain and value != parameter.default and not (key == "mode" and is_required):
            settings[key] = value
    code: str = writer.call(path, **settings)
    weight = next(layer.parameters(), torch.empty(0))
    if weight.dtype is not torch.float32 or not weight.is_cpu:
        code = writer.call(f"{code}.to", str(weight.device), weight.dtype)
    return code if layer.training else f"{code}.eval()"


def stub(item: Any, writer: TorchCallWriter) -> tuple[list[str], str]:
    """The lines that define something of the same name and form, and the code for it."""
    if isinstance(item, type) and issubclass(item, torch.autograd.Function):
        try:
            source = textwrap.dedent(inspect.getsource(item))
            (definition,) = ast.parse(source).body
        except (OSError, TypeError, SyntaxError):
            raise ReplayError(f"The source of {item.__name__} is not available.") from None
        assert isinstance(definition, ast.ClassDef)
        lines = source.split("\n")
        if [ast.unparse(x).rpartition(".")[2] for x in definition.bases] == ["Function"]:
            # Whatever the user's file imported it as.
            lines[definition.lineno - 1 : definition.bases[0].end_lineno] = [
                f"class {definition.name}(torch.autograd.Function):"
            ]
        return lines, definition.name
    if isinstance(item, MethodType):
        owner = _name(type(item.__self__))
        return block(f"class {owner}", [_header(item.__func__)]), f"{owner}().{_name(item)}"
    if isinstance(item, FunctionType):
        return [_header(item)], _name(item)
    kind = item if isinstance(item, type) else type(item)
    name = _name(kind)
    if isinstance(item, nn.Module):
        return module_class(name, [_header(kind.forward, "forward")]), f"{name}()"  # type: ignore[attr-defined]
    base = next(x for x in kind.__mro__ if x.__module__ == "builtins")
    if kind is base:
        return [], name if item is kind else f"{name}()"
    contents = writer.literal(base(item)) if isinstance(item, dict | list | tuple) else ""
    lines = [f"class {name}({base.__name__}): ..."]
    return lines, name if item is kind else f"{name}({contents})"


def _header(function: Any, name: str = "") -> str:
    """It takes the same arguments, which is all that a wrong call can show."""
    signature = inspect.signature(function)
    parameters = [
        x.replace(annotation=x.empty, default=x.empty if x.default is x.empty else None)
        for x in signature.parameters.values()
    ]
    return f"def {name or _name(function)}{inspect.Signature(parameters)}: ..."


def _name(thing: Any) -> str:
    name: str = thing.__name__
    return name if is_identifier(name) else Identifiers().claim(name)


def _attention(layer: nn.Module) -> nn.MultiheadAttention:
    return next(x for x in layer.modules() if isinstance(x, nn.MultiheadAttention))
