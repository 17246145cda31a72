"""Finds which layers of a float ONNX file a quantised or half-precision copy has changed.

Quantisers and converters keep the names of the tensors between layers, so the two graphs are tied
together by those. Whatever lies between two such tensors is one layer on both sides.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field

import onnx_ir as ir
from onnxruntime.quantization.registry import QDQRegistry, QLinearOpsRegistry

from tensorscope.comparison.backends.onnx_node_runner import reads
from tensorscope.onnx.graph_walk import subgraphs

HALF = (ir.DataType.FLOAT16, ir.DataType.BFLOAT16)
_INTEGER_OP = re.compile(r"^Q[A-Z]|[Qq]uant|Integer|NBits|Bnb4|Fp4")
_TAKES_SCALE = re.compile(r"^Q[A-Z]|^DequantizeLinear$")  # as the two inputs after the tensor
_PRODUCTS = ("MatMul", "Gemm", "Conv")
# onnxruntime quantises these only if their input is quantised already.
_FOLLOWERS = {"Reshape", "Transpose", "Squeeze", "Unsqueeze", "Flatten", "Resize", "MaxPool"}
_FOLLOWERS |= {"Relu", "Clip", "Gather", "GatherElements"}
_QDQ_FOLLOWERS = {"AveragePool", "Slice", "TopK"}
_OPERATOR_FOLLOWERS = {"GlobalAveragePool", "Pad"}
_QUANTISED_BY_DEFAULT = {*QDQRegistry, *QLinearOpsRegistry}


@dataclass
class Counterpart:
    """What stands for one of the reference's tensors in the candidate.

    Attributes:
        plain: Its unquantised value, as the layer that makes it gives it.
        rounded: The same after each pair of QuantizeLinear and DequantizeLinear.
        integers: The integers that a quantised operator gives, with their scale and zero point.
    """

    plain: ir.Value | None = None
    rounded: list[ir.Value] = field(default_factory=list)
    integers: tuple[ir.Value, ...] = ()

    @property
    def values(self) -> list[ir.Value]:
        return [*filter(None, [self.plain]), *self.rounded, *self.integers[:1]]


@dataclass(eq=False)
class Layer:
    """Nodes of the reference that the candidate computes in a lower precision.

    Attributes:
        nodes: The last one gives the layer's outputs. Those that make its constants are here too.
        named: Those of them that a quantiser or converter has to be told to leave alone.
        replacement: The candidate's nodes.
        follows: The layer that it is quantised with, if it has no say of its own.
    """

    nodes: list[ir.Node]
    inputs: list[ir.Value]
    named: list[ir.Node]
    replacement: list[ir.Node]
    is_half: bool
    follows: "Layer | None" = None

    @property
    def outputs(self) -> list[ir.Value]:
        return list(self.nodes[-1].outputs)


class ChangedLayers:
    """The layers in which a candidate differs from its reference by precision.

    Attributes:
        counterparts: For each of the reference's tensors that the candidate has too.
        layers: In running order.
        keeps_casts: Whether a tensor between two float nodes of a half-precision file is still
            cast down and up, as by onnxruntime's converter. onnxconverter-common drops such pairs.
    """

    def __init__(self, reference: ir.Graph, candidate: ir.Graph) -> None:
        self._constants = _constants(reference)
        made = [*candidate.inputs, *(x for node in candidate for x in node.outputs)]
        self._theirs = {x.name: x for x in made}
        self.counterparts: dict[ir.Value, Counterpart] = {}
        for value in (*reference.inputs, *(x for node in reference for x in node.outputs)):
            # A converter rounds what a node makes of constants, whichever layer reads it.
            is_half = (theirs := self._theirs.get(value.name)) is not None and theirs.dtype in HALF
            is_own = is_half or value not in self._constants
            if is_own and (found := self._counterpart(value)).values:
                self.counterparts[value] = found
        self._ends = {x for found in self.counterparts.values() for x in found.values}
        self._position = {node: number for number, node in enumerate(reference)}
        self._makers: dict[ir.Value, Layer] = {}
        self.layers: list[Layer] = []
        for node in reference:
            if layer := self._layer(node):
                self.layers.append(layer)
                self._makers |= dict.fromkeys(layer.outputs, layer)
        self.layers = _without_bystanders(self.layers)
        self.keeps_casts = not any(
            cast.name == f"{x.name}_cast_to_{reader.name}"  # onnxconverter-common's name for it
            for x in candidate.inputs
            for cast in x.consumers()
            for reader in cast.outputs[0].consumers()
        )

    def _counterpart(self, value: ir.Value) -> Counterpart:
        found, node = Counterpart(self._theirs.get(value.name)), value.producer()
        integers = self._theirs.get(f"{value.name}_quantized")
        if integers and "QuantizeLinear" not in _op(integers):
            found.integers = _with_scale(integers)
        elif node and node.op_type in ("Relu", "Clip") and _op(found.plain) != node.op_type:
            # The quantiser dropped it, since the range of the layer's integers does the same.
            before = self.counterparts.get(node.inputs[0])  # type: ignore[arg-type]
            if before and before.integers and not before.plain:
                found.integers = self.counterparts.pop(node.inputs[0]).integers  # type: ignore[arg-type]
        plain = found.plain
        if _op(plain) == "DequantizeLinear" and _op(_source(plain)) == "QuantizeLinear":
            found.plain = _source(_source(plain))  # an output of the file keeps its name
        quantisers = (x for x in found.plain.consumers()) if found.plain else ()
        found.rounded = [
            y.outputs[0]
            for x in quantisers
            if x.op_type == "QuantizeLinear"
            for y in x.outputs[0].consumers()
            if y.op_type == "DequantizeLinear"
        ]
        return found

    def _layer(self, last: ir.Node) -> Layer | None:
        results = [self.counterparts[x] for x in last.outputs if x in self.counterparts]
        written = [x.integers[0] if x.integers else x.plain for x in results]
        if not results or any(subgraphs(last)) or self._constants.issuperset(last.outputs):
            return None
        nodes, inputs = _back_to(last, self.counterparts)
        ends = self._ends.difference(written)
        theirs = [_back_to(x.producer(), ends) for x in written if x and x.producer()]  # type: ignore[arg-type]
        replacement, read = [x for y, _ in theirs for x in y], [x for _, y in theirs for x in y]
        is_half = any(x and x.dtype in HALF for y in replacement for x in (*y.inputs, *y.outputs))
        is_half = is_half and not any(x and x.dtype in HALF for x in (*last.inputs, *last.outputs))
        is_integer = any(x.integers for x in results)
        is_quantised = is_integer or any(_INTEGER_OP.search(x.op_type) for x in replacement)
        nodes.sort(key=self._position.__getitem__)
        active = [x for x in nodes if not self._constants.issuperset(x.outputs)]
        if not (is_half or is_quantised or self._is_between_roundings(active[0], read, results)):
            return None
        if is_half:
            return Layer(nodes, inputs, active, replacement, True)
        passive = _FOLLOWERS | (_OPERATOR_FOLLOWERS if is_integer else _QDQ_FOLLOWERS)
        named = [x for x in active if x.op_type not in passive or x.inputs[0] in self._constants]
        follows = None if named else self._makers.get(active[0].inputs[0])  # type: ignore[arg-type]
        return Layer(nodes, inputs, named or active, replacement, False, follows)

    def _is_between_roundings(
        self, node: ir.Node, read: list[ir.Value], results: list[Counterpart]
    ) -> bool:
        """In the QDQ format, such a node stands for a quantised operator."""
        floats = list(filter(_may_be_float, node.inputs))
        data = floats[:1] if node.op_type in _FOLLOWERS else floats
        rounded = (
            x in self.counterparts and {*self.counterparts[x].rounded} & {*read} for x in data
        )
        is_rounded = node.op_type in _PRODUCTS or any(x.rounded for x in results)
        return bool(data) and all(rounded) and is_rounded


def _without_bystanders(layers: list[Layer]) -> list[Layer]:
    """In a QDQ file a float node looks quantised if its neighbours round all its tensors."""
    doubtful = {
        x
        for x in layers
        if not x.is_half
        and _QUANTISED_BY_DEFAULT.isdisjoint(node.op_type for node in x.named)
        and not any(_INTEGER_OP.search(node.op_type) for node in x.replacement)
    }
    rounded = {y for x in layers if x not in doubtful for y in (*x.inputs, *x.outputs)}
    bystanders = {
        x
        for x in doubtful
        if all(y in rounded for y in (*x.inputs, *x.outputs) if _may_be_float(y))
    }
    return [x for x in layers if x not in bystanders]


def _constants(graph: ir.Graph) -> set[ir.Value]:
    """The initializers, and all that is computed from them alone, but by no layer: a position
    embedding is quantised like any other."""
    found = set(graph.initializers.values())
    for node in graph:
        is_layer = node.op_type in (*_PRODUCTS, "Gather") and _may_be_float(node.inputs[0])
        if found.issuperset(reads(node)) and not (is_layer or node.op_type.startswith("Random")):
            found.update(node.outputs)
    return found


def _back_to(
    last: ir.Node, ends: "dict[ir.Value, Counterpart] | set[ir.Value]"
) -> tuple[list[ir.Node], list[ir.Value]]:
    """A node with all that feeds it from the `ends` on, and those of the ends that they read."""
    nodes, inputs = [last], []
    for node in nodes:
        for value in reads(node):
            if value in ends:
                inputs.append(value)
            elif (producer := value.producer()) is not None and producer not in nodes:
                nodes.append(producer)
    return nodes, list(dict.fromkeys(inputs))


def _with_scale(integers: ir.Value) -> tuple[ir.Value, ...]:
    """Empty if nothing tells what the integers stand for."""
    return next(((integers, *x) for x in _scales(integers)), ())


def _scales(integers: ir.Value) -> Iterator[list[ir.Value]]:
    for node, position in integers.uses():
        if _TAKES_SCALE.search(node.op_type):
            yield [x for x in node.inputs[position + 1 : position + 3] if x is not None]
        elif position == 0 and not _INTEGER_OP.search(node.op_type):
            yield from _scales(node.outputs[0])


def _may_be_float(value: ir.Value | None) -> bool:
    return value is not None and (value.dtype is None or value.dtype.is_floating_point())


def _op(value: ir.Value | None) -> str:
    return node.op_type if value and (node := value.producer()) else ""


def _source(value: ir.Value | None) -> ir.Value | None:
    return node.inputs[0] if value and (node := value.producer()) else None
