"""The type constraints of the standard, held against the types in a file. Nothing need run."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import onnx_ir as ir
from onnx.defs import OpSchema

from tensorscope.onnx.graph_walk import subgraphs
from tensorscope.onnx.hierarchy.structure import type_text
from tensorscope.onnx.lowering.registry import canonical, find_schema, opset_of
from tensorscope.onnx.lowering.schemas import infer
from tensorscope.onnx.lowering.symbols import Symbol
from tensorscope.onnx.reader.weights import dtype_name
from tensorscope.record.notation import listed

_CAST = "Put a Cast before this node, or cast in the original and export it again."
_REDECLARE = "Correct that declaration, or clear the graph's `value_info` and infer it again."


@dataclass(frozen=True)
class Mistyped:
    """A node that breaks a constraint."""

    node: str
    op_type: str
    details: str
    hint: str
    inputs: tuple[ir.Value, ...] = ()  # those at fault, if their dtypes tell them from the rest


@dataclass(frozen=True)
class _Formal:
    shares: str  # the type parameter, if every value that has it must have one dtype
    allowed: tuple[ir.DataType, ...]


def mistyped_nodes(model: ir.Model) -> list[Mistyped]:
    """The nodes whose dtypes break their operator's constraints.

    Local functions are left out: what they declare need not hold for each call.
    """
    faults: list[Mistyped] = []
    doubtful: set[ir.Value] = set()  # after a fault, a value's type is anyone's guess
    for node in model.graph.all_nodes():
        domain = canonical(node.domain)
        schema = find_schema(domain, node.op_type, opset_of(domain, model.opset_imports))
        if not doubtful.isdisjoint(node.inputs):
            doubtful.update(node.outputs)
        elif schema and (fault := next(_faults(node, schema), None)):
            faults.append(fault)
            doubtful.update(node.outputs)
    return faults


def _faults(node: ir.Node, schema: OpSchema) -> Iterator[Mistyped]:
    takes, makes = _formals(schema)
    inputs = list(_tensors(node.inputs, takes))

    def mistyped(details: str, formal: _Formal, *faulty: ir.Value) -> Mistyped:
        sound = {x.dtype for x, other in inputs if other != formal}
        distinct = faulty if sound.isdisjoint(x.dtype for x in faulty) else ()
        return Mistyped(node.name or "", node.op_type, details, _CAST, distinct)

    bound: dict[str, ir.Value] = {}
    for x, formal in inputs:
        if formal.allowed and x.dtype not in formal.allowed:
            allowed = listed(map(dtype_name, formal.allowed), "or", most=12)
            details = f"{_is(x)}, but at this opset {node.op_type} takes {allowed} there."
            yield mistyped(details, formal, x)
        elif formal.shares and (first := bound.setdefault(formal.shares, x)).dtype != x.dtype:
            details = f"{_is(first)} but {_is(x)}, and ONNX does not promote as torch does."
            yield mistyped(details, formal, first, x)
    for y, formal in _tensors(node.outputs, makes):
        made = bound[formal.shares].dtype if formal.shares in bound else _inferred(y, node, schema)
        if made and y.dtype != made:
            details = f"The file declares that {_is(y)}, but this node makes {dtype_name(made)}."
            yield Mistyped(node.name or "", node.op_type, details, _REDECLARE)


def _inferred(output: ir.Value, node: ir.Node, schema: OpSchema) -> ir.DataType | None:
    """The dtype of an output that does not follow an input's, such as a Cast's."""
    if node.op_type == "Constant" or any(subgraphs(node)):
        return None
    inputs = [Symbol("", type=x.type, dims=x.shape) if x else None for x in node.inputs]
    made = infer(schema, node, node.attributes, inputs, schema.since_version)
    kind = made[node.outputs.index(output)].type
    return kind.dtype if isinstance(kind, ir.TensorType) else None


def _tensors(
    values: Sequence[ir.Value | None], formals: Sequence[_Formal]
) -> Iterator[tuple[ir.Value, _Formal]]:
    """Those of a known dtype. The last formal may stand for any number of them."""
    for index, value in enumerate(values if formals else ()):
        if value is not None and isinstance(value.type, ir.TensorType) and value.dtype:
            yield value, formals[min(index, len(formals) - 1)]


@functools.lru_cache(maxsize=4096)
def _formals(schema: OpSchema) -> tuple[list[_Formal], list[_Formal]]:
    def read(formal: OpSchema.FormalParameter) -> _Formal:
        types = formal.types
        allowed = tuple(dtype for dtype in ir.DataType if f"tensor({dtype.name.lower()})" in types)
        return _Formal(formal.type_str if formal.is_homogeneous else "", allowed)

    return [*map(read, schema.inputs)], [*map(read, schema.outputs)]


def _is(value: ir.Value) -> str:
    return f"`{value.name}` is {type_text(value.type)}"
