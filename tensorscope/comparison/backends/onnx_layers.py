"""The layers of a quantised file: each node together with those that quantise for it.

A quantiser puts up to six nodes in the place of one. Taken together they read and make the floats
that the original node did, so the two can be paired, and all their rounding is that layer's.
"""

import functools
import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import onnx_ir as ir
import torch

from tensorscope.comparison.backends.onnx_node_runner import reads
from tensorscope.comparison.backends.onnx_rewrites import DEQUANTISE, QUANTISE, operand, stored_in
from tensorscope.comparison.outline import Activation, Rounding, UsedWeight
from tensorscope.onnx.graph_walk import constant, subgraphs
from tensorscope.onnx.hierarchy.parameters import Place
from tensorscope.onnx.ops.fused_quantized import dequantize_blocks
from tensorscope.onnx.ops.quantization import along_axis
from tensorscope.onnx.reader.weights import dtype_name, to_torch

_DYNAMIC = "DynamicQuantizeLinear"
_INTEGER = {"MatMulInteger": "MatMul", "ConvInteger": "Conv"}
# Kernels that dequantise inside: the float op, and where its weights' codes, scales and zeros are.
_FUSED: dict[str, tuple[str, Sequence[tuple[int, int, int]]]] = {
    "DynamicQuantizeMatMul": ("MatMul", [(1, 2, 3)]),
    "MatMulIntegerToFloat": ("MatMul", [(1, 3, 5)]),
    "QAttention": ("Attention", [(1, 4, 7)]),
    "DynamicQuantizeLSTM": ("LSTM", [(1, 8, 9), (2, 10, 11)]),
    "QEmbedLayerNormalization": (
        "EmbedLayerNormalization",
        [(x, x + 6, x + 11) for x in (2, 3, 4)],
    ),
}
_BLOCKS = {"MatMulNBits": "MatMul", "GatherBlockQuantized": "Gather"}
_VALUE_SUFFIX = re.compile(r"(_quantized|_QuantizeLinear_Input|_DequantizeLinear_Output)+$")
_WEIGHT_SUFFIX = re.compile(r"(_Transposed(_\d+)?)?(_quantized|_Q[248])?$")
_QUANTISED = re.compile("^QLinear|^QGemm|^QAttention|[Qq]uantize|Integer|NBits")
_MAX_BITS = 16  # a bias in int32 is as good as exact


