"""Products with a stored matrix as `nn.Linear`, and lookups in one as `nn.Embedding`."""

import re
from dataclasses import replace

import torch

from tensorscope.onnx.convert.constructors import constructor
from tensorscope.onnx.convert.patterns.context import Site, either_way
from tensorscope.onnx.convert.patterns.layers import (
    Applied,
    Layer,
    apply,
    fits,
    new_layer,
    stored_shape,
)
from tensorscope.onnx.convert.state_tensors import Weight, content, is_constant, is_key
from tensorscope.onnx.lowering.symbols import Value

_MAX_SOURCES = 64


def linear(site: Site, x: Value, matrix: Value, bias: Value | None = None) -> Value | None:
    node, transposed = site.node, not site.node.get("transB")
    if node.get("transA") or node.get("alpha", 1) != 1 or (bias and node.get("beta") != 1):
        return None
    flip = site.node.maker(matrix, "Transpose")
    if flip and flip.inputs[0] and flip.attributes.get("perm", [1, 0]) == [1, 0]:
        matrix, transposed = flip.inputs[0], not transposed
    if len(shape := stored_shape(matrix)) != 2 or x.tensor is not None:
        return None
    outputs, inputs = shape[::-1] if transposed else shape
    if bias and stored_shape(bias) != [outputs]:
        return None
    if transposed and isinstance(matrix, Weight) and not matrix.only_multiplies:
        return None
    for table in site.history.tables if transposed else ():
        # Folding a tied head's transpose leaves a copy of the embedding in the file.
        is_alike = stored_shape(table) == [outputs, inputs] and table.dtype == matrix.dtype
        if transposed and is_alike and torch.equal(content(table), content(matrix).T):
            matrix, transposed = table, False
    sizes = {"in_features": inputs, "out_features": outputs}
    made_by = constructor("nn.Linear", sizes, bias=(bool(bias), True))
    parts = {"weight": matrix, "bias": bias}
    return new_layer(site, "linear", made_by, x, parts, transposed=transposed, outputs=outputs)


def add_bias(site: Site, a: Value, b: Value) -> Value | None:
    """A Linear or a LayerNorm again, with the bias that is added to its result."""
    for y, bias in either_way([a, b]):
        if not isinstance(y, Applied) or y not in site.unshared or "bias" in y.layer.parts:
            continue
        old = y.layer
        if stored_shape(bias) == [old.outputs] and fits(site, "bias", bias, old.parts["weight"]):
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
            return apply(site, new, y.input)
    return None


def embedding(site: Site, table: Value, indices: Value) -> Value | None:
    """Gather also counts from the end, which `nn.Embedding` refuses."""
    path = table.place.path if isinstance(table, Weight) else ""
    is_embedding = re.search("(?i)weight$|emb", path) or (
        path and site.origin.scope and not is_key(path)
    )
    if not is_embedding or len(shape := stored_shape(table)) != 2 or site.node["axis"] != 0:
        return None
    if is_constant(indices) and (content(indices) < 0).any():
        return None
    if not _is_whole_module(site, table, indices) and _may_be_negative(site, indices):
        return None
    site.history.tables.append(table)
    made_by = constructor("nn.Embedding", {"num_embeddings": shape[0], "embedding_dim": shape[1]})
    return new_layer(site, "embedding", made_by, indices, {"weight": table})


def _is_whole_module(site: Site, table: Value, indices: Value) -> bool:
    """Whether the lookup ran in the table's own module, on indices that came from outside."""
    scope, maker = site.origin.scope, site.draft.makers.get(indices)
    is_own = bool(scope) and isinstance(table, Weight) and table.place.owner == scope[-1].module
    return is_own and not (maker and maker.scope == scope)


def _may_be_negative(site: Site, indices: Value) -> bool:
    """Whether the integers come from a difference, as relative positions do."""
    waiting, seen = [indices], {indices}
    while waiting and len(seen) < _MAX_SOURCES:
        maker = site.draft.makers.get(waiting.pop())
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
