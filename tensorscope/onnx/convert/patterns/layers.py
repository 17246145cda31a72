"""The values that stand for a module of `torch.nn` and for its result."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import torch

from tensorscope.onnx.convert.constructors import Argument, Constructor
from tensorscope.onnx.convert.patterns.context import Site
from tensorscope.onnx.convert.state_tensors import Weight, is_key
from tensorscope.onnx.lowering.program_builder import TRAINABLE
from tensorscope.onnx.lowering.symbols import Code, Value


@dataclass(eq=False, kw_only=True)
class Layer(Value):
    """One use of a module of `torch.nn`. Uses that turn out to have one path share the module."""

    made_by: Constructor
    parts: Mapping[str, Value] = field(default_factory=dict)
    transposed: bool = False
    """The file holds the weight as (in, out)."""
    outputs: int = 0
    """The size of the last axis, for a layer whose bias may still follow as an Add."""

    @property
    def callee(self) -> str:
        return self.made_by.callee


@dataclass(eq=False, kw_only=True)
class Applied(Value):
    """The result of a layer."""

    layer: Layer
    input: Value | Code


def apply(site: Site, layer: Layer, x: Value | Code) -> Value:
    blank = site.output
    result = Applied(blank.hint, "variable", blank.type, blank.dims, layer=layer, input=x)
    return site.define(result, f"{site.draft.add(layer)}({x})")


def new_layer(
    site: Site,
    hint: str,
    made_by: Constructor,
    x: Value | Code,
    given: Mapping[str, Value | None],
    *,
    transposed: bool = False,
    outputs: int = 0,
) -> Value | None:
    parts = {name: value for name, value in given.items() if value}
    weight = parts["weight"]
    if not all(fits(site, name, value, weight) for name, value in parts.items()):
        return None
    dtype = Argument("dtype", str(weight.dtype), str(torch.float32))
    made_by = replace(made_by, arguments=(*made_by.arguments, dtype))
    new = Layer(hint, "field", made_by=made_by, parts=parts, transposed=transposed, outputs=outputs)
    return apply(site, new, x)


def fits(site: Site, name: str, value: Value, weight: Value) -> bool:
    """Whether `value` can be this part of a layer without losing the key that it had."""
    if value.tensor is None or value.onnx_dtype not in TRAINABLE or value.dtype != weight.dtype:
        return False
    if isinstance(value, Weight) and site.origin.scope and is_key(value.place.path):
        owner, _, last = value.place.path.rpartition(".")
        is_usual = re.fullmatch(rf"(weight_)?({name}|weight|bias)(_\d+)?|running_.*", last)
        return bool(is_usual) or owner != site.origin.scope[-1].module
    return True


def stored_shape(value: Value | None) -> list[int]:
    """The shape of a stored tensor that has elements. For anything else it is empty."""
    tensor = value.tensor if value else None
    return list(tensor.shape.numpy()) if tensor is not None and tensor.size else []