class Layers:
    """What each node of a file stands for. In a float file, that is itself.

    Attributes:
        hidden: The nodes that only serve another.
    """

    def __init__(
        self,
        ran: Sequence[ir.Node],
        seen: Mapping[ir.Value, Activation],
        places: Mapping[ir.Value, Place],
        weights: Mapping[ir.Value, UsedWeight],
    ) -> None:
        self._weights, self._seen, self._places = dict(weights), seen, places
        self._floats: dict[ir.Value, ir.Value] = {}  # for a rounded operand, what it was before
        self._rounded: dict[ir.Value, Rounding] = {}
        self._roundings: dict[ir.Node, list[Rounding]] = {}
        self._results: dict[ir.Value, ir.Value] = {}  # for a node's output, its layer's
        self._parts: dict[ir.Node, list[ir.Node]] = {}  # whose weights the layer reads too
        self.hidden: set[ir.Node] = set()
        self._unread: set[ir.Value] = set()  # scales and zero points
        self._finished = {x for x in ran if all(y in seen for y in x.outputs)}
        for node in (x for x in ran if x not in self.hidden):
            self._take(node)

    def inputs(self, node: ir.Node) -> list[Activation]:
        values = (self._floats.get(x, x) for x in reads(node) if x not in self._unread)
        return [self._seen[x] for x in values if x in self._seen and x not in self._weights]

    def weights(self, node: ir.Node) -> list[UsedWeight]:
        values = (x for x in self._operands(node) if x not in self._unread)
        return [self._weights[x] for x in values if x in self._weights]

    def results(self, node: ir.Node) -> list[ir.Value]:
        return [self._results.get(x, x) for x in node.outputs]

    def op(self, node: ir.Node) -> str:
        names = _INTEGER | _BLOCKS | {key: name for key, (name, _) in _FUSED.items()}
        return names.get(node.op_type, node.op_type)

    def roundings(self, node: ir.Node) -> list[Rounding]:
        given = (self._rounded[x] for x in self._operands(node) if x in self._rounded)
        return [*given, *self._roundings.get(node, ())]

    def _operands(self, node: ir.Node) -> list[ir.Value]:
        stored = (x for part in self._parts.get(node, ()) for x in reads(part) if constant(x))
        return [*reads(node), *stored]

    def _take(self, node: ir.Node) -> None:
        if node not in self._finished:
            return
        if node.op_type == DEQUANTISE:
            self._take_dequantiser(node)
        elif node.op_type == _DYNAMIC and (source := node.inputs[0]) is not None:
            self.hidden.add(node)
            self._unread.update(node.outputs[1:])
            self._floats[node.outputs[0]] = source
            self._rounded[node.outputs[0]] = Rounding("input", "uint8", 8, self._seen.get(source))
        elif node.op_type in _INTEGER:
            self._take_integer_product(node)
        elif node.op_type in _FUSED:
            for positions in _FUSED[node.op_type][1]:
                codes, scale, zero = (operand(node, x) for x in positions)
                self._take_weight(codes, codes, scale, zero, axis=-1)
            if node.op_type.startswith("Dynamic") and (source := node.inputs[0]):
                self._add(node, Rounding("input", "uint8", 8, self._seen.get(source)))
        elif node.op_type in _BLOCKS:
            self._take_blocks(node)
        elif _is_quantised(node) and node.op_type != QUANTISE:
            self._add(node, Rounding("output", "int8", 8))

    def _take_dequantiser(self, node: ir.Node) -> None:
        codes, scale, zero = (operand(node, x) for x in range(3))
        assert codes is not None
        result, before = node.outputs[0], codes.producer()
        is_undone = before is not None and before.op_type == QUANTISE
        source = before.inputs[0] if before and is_undone else codes
        assert source is not None
        layer, attributes = source.producer(), node.attributes
        axis, block = attributes.get_int("axis", 1), attributes.get_int("block_size", 0)
        if constant(source) is not None and not result.is_graph_output():
            if not self._take_weight(result, source, scale, zero, axis, block):
                self._add(node, _rounding(scale, zero, None, None))
                return
        elif is_undone and source in self._seen:
            rounding = _rounding(scale, zero, None, self._seen[source])
            is_alone = len(source.uses()) == len(codes.uses()) == 1 and not source.is_graph_output()
            if layer and is_alone and self._owns_its_rounding(layer, result):
                self._add(layer, replace(rounding, role="output"))
                self._end_at(source, result)
            elif result.is_graph_output():
                self._add(node, rounding)
                return
            else:
                self._floats[result] = self._floats.get(source, source)
                self._rounded[result] = rounding
        elif layer and layer not in self.hidden and len(codes.uses()) == 1:
            # Codes were looked up in a table, or moved, before they were dequantised.
            table = layer.inputs[0]
            if not (_is_single(scale) and self._take_weight(table, table, scale, zero)):
                self._add(layer, replace(_rounding(scale, zero, None, None), role="output"))
            self._end_at(codes, result)
        else:
            if codes not in self._rounded:
                self._add(node, _rounding(scale, zero, None, None))
            return
        self.hidden.add(node)
        if before and is_undone and all(x.op_type == DEQUANTISE for x in codes.consumers()):
            self.hidden.add(before)

    def _owns_its_rounding(self, layer: ir.Node, rounded: ir.Value) -> bool:
        """A float op's result is rounded for the sake of its reader, if it has only one."""
        readers = rounded.consumers()
        if layer in self.hidden:
            return False
        if len(readers) != 1 or readers[0].op_type == "Identity" or rounded.is_graph_output():
            return True
        sources = (x.producer() for x in reads(layer))
        return any(x and x.op_type == DEQUANTISE for x in sources)

    def _take_integer_product(self, node: ir.Node) -> None:
        """The integer sums are cast, multiplied by both scales, and then given a bias."""
        cast = self._sole_reader(node, "Cast")
        scaled = cast and self._sole_reader(cast, "Mul")
        self._unread.update(x for x in node.inputs[2:] if x)
        both = scaled and scaled.inputs[1] and scaled.inputs[1].producer()
        if not (cast and scaled and both and both.op_type == "Mul"):
            self._add(node, Rounding("weight", "int8", 8))
            return
        codes, axis = node.inputs[1], 0 if node.op_type == "ConvInteger" else -1
        scale = next((x for x in both.inputs if x and constant(x)), None)
        if not self._take_weight(codes, codes, scale, operand(node, 3), axis):
            self._add(node, Rounding("weight", "int8", 8))
        parts, end = [cast, scaled, both], scaled
        added = self._sole_reader(scaled, "Add") if node.op_type == "ConvInteger" else None
        shaped = added and added.inputs[1] and added.inputs[1].producer()
        if added and shaped and shaped.op_type == "Reshape" and all(map(stored_in, shaped.inputs)):
            parts, end, self._parts[node] = [*parts, shaped, added], added, [shaped]
            self._unread.update(filter(None, shaped.inputs[1:]))
        self.hidden.update(parts)
        self._results[node.outputs[0]] = end.outputs[0]

    def _take_blocks(self, node: ir.Node) -> None:
        is_table, attributes = node.op_type != "MatMulNBits", node.attributes
        codes, scale, zero = node.inputs[0 if is_table else 1], operand(node, 2), operand(node, 3)
        bits, stored = attributes.get_int("bits", 4), stored_in(codes)
        self._unread.update(filter(None, (scale, zero)))
        weight = None
        if codes and stored and not is_table and stored_in(scale) and not operand(node, 4):
            shape = attributes.get_int("K", 0), attributes.get_int("N", 0)
            read = functools.partial(_unpacked, node, bits, shape)
            weight = self._register(codes, codes, shape, torch.float32, read)
        elif codes:
            self._unread.add(codes)
        self._add(node, Rounding("weight", f"int{bits}", bits, weight, is_per_tensor=False))

    def _take_weight(
        self,
        value: ir.Value | None,
        codes: ir.Value | None,
        scale: ir.Value | None,
        zero: ir.Value | None,
        axis: int = 0,
        block: int = 0,
    ) -> bool:
        """From here on `value` is read as the dequantised weight. False if that is not stored."""
        stored, step = stored_in(codes), stored_in(scale)
        if not (value and codes and scale and stored and step) or (zero and not stored_in(zero)):
            return False
        self._unread.update(filter(None, (scale, zero)))
        rounding = _rounding(scale, zero, stored.dtype, None)
        read = functools.partial(_dequantised, stored, step, stored_in(zero), axis, block)
        weight = None
        if stored.size > 1:
            shape, dtype = tuple(stored.shape.numpy()), to_torch(step).dtype
            weight = self._register(value, codes, shape, dtype, read, rounding.step)
        else:
            self._unread.add(value)
        if rounding.bits <= _MAX_BITS:
            self._rounded[value] = replace(rounding, role="weight", tensor=weight)
        return True

    def _register(
        self,
        value: ir.Value,
        codes: ir.Value,
        shape: tuple[int, ...],
        dtype: torch.dtype,
        read: Callable[[], torch.Tensor],
        step: float = math.nan,
    ) -> UsedWeight:
        place = self._places.get(codes, Place("", "", ""))
        weight = UsedWeight(_WEIGHT_SUFFIX.sub("", place.path, 1), shape, dtype, read, step)
        if len(shape) == 2 and (place.transposed or "_Transposed" in place.path):
            weight = replace(weight, shape=shape[::-1], read=lambda: read().T)
        self._weights[value] = weight
        return weight

    def _add(self, node: ir.Node, rounding: Rounding) -> None:
        self._roundings.setdefault(node, []).append(rounding)

    def _end_at(self, own: ir.Value, result: ir.Value) -> None:
        self._results[own] = result
        if not result.is_graph_output():
            self._seen[result].name = own.name or ""

    def _sole_reader(self, node: ir.Node, op: str) -> ir.Node | None:
        value = node.outputs[0]
        readers = [] if value.is_graph_output() else value.consumers()
        is_sole = len(readers) == 1 and readers[0].op_type == op and readers[0] in self._finished
        return readers[0] if is_sole else None


