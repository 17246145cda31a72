"""Tells the comparison which side is an export, and how to run it on other inputs."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, cast

import torch

from tensorscope.comparison.backends.protocol import Backend, UntracedOutputs
from tensorscope.comparison.exports.call_inputs import CallInputs
from tensorscope.comparison.exports.export_check import check_export
from tensorscope.comparison.exports.other_sizes import Axis, FreeAxes, all_axes
from tensorscope.comparison.exports.output_match import OutputMatch, Outputs
from tensorscope.comparison.exports.python_reads import ReadLogger, readable_outputs
from tensorscope.comparison.exports.sides import Export, RefusedInputError, Sides
from tensorscope.comparison.options import ComparisonOptions
from tensorscope.comparison.result import Result
from tensorscope.errors import UsageError
from tensorscope.loading.sources import Loaded
from tensorscope.record.exceptions import message_of
from tensorscope.replay.isolated_run import isolated_run, silence_warnings
from tensorscope.replay.snapshot import CallSnapshot
from tensorscope.session.export_crashes import with_crash_explained
from tensorscope.session.onnx_calls import named_arguments, runs_in_onnxruntime, translation_call
from tensorscope.torch_compat.global_state import Modes
from tensorscope.torch_compat.nesting import Arguments
from tensorscope.tracing.module_names import argument_names

if TYPE_CHECKING:
    from tensorscope.comparison.backends.onnx_file import OnnxBackend

_TRANSLATED = "With a dtype or a device, {} ran as its PyTorch translation, not in onnxruntime."
_GUARDS = ("Guard failed", "Expected input at")  # how a program refuses a size
_READS_VALUES = ("prim::If", "prim::Loop", "aten::item")  # only scripted code has these


def with_export_checks(
    models: Sequence[Loaded],
    arguments: Arguments,
    options: ComparisonOptions,
    compare: Callable[[Arguments], tuple[Result, Sequence[Backend]]],
) -> Result:
    """What `compare` finds on the arguments and, if a side is an export, beyond them."""

    def explained(arguments: Arguments) -> tuple[Result, Sequence[Backend]]:
        result, backends = compare(arguments)
        translated = (x.name for x in models if x.onnx and not runs_in_onnxruntime(x))
        result = replace(result, notes=(*result.notes, *map(_TRANSLATED.format, translated)))
        return with_crash_explained(result, models, arguments), backends

    result, backends = explained(arguments)
    if not any(map(_is_export, models)):
        return result
    source, export = (0, 1) if _is_export(models[1]) else (1, 0)
    inputs = CallInputs(arguments, _input_names(models[source], arguments))
    ours, theirs = (
        _export(models[x], models[1 - x], backends[x], inputs)
        if _is_export(models[x])
        else ReadLogger(models[x].model, models[x].prepare)
        for x in (source, export)
    )
    assert isinstance(theirs, Export)
    if isinstance(ours, Export) and not ours.declares_axes and not theirs.declares_axes:
        theirs = replace(theirs, free_axes={})  # neither can say which sizes are valid
    role, match = ("reference", "candidate")[source], OutputMatch(result, options.atol)
    sides = Sides(ours, theirs, role, inputs, match, lambda x: explained(x)[0])
    return check_export(sides, result, options.other_inputs)


def _is_export(loaded: Loaded) -> bool:
    return loaded.takes_only_tensors or _is_program(loaded)


def _is_program(loaded: Loaded) -> bool:
    is_graph = isinstance(loaded.model, torch.export.UnflattenedModule | torch.fx.GraphModule)
    return is_graph and hasattr(loaded.model, "range_constraints")


def _input_names(source: Loaded, arguments: Arguments) -> list[str]:
    count = len(arguments[0])
    if source.onnx is None:
        return argument_names(source.model, count)
    declared = [x.name for x in source.onnx.inputs.values() if not x.has_default]
    names = [x for x in declared if x not in arguments[1]][:count]
    return [*names, *(f"args[{index}]" for index in range(len(names), count))]


def _export(loaded: Loaded, other: Loaded, backend: Backend, inputs: CallInputs) -> Export:
    if loaded.onnx is not None:
        nodes = loaded.onnx.contents.graph
        by_dynamo = any(key.startswith("pkg.torch.") for x in nodes for key in x.metadata_props)
        run = functools.partial(_run_file, loaded, other, backend)
        has_control_flow = any(x.op_type in ("If", "Loop", "Scan") for x in nodes)
        return Export(run, _free_axes(loaded, other, inputs), True, not by_dynamo, has_control_flow)
    code = str(getattr(loaded.model, "inlined_graph", ""))
    is_traced = bool(code) and not any(x in code for x in _READS_VALUES)
    is_static = _is_program(loaded) and not getattr(loaded.model, "range_constraints", None)
    axes = {} if is_static else all_axes(inputs.tensors)
    has_control_flow = "prim::If" in code or "prim::Loop" in code
    return Export(
        lambda x: _run_graph(loaded.model, loaded.prepare(x)),
        axes,
        False,
        is_traced,
        has_control_flow,
    )


def _free_axes(file: Loaded, other: Loaded, inputs: CallInputs) -> FreeAxes:
    from tensorscope.comparison.backends.onnx_inputs import assigned

    assert file.onnx is not None
    declared = file.onnx.inputs
    found: dict[Axis, str] = {}
    given, _ = assigned(declared, named_arguments(inputs.converted, other))
    for key, tensor in given.items():
        if (name := inputs.name_of(tensor)) in inputs.tensors:
            sizes = enumerate(declared[key].shape or [None] * tensor.ndim)
            found |= {(name, axis): x or "" for axis, x in sizes if not isinstance(x, int)}
    return found


def _run_file(
    file: Loaded, other: Loaded, backend: Backend, arguments: Arguments
) -> Outputs | None:
    try:
        if not runs_in_onnxruntime(file):
            loaded, prepared = translation_call(file, other, arguments)
            return _run_graph(loaded.model, prepared)
        result = cast("OnnxBackend", backend).run_on(named_arguments(arguments, other))
    except UsageError as error:
        raise RefusedInputError from error
    return result.tensors if isinstance(result, UntracedOutputs) else None


def _run_graph(model: Callable[..., Any], arguments: Arguments) -> Outputs | None:
    with isolated_run() as run:
        silence_warnings(run.isolation.undo)
        modes = replace(Modes.now(), grad=False, inference=False)
        try:
            output = run.call(CallSnapshot.take(model, *arguments), modes=modes, traced=False)
        except Exception as error:
            if message_of(error).startswith(_GUARDS):
                raise RefusedInputError from error
            return None
        return readable_outputs(output)
