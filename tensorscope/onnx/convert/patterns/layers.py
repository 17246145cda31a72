"""The values that stand for a module of `torch.nn` and for its result."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import torch

from tensorscope.codegen.expressions import Code
from tensorscope.onnx.convert.constructors import Constructor, ConstructorArgument
from tensorscope.onnx.convert.patterns.context import PatternContext
from tensorscope.onnx.convert.state_tensors import StateTensor, is_key
from tensorscope.onnx.lowering.program_builder import TRAINABLE
from tensorscope.onnx.lowering.symbols import Symbol


@dataclass(eq=False, kw_only=True)
class Layer(Symbol):
    """One use of a module of `torch.nn`. Uses that get the same path share the module."""

    made_by: Constructor
    parts: Mapping[str, Symbol] = field(default_factory=dict)
    transposed: bool = False
    """The file holds the weight as (in, out)."""
    outputs: int = 0
    """The number of features or channels, for a layer whose bias may still follow as an Add."""

    @property
    def callee(self) -> str:
        return self.made_by.callee


@dataclass(eq=False, kw_only=True)
class LayerOutput(Symbol):
    """The result of a layer."""

    layer: Layer
    input: Symbol | Code


def apply(context: PatternContext, layer: Layer, x: Symbol | Code) -> Symbol:
    output = context.output
    result = LayerOutput(output.hint, "variable", output.type, output.dims, layer=layer, input=x)
    return context.define(result, f"{context.builder.add(layer)}({x})")


def new_layer(
    context: PatternContext,
    hint: str,
    made_by: Constructor,
    x: Symbol | Code,
    given: Mapping[str, Symbol | None],
    *,
    transposed: bool = False,
    outputs: int = 0,
) -> Symbol | None:
    parts = {name: value for name, value in given.items() if value}
    weight = parts["weight"]
    if not all(fits(context, name, value, weight) for name, value in parts.items()):
        return None
    dtype = ConstructorArgument("dtype", str(weight.dtype), str(torch.float32))
    made_by = replace(made_by, arguments=(*made_by.arguments, dtype))
    new = Layer(hint, "field", made_by=made_by, parts=parts, transposed=transposed, outputs=outputs)
    return apply(context, new, x)


def fits(context: PatternContext, name: str, value: Symbol, weight: Symbol) -> bool:
    """Whether `value` can be this part of a layer without losing the key that it had."""
    if value.tensor is None or value.onnx_dtype not in TRAINABLE or value.dtype != weight.dtype:
        return False
    if isinstance(value, StateTensor) and context.origin.scope and is_key(value.place.path):
        owner, _, last = value.place.path.rpartition(".")
        is_usual = re.fullmatch(rf"(weight_)?({name}|weight|bias)(_\d+)?|running_.*", last)
        return bool(is_usual) or owner != context.origin.scope[-1].module
    return True


def stored_shape(value: Symbol | None) -> list[int]:
    """The shape of a stored tensor that has elements. For anything else it is empty."""
    tensor = value.tensor if value else None
    return list(tensor.shape.numpy()) if tensor is not None and tensor.size else []