def original_name(value: str) -> str:
    """What a value was called before onnxruntime's quantiser renamed it."""
    return _VALUE_SUFFIX.sub("", value)


def _is_quantised(node: ir.Node) -> bool:
    """It computes with codes, or holds a graph that does."""
    inner = (x for _, body in subgraphs(node) for x in body.all_nodes())
    return any(_QUANTISED.search(x.op_type) for x in (node, *inner))


def _is_single(scale: ir.Value | None) -> bool:
    return (stored := stored_in(scale)) is not None and stored.size == 1


def _rounding(
    scale: ir.Value | None,
    zero: ir.Value | None,
    dtype: ir.DataType | None,
    tensor: Activation | None,
) -> Rounding:
    steps, zeros = stored_in(scale), stored_in(zero)
    dtype = zeros.dtype if zeros else dtype or ir.DataType.UINT8
    rounding = Rounding("input", dtype_name(dtype), dtype.bitwidth, tensor)
    if steps is None or not dtype.is_integer():
        return rounding
    step = float(to_torch(steps).max())
    if steps.size > 1:
        return replace(rounding, step=step, is_per_tensor=False)
    origin = float(to_torch(zeros).item()) if zeros else 0.0
    low, high = ((x - origin) * step for x in (dtype.min, dtype.max))
    return replace(rounding, step=step, low=low, high=high)


def _dequantised(
    stored: ir.TensorProtocol,
    scale: ir.TensorProtocol,
    zero: ir.TensorProtocol | None,
    axis: int,
    block: int,
) -> torch.Tensor:
    codes, steps = to_torch(stored).float(), to_torch(scale)
    zeros = to_torch(zero).float() if zero else torch.zeros(())
    if steps.ndim > 1 and not block:  # an LSTM has a row of scales for each direction
        step, origin = steps.unsqueeze(-2), zeros.unsqueeze(-2)
    else:
        step, origin = (along_axis(x, codes, axis, block) for x in (steps, zeros))
    if (
        zero and zero.dtype != stored.dtype and zero.dtype.is_integer()
    ):  # it is quantised as it runs
        codes = (codes / step).round().add(origin).clamp(int(zero.dtype.min), int(zero.dtype.max))
    elif stored.dtype == scale.dtype:
        return codes.to(steps.dtype)
    return ((codes - origin) * step).to(steps.dtype)


def _unpacked(node: ir.Node, bits: int, shape: tuple[int, int]) -> torch.Tensor:
    rows = [to_torch(x).reshape(shape[1], -1) for y in node.inputs[1:4] if (x := stored_in(y))]
    block = node.attributes.get_int("block_size", math.prod(shape))
    return dequantize_blocks(*rows, bits=bits, block=block)[:, : shape[0]].T.float()
