"""Hands loaded models and finished runs to the comparison."""

from collections.abc import Sequence
from dataclasses import replace

from tensorscope.comparison.backends.protocol import Backend
from tensorscope.comparison.backends.pytorch import TorchBackend
from tensorscope.comparison.of_models import compare_models
from tensorscope.comparison.of_traces import RecordedRun, compare_traces
from tensorscope.comparison.options import ComparisonOptions
from tensorscope.comparison.result import Result
from tensorscope.errors import UsageError
from tensorscope.hooks.kept import DEFAULT_BUDGET
from tensorscope.loading.sources import Loaded
from tensorscope.session.comparing_exports import with_export_checks
from tensorscope.session.onnx_calls import named_arguments, runs_in_onnxruntime, translation_call
from tensorscope.session.run import Run
from tensorscope.torch_compat.nesting import Arguments


def compare_loaded(
    reference: Loaded,
    candidate: Loaded,
    arguments: Arguments,
    options: ComparisonOptions,
    budgets: Sequence[int],
) -> Result:
    """`budgets` are those of the sides that are scopes. One that was set beats the default."""
    budget = min((x for x in budgets if x != DEFAULT_BUDGET), default=DEFAULT_BUDGET)
    arguments, note = reference.encoded(arguments)
    arguments, other_note = candidate.encoded(arguments)

    def compare(inputs: Arguments) -> tuple[Result, Sequence[Backend]]:
        backends = (
            _backend(reference, candidate, inputs, options.gradients),
            _backend(candidate, reference, inputs, options.gradients),
        )
        return compare_models(*backends, options, budget), backends

    result = with_export_checks((reference, candidate), arguments, options, compare)
    return replace(result, notes=(*filter(None, (note, other_note)), *result.notes))


def compare_runs(reference: Run, candidate: Run, options: ComparisonOptions) -> Result:
    runs = reference, candidate
    if not all(run.finished for run in runs):
        raise UsageError("A trace can be compared once its run has ended.")
    for run in runs:
        run.complete_statistics()
    ours, theirs = (
        RecordedRun(x.name, x.record, x.tensors.entries, x.error, x.diagnosis.gradients)
        for x in runs
    )
    return compare_traces((ours, theirs), options)


def _backend(loaded: Loaded, other: Loaded, arguments: Arguments, gradients: bool) -> Backend:
    if (file := loaded.onnx) is None:
        return TorchBackend(title_of(loaded), loaded.model, loaded.prepare(arguments), gradients)
    if not runs_in_onnxruntime(loaded):
        translation, prepared = translation_call(loaded, other, arguments)
        return TorchBackend(title_of(loaded), translation.model, prepared, gradients)
    if gradients:
        raise UsageError(
            f"onnxruntime has no backward pass for {file.name}. To compare the gradients of its "
            "PyTorch translation, pass `ts.load(path).model`."
        )
    from tensorscope.comparison.backends.onnx_file import OnnxBackend  # it loads onnxruntime

    return OnnxBackend(file.source, file.contents_with_data(), named_arguments(arguments, other))


def title_of(loaded: Loaded) -> str:
    asked = [str(x).removeprefix("torch.") for x in (loaded.dtype, loaded.device) if x is not None]
    return f"{loaded.name} ({', '.join(asked)})" if asked else loaded.name
