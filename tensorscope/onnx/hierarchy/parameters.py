"""What each stored tensor was in the original model: its path, its owner and its part there."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import onnx_ir as ir

from tensorscope.codegen.names import UniqueNames
from tensorscope.onnx.graph_walk import constant, graphs
from tensorscope.onnx.hierarchy.scopes import Origin, shared

_LARGE = 1024  # elements; a Constant of this size is listed, whatever reads it
_PADDLE_WEIGHT = re.compile(r"[^/]+\.[wb]_\d+")
_TORCH_CONSTANT = re.compile(r".*/Constant(_\d+)?_output_0")
_RENAMED = re.compile(r"(onnx::\w+?_\d+|val_\d+|_v_\d+|\d+)(_quantized|_scale|_zero_point)?")
_PASS_THROUGH = ("Identity", "Cast", "DequantizeLinear")
_RESHAPING = (*_PASS_THROUGH, "Reshape", "Unsqueeze", "Transpose")
_TAKES_WEIGHTS = ("Add", "Mul", "LSTM", "GRU", "RNN")
_AFFINE = {1: "weight", 2: "bias"}
_ROLES = {
    **dict.fromkeys(("Conv", "ConvTranspose", "Gemm"), _AFFINE),
    **dict.fromkeys(("LayerNormalization", "InstanceNormalization", "GroupNormalization"), _AFFINE),
    **{op: {1: "weight"} for op in ("MatMul", "MatMulInteger", "ConvInteger", "PRelu")},
    "RMSNormalization": {1: "weight"},
    "BatchNormalization": {**_AFFINE, 3: "running_mean", 4: "running_var"},
    "Gather": {0: "weight"},
}


@dataclass(frozen=True, slots=True)
class Place:
    """Where a stored tensor was in the original model."""

    path: str  # unique in the model; as in the original's state dict, where that can be known
    owner: str  # a module's path
    category: str  # "parameter", "buffer" or "constant"
    transposed: bool = False  # the exporter stored a Linear's weight as (in, out)


def constant_weights(model: ir.Model) -> set[ir.Value]:
    """The results of the Constant nodes that hold weights, as all of Paddle's exports have them."""
    floats = dict(pair for graph in graphs(model) for pair in _floats(graph))
    if any(graph.initializers for graph in graphs(model)):
        # Torch's exporters make an initializer of each weight.
        is_torch = model.producer_name == "pytorch"
        floats = {
            value: tensor
            for value, tensor in floats.items()
            if not (is_torch or _TORCH_CONSTANT.fullmatch(value.name or ""))
        }
    weights = {
        value
        for value, tensor in floats.items()
        if tensor.size >= _LARGE
        or _PADDLE_WEIGHT.fullmatch(value.name or "")
        # Exporters make up the ones and zeros of an instance norm, to write a group norm with it.
        or ((use := _use(value, tensor)) and use[0].op_type != "InstanceNormalization")
    }
    # Only beside such weights is a small tensor that is added taken for a bias.
    others = (x for x, tensor in floats.items() if weights and tensor.size > 1)
    return weights | set(filter(_is_applied, others))


def _floats(graph: ir.Graph) -> Iterator[tuple[ir.Value, ir.TensorProtocol]]:
    """The results of its Constant nodes that are floating and have axes."""
    for value in (x for node in graph if node.op_type == "Constant" for x in node.outputs):
        tensor = constant(value)
        if tensor is not None and tensor.dtype.is_floating_point() and tensor.shape.dims:
            yield value, tensor


def _is_applied(value: ir.Value) -> bool:
    passed = (x for n, i in value.uses() if n.op_type in _RESHAPING and i == 0 for x in n.outputs)
    return any(node.op_type in _TAKES_WEIGHTS for x in (value, *passed) for node in x.consumers())


def places(model: ir.Model, origins: Mapping[ir.Node, Origin]) -> dict[ir.Value, Place]:
    """Every weight's place, in the file's order. `onnx::MatMul_34` becomes `fc.weight`."""
    weights = constant_weights(model)
    stored: dict[ir.Value, ir.TensorProtocol] = {}
    for graph in graphs(model):
        stored |= {x: t for x in graph.initializers.values() if (t := x.const_value) is not None}
        stored |= {x: t for x, t in _floats(graph) if x in weights or t.size >= _LARGE}
    uses = {value: _use(value, tensor) for value, tensor in stored.items()}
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


def _use(value: ir.Value, tensor: ir.TensorProtocol) -> tuple[ir.Node, str] | None:
    """The first node in which the tensor plays a known part, and that part."""
    direct = list(value.uses())
    passed = [
        n.outputs[0] for n, i in direct if n.op_type in _PASS_THROUGH and i == 0 and n.outputs
    ]
    for node, index in (*direct, *(use for output in passed for use in output.uses())):
        is_table = tensor.dtype.bitwidth < 64 if tensor.dtype.is_integer() else True
        if node.op_type == "Gather" and not (is_table and len(tensor.shape) == 2):
            continue
        if node.op_type == "InstanceNormalization" and (value.name or "").startswith("val_"):
            continue  # ones and zeros that the dynamo exporter made up, as for a GroupNorm
        if part := _ROLES.get(node.op_type, {}).get(index):
            return node, part
    return None


def _category(tensor: ir.TensorProtocol, part: str, named: bool, path: str) -> str:
    if path.endswith(("running_mean", "running_var", "_scale", "_zero_point")) and (
        "." in path or not named
    ):
        return "buffer"
    if path.endswith((".weight", ".bias")):
        return "parameter"
    if part:
        return "buffer" if part.startswith("running") or not tensor.shape.dims else "parameter"
    if tensor.dtype.is_floating_point() and (tensor.size > 1 or _PADDLE_WEIGHT.fullmatch(path)):
        return "parameter" if named or len(tensor.shape) > 1 else "constant"
    return "buffer" if named and "." in path and "/" not in path else "constant"
