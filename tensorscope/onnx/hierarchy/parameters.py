"""What each stored tensor was in the original model: its path, its owner and its part there."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

import onnx_ir as ir

from tensorscope.codegen.names import UniqueNames
from tensorscope.onnx.graph_walk import graphs
from tensorscope.onnx.hierarchy.constant_weights import (
    LARGE,
    PADDLE_WEIGHT,
    constant_weights,
    float_constants,
)
from tensorscope.onnx.hierarchy.scopes import Origin, shared
from tensorscope.onnx.hierarchy.weight_roles import role_of

_RENAMED = re.compile(r"(onnx::\w+?_\d+|val_\d+|_v_\d+|\d+)(_quantized|_scale|_zero_point)?")


@dataclass(frozen=True, slots=True)
class Place:
    """Where a stored tensor was in the original model."""

    path: str  # unique in the model; as in the original's state dict, where that can be known
    owner: str  # a module's path
    category: str  # "parameter", "buffer" or "constant"
    transposed: bool = False  # the exporter stored a Linear's weight as (in, out)


def places(model: ir.Model, origins: Mapping[ir.Node, Origin]) -> dict[ir.Value, Place]:
    """Every weight's place, in the file's order. `onnx::MatMul_34` becomes `fc.weight`."""
    weights = constant_weights(model)
    stored: dict[ir.Value, ir.TensorProtocol] = {}
    for graph in graphs(model):
        stored |= {x: t for x in graph.initializers.values() if (t := x.const_value) is not None}
        # A large Constant is listed even if it is no weight.
        stored |= {x: t for x, t in float_constants(graph) if x in weights or t.size >= LARGE}
    uses = {value: role_of(value, tensor) for value, tensor in stored.items()}
    renamed = {value: _RENAMED.fullmatch(value.name or "") for value in stored}
    # A quantized weight's scale and zero point follow the weight, whichever node reads them.
    by_stem = {match[1]: use for v, match in renamed.items() if match and (use := uses[v])}
    paths = UniqueNames()
    kept = {value: paths.claim(value.name or "") for value in stored}
    found = {}
    for value, tensor in stored.items():
        path, match = kept[value], renamed[value]
        use = by_stem.get(match[1]) if match else uses[value]
        category = _category(tensor, use[1] if use else "", named=not match, path=path)
        if value.producer() and value not in weights:
            category = "constant"
        if match and use and (owner := origins[use[0]].module):
            path = paths.claim(f"{owner}.{use[1]}{match[2] or ''}")
            linear = use[0].op_type.startswith("MatMul") and len(tensor.shape) == 2
            found[value] = Place(path, owner, category, transposed=linear)
        elif "." in path and "/" not in path:
            found[value] = Place(path, path.rpartition(".")[0], category)
        else:
            readers = shared(origins[reader].calls for reader in value.consumers())
            found[value] = Place(path, Origin(readers).module, category)
    return found


def _category(tensor: ir.TensorProtocol, part: str, named: bool, path: str) -> str:
    if path.endswith(("running_mean", "running_var", "_scale", "_zero_point")) and (
        "." in path or not named
    ):
        return "buffer"
    if path.endswith((".weight", ".bias")):
        return "parameter"
    if part:
        return "buffer" if part.startswith("running") or not tensor.shape.dims else "parameter"
    if tensor.dtype.is_floating_point() and (tensor.size > 1 or PADDLE_WEIGHT.fullmatch(path)):
        return "parameter" if named or len(tensor.shape) > 1 else "constant"
    return "buffer" if named and "." in path and "/" not in path else "constant"
