"""An extracted function as a local function of an ONNX model."""

from collections.abc import Iterator, Sequence

import onnx

from tensorscope.errors import UsageError
from tensorscope.extraction.extracted import DOMAIN, LOCAL_NAMES, ExtractedModule, signature_of
from tensorscope.extraction.onnx_export import export
from tensorscope.extraction.signature import Signature
from tensorscope.record.notation import counted, listed

_FIRST_WITH_FUNCTIONS = 8  # of the IR versions


def add_to_model(
    function: ExtractedModule,
    model: onnx.ModelProto,
    inputs: Sequence[str] | None,
    outputs: Sequence[str] | None,
) -> onnx.FunctionProto:
    """The model changes only once nothing can fail."""
    if not isinstance(model, onnx.ModelProto):
        raise UsageError(
            f"Expected an onnx.ModelProto, as onnx.load gives; got a {type(model).__name__}."
        )
    wiring = [[x] if isinstance(x, str) else list(x or ()) for x in (inputs, outputs)]
    is_called = inputs is not None or outputs is not None
    if is_called:
        _check_wiring(model.graph, signature_of(function), *wiring)
    known = list(model.functions)
    definition = _define(function, _opset_of(model), known)
    _install(model, definition, known)
    if is_called:
        _add_call(model.graph, definition.name, *wiring)
    return definition


def _define(
    function: ExtractedModule, opset: int | None, known: list[onnx.FunctionProto]
) -> onnx.FunctionProto:
    inner = [x for x in function.body.modules() if isinstance(x, ExtractedModule)]
    token = LOCAL_NAMES.set({x: _define(x, opset, known).name for x in inner})
    try:
        exported = export(function, opset).model_proto
    finally:
        LOCAL_NAMES.reset(token)
    if opset not in (None, written := _opset_of(exported)):
        raise UsageError(
            f"The model has opset {opset}, and torch can only write {function.name} in {written}. "
            "Convert the model first, with onnx.version_converter."
        )
    known += [x for x in exported.functions if x not in known]
    return _as_function(exported, function.name, known)


def _opset_of(model: onnx.ModelProto) -> int | None:
    return next((x.version for x in model.opset_import if x.domain in ("", "ai.onnx")), None)


def _as_function(
    exported: onnx.ModelProto, name: str, known: list[onnx.FunctionProto]
) -> onnx.FunctionProto:
    """The one among `known` that does the same under this name, or else a new one, appended."""
    graph = exported.graph
    # A function has no initializers.
    nodes = [onnx.helper.make_node("Constant", [], [x.name], value=x) for x in graph.initializer]
    for node in graph.node:
        del node.metadata_props[:]  # stack traces, which name files of this machine
    function = onnx.helper.make_function(
        DOMAIN,
        name,
        [x.name for x in graph.input],
        [x.name for x in graph.output],
        [*nodes, *graph.node],
        sorted(exported.opset_import, key=lambda x: x.domain),
    )
    taken, number = {x.name: x for x in known if x.domain == DOMAIN}, 1
    while function.name in taken:
        if taken[function.name] == function:
            return taken[function.name]
        number += 1
        function.name = f"{name}_{number}"
    known.append(function)
    return function


def _install(
    model: onnx.ModelProto, function: onnx.FunctionProto, known: Sequence[onnx.FunctionProto]
) -> None:
    """Add the function and those among `known` that it calls, where the model lacks them."""
    if any((x.domain, x.name) == (function.domain, function.name) for x in model.functions):
        return
    called = {(node.domain, node.op_type) for node in function.node}
    for other in known:
        if (other.domain, other.name) in called:
            _install(model, other, known)
    model.functions.append(function)
    model.ir_version = max(model.ir_version, _FIRST_WITH_FUNCTIONS)
    for opset in (*function.opset_import, onnx.helper.make_opsetid(function.domain, 1)):
        if all(x.domain != opset.domain for x in model.opset_import):
            model.opset_import.append(opset)


def _check_wiring(
    graph: onnx.GraphProto, signature: Signature, inputs: Sequence[str], outputs: Sequence[str]
) -> None:
    for role, names, ports in (
        ("input", inputs, signature.inputs),
        ("output", outputs, signature.outputs),
    ):
        if len(names) != len(ports) or not all(isinstance(name, str) and name for name in names):
            raise UsageError(
                f"{signature.name} has {counted(len(ports), role)}, so `{role}s` needs as many "
                f"names of values; got {list(names)}."
            )
    values = {x.name for x in graph.input} | {x.name for x in graph.initializer}
    values.update(name for node in graph.node for name in node.output)
    if unknown := [repr(name) for name in inputs if name not in values]:
        raise UsageError(f"The model has no value called {listed(unknown, 'or')}.")
    if taken := {repr(x) for x in outputs if x in values or outputs.count(x) > 1}:
        raise UsageError(f"Each output needs a new name, and {listed(sorted(taken))} is taken.")
    if any(x in inputs for at in _waiting_for(graph, outputs) for x in graph.node[at].output):
        raise UsageError("The call would make a cycle: an input is computed from an output.")


def _add_call(
    graph: onnx.GraphProto, name: str, inputs: Sequence[str], outputs: Sequence[str]
) -> None:
    """Nodes that were waiting for its outputs move behind it, to keep the graph in order."""
    waiting = _waiting_for(graph, outputs)
    call = onnx.helper.make_node(name, inputs, outputs, f"{name}/{outputs[0]}", domain=DOMAIN)
    graph.node.extend([call, *(graph.node[at] for at in waiting)])
    for at in reversed(waiting):
        del graph.node[at]


def _waiting_for(graph: onnx.GraphProto, values: Sequence[str]) -> list[int]:
    missing, places = set(values), []
    for at, node in enumerate(graph.node):
        if not missing.isdisjoint(_reads(node)):
            missing.update(filter(None, node.output))
            places.append(at)
    return places


def _reads(node: onnx.NodeProto) -> Iterator[str]:
    yield from node.input
    for attribute in node.attribute:
        yield from (name for inner in attribute.g.node for name in _reads(inner))
