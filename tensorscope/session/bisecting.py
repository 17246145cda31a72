"""Hands loaded models to the bisection."""

from dataclasses import replace
from typing import TYPE_CHECKING

from tensorscope.comparison.backends.pytorch import TorchBackend
from tensorscope.comparison.bisection.of_modules import bisect_modules
from tensorscope.comparison.bisection.plan import Plan
from tensorscope.errors import UsageError
from tensorscope.loading.sources import Loaded
from tensorscope.session.comparing import title_of
from tensorscope.session.onnx_calls import named_arguments, runs_in_onnxruntime
from tensorscope.torch_compat.nesting import Arguments

if TYPE_CHECKING:
    from tensorscope.comparison.bisection.of_onnx import OnnxSide


def bisect_loaded(
    reference: Loaded, candidate: Loaded, arguments: Arguments, target: float
) -> Plan:
    arguments, note = reference.encoded(arguments)
    arguments, other_note = candidate.encoded(arguments)
    plan = _plan(reference, candidate, arguments, target)
    return replace(plan, notes=(*filter(None, (note, other_note)), *plan.notes))


def _plan(reference: Loaded, candidate: Loaded, arguments: Arguments, target: float) -> Plan:
    sides = reference, candidate
    if not any(x.onnx for x in sides):
        ours, theirs = (TorchBackend(title_of(x), x.model, x.prepare(arguments)) for x in sides)
        return bisect_modules(ours, theirs, target)
    from tensorscope.comparison.bisection.of_onnx import bisect_files  # it loads onnxruntime

    return bisect_files(
        _file(reference, candidate, arguments), _file(candidate, reference, arguments), target
    )


def _file(loaded: Loaded, other: Loaded, arguments: Arguments) -> "OnnxSide":
    from tensorscope.comparison.bisection.of_onnx import OnnxSide

    if loaded.onnx is None:
        raise UsageError(
            f"{other.name} can be bisected only against another ONNX file. Pass the float file as "
            "the reference, and the one that was quantised or converted from it as the candidate."
        )
    if not runs_in_onnxruntime(loaded):
        raise UsageError(
            f"{loaded.name} is bisected as onnxruntime runs it on the CPU, so it takes no dtype or "
            "device. Convert the file to float16, and pass that."
        )
    return OnnxSide(
        loaded.onnx.source, loaded.onnx.contents_with_data(), named_arguments(arguments, other)
    )
