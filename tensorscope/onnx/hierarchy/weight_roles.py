"""The part that a stored tensor plays in the nodes that read it, such as `bias`."""

import onnx_ir as ir

PASS_THROUGH = ("Identity", "Cast", "DequantizeLinear")
_AFFINE = {1: "weight", 2: "bias"}
_ROLES = {
    **dict.fromkeys(("Conv", "ConvTranspose", "Gemm"), _AFFINE),
    **dict.fromkeys(("LayerNormalization", "InstanceNormalization", "GroupNormalization"), _AFFINE),
    **{op: {1: "weight"} for op in ("MatMul", "MatMulInteger", "ConvInteger", "PRelu")},
    "RMSNormalization": {1: "weight"},
    "BatchNormalization": {**_AFFINE, 3: "running_mean", 4: "running_var"},
    "Gather": {0: "weight"},
}


def role_of(value: ir.Value, tensor: ir.TensorProtocol) -> tuple[ir.Node, str] | None:
    """The first node in which the tensor plays a known part, and that part."""
    direct = list(value.uses())
    passed = [n.outputs[0] for n, i in direct if n.op_type in PASS_THROUGH and i == 0 and n.outputs]
    for node, index in (*direct, *(use for output in passed for use in output.uses())):
        is_table = tensor.dtype.bitwidth < 64 if tensor.dtype.is_integer() else True
        if node.op_type == "Gather" and not (is_table and len(tensor.shape) == 2):
            continue
        if node.op_type == "InstanceNormalization" and (value.name or "").startswith("val_"):
            continue  # ones and zeros that the dynamo exporter made up, as for a GroupNorm
        if part := _ROLES.get(node.op_type, {}).get(index):
            return node, part
    return None
