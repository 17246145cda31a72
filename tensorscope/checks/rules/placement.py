"""Tensors that meet in one op must be on one device."""

from collections.abc import Sequence

from tensorscope.checks.catalog import define
from tensorscope.checks.operands import Device, Operand
from tensorscope.checks.registry import EVERY_OP, Violations, rule
from tensorscope.record.op_traits import TAKES_TEMPLATE

DEVICE_MISMATCH = define("device-mismatch", "The operands must be on the same device.")
META_TENSOR = define("meta-tensor", "A tensor on the meta device has a shape but no values.")

# These move data, take a tensor only as a template for their result, or want one on the CPU.
_CROSSES_DEVICES = TAKES_TEMPLATE | {"copy_", "setitem", "set_data", "new_tensor", "tensor_split"}
_CROSSES_DEVICES |= {"ctc_loss", "_pack_padded_sequence", "_pad_packed_sequence"}
_CROSSES_DEVICES |= {"backward", "grad"}
_CROSSES_DEVICES |= {"broadcast_tensors", "_nested_view_from_jagged", "_nested_from_padded_tensor"}
_TAKES_CPU_INDICES = {"getitem", "index", "index_put", "index_put_"}


@rule(EVERY_OP)
def one_device(op: str, operands: Sequence[Operand]) -> Violations:
    if op in _CROSSES_DEVICES:
        return
    if op in _TAKES_CPU_INDICES:
        operands = [operands[0], *(x for x in operands[1:] if x.device.type != "cpu")]
    # A 0-d CPU tensor counts as a number.
    placed = [x for x in operands if x.ndim or x.device.type != "cpu"]
    other = next((x for x in placed if x.device != placed[0].device), None)
    if other is None:
        return
    first = placed[0]
    details = f"{first} is on {first.device} but {other} is on {other.device}."
    check = META_TENSOR if "meta" in (first.device.type, other.device.type) else DEVICE_MISMATCH
    yield check(details, Device(first, other.device), Device(other, first.device))
