"""Products with a stored matrix as `nn.Linear`, and lookups in one as `nn.Embedding`."""

import re
from dataclasses import replace

import onnx_ir as ir
import torch

from tensorscope.onnx.convert.constructors import constructor
from tensorscope.onnx.convert.patterns.context import PatternContext, both_orders
from tensorscope.onnx.convert.patterns.layers import (
    Layer,
    LayerOutput,
    apply,
    fits,
    new_layer,
    stored_shape,
)
from tensorscope.onnx.convert.state_tensors import StateTensor, content, is_constant, is_key
from tensorscope.onnx.lowering.symbols import Symbol
from tensorscope.onnx.reader.weights import to_numpy

_MAX_SOURCES = 64


def linear(
    context: PatternContext, x: Symbol, matrix: Symbol, bias: Symbol | None = None
) -> Symbol | None:
    node, transposed = context.node, not context.node.get("transB")
    if node.get("transA") or node.get("alpha", 1) != 1 or (bias and node.get("beta") != 1):
        return None
    flip = context.node.maker(matrix, "Transpose")
    if flip and flip.inputs[0] and flip.attributes.get("perm", [1, 0]) == [1, 0]:
        matrix, transposed = flip.inputs[0], not transposed
    if len(shape := stored_shape(matrix)) != 2 or x.tensor is not None:
        return None
    outputs, inputs = shape[::-1] if transposed else shape
    if bias and stored_shape(bias) != [outputs]:
        return None
    if transposed and isinstance(matrix, StateTensor) and not matrix.only_multiplies:
        return None
    for table in context.facts.tables if transposed else ():
        # Folding a tied head's transpose leaves a copy of the embedding in the file.
        is_alike = stored_shape(table) == [outputs, inputs] and table.dtype == matrix.dtype
        if transposed and is_alike and torch.equal(content(table), content(matrix).T):
            matrix, transposed = table, False
    sizes = {"in_features": inputs, "out_features": outputs}
    made_by = constructor("nn.Linear", sizes, bias=(bool(bias), True))
    parts = {"weight": matrix, "bias": bias}
    return new_layer(context, "linear", made_by, x, parts, transposed=transposed, outputs=outputs)


def add_bias(context: PatternContext, a: Symbol, b: Symbol) -> Symbol | None:
    """A Linear, a convolution or a LayerNorm again, with the bias that is added to its result."""
    for y, added in both_orders([a, b]):
        if not isinstance(y, LayerOutput) or y not in context.unshared or "bias" in y.layer.parts:
            continue
        old = y.layer
        bias = _as_bias(context, added, y)
        if bias and fits(context, "bias", bias, old.parts["weight"]):
            options = (
                replace(x, text="True") if x.name == "bias" else x for x in old.made_by.arguments
            )
            made_by = replace(old.made_by, arguments=tuple(options))
            parts = {**old.parts, "bias": bias}
            new = Layer(
                old.hint,
                "field",
                made_by=made_by,
                parts=parts,
                transposed=old.transposed,
                outputs=old.outputs,
            )
            return apply(context, new, y.input)
    return None


def _as_bias(context: PatternContext, added: Symbol, y: LayerOutput) -> Symbol | None:
    """The vector that `added` is. Paddle and TensorFlow give it more axes, of size 1."""
    layer, shape = y.layer, list(added.shape or ())
    spatial = len(stored_shape(layer.parts["weight"])) - 2 if "Conv" in layer.callee else 0
    if stored_shape(added) == [layer.outputs] and not spatial:
        return added
    wanted, rank = [layer.outputs, *[1] * spatial], 2 + spatial if spatial else y.rank or 0
    if len(shape) > rank or shape != [1] * (len(shape) - len(wanted)) + wanted:
        return None
    source = next(iter(context.operands(added, "Reshape")), added)
    if not isinstance(source, StateTensor) or added not in context.unshared:
        return None
    weight, path = layer.parts["weight"], source.place.path
    owners = {x.place.owner for x in (source, weight) if isinstance(x, StateTensor)}
    if source is not added:
        is_own = len(owners) == 1 or not is_key(path)
        return source if is_own and stored_shape(source) == [layer.outputs] else None
    if source.is_named or source.tensor is None:  # its key must keep its shape
        return None
    flat = ir.tensor(to_numpy(source.tensor).ravel(), source.tensor.dtype)
    dims, number = ir.Shape([layer.outputs]), Symbol("").number
    return context.builder.add(replace(source, tensor=flat, dims=dims, number=number))


def embedding(context: PatternContext, table: Symbol, indices: Symbol) -> Symbol | None:
    """Gather also counts from the end, which `nn.Embedding` refuses."""
    path = table.place.path if isinstance(table, StateTensor) else ""
    is_embedding = re.search("(?i)weight$|emb", path) or (
        path and context.origin.scope and not is_key(path)
    )
    if not is_embedding or len(shape := stored_shape(table)) != 2 or context.node["axis"] != 0:
        return None
    if is_constant(indices) and (content(indices) < 0).any():
        return None
    if not _is_whole_module(context, table, indices) and _may_be_negative(context, indices):
        return None
    context.facts.tables.append(table)
    made_by = constructor("nn.Embedding", {"num_embeddings": shape[0], "embedding_dim": shape[1]})
    return new_layer(context, "embedding", made_by, indices, {"weight": table})


def _is_whole_module(context: PatternContext, table: Symbol, indices: Symbol) -> bool:
    """Whether the lookup ran in the table's own module, on indices that came from outside."""
    scope, maker = context.origin.scope, context.builder.makers.get(indices)
    is_own = (
        bool(scope) and isinstance(table, StateTensor) and table.place.owner == scope[-1].module
    )
    return is_own and not (maker and maker.scope == scope)


def _may_be_negative(context: PatternContext, indices: Symbol) -> bool:
    """Whether the integers come from a difference, as relative positions do."""
    waiting, seen = [indices], {indices}
    while waiting and len(seen) < _MAX_SOURCES:
        maker = context.builder.makers.get(waiting.pop())
        if not maker or maker.op_type in ("Shape", "Abs"):
            continue
        operands = [x for x in maker.inputs if x and not x.is_floating and x not in seen]
        if maker.op_type in ("Sub", "Neg") or (
            maker.op_type in ("Add", "Mul", "Range")
            and any(x.is_number and x.const < 0 for x in operands)
        ):
            return True
        waiting += operands
        seen.update(operands)
    return False
