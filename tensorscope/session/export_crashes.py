"""Words the crash of an export in a comparison as a run of its own scope would."""

from collections.abc import Sequence
from dataclasses import replace

from tensorscope.comparison.result import Result
from tensorscope.errors import TensorscopeError
from tensorscope.loading.sources import Loaded
from tensorscope.record.exceptions import message_of
from tensorscope.record.findings import Finding
from tensorscope.record.notation import shortened
from tensorscope.replay.isolated_run import silence_warnings
from tensorscope.replay.isolation import Isolation
from tensorscope.replay.snapshot import CallSnapshot
from tensorscope.session.onnx_calls import runs_in_onnxruntime, translation_call
from tensorscope.session.recording import Recording
from tensorscope.session.setup import Setup
from tensorscope.torch_compat.nesting import Arguments

_IN_TORCHSCRIPT = "The following operation failed in the TorchScript interpreter"


def with_crash_explained(result: Result, models: Sequence[Loaded], arguments: Arguments) -> Result:
    """`models` are the reference and the candidate."""
    crashed = next((x for x in result.rows if x.status == "raised"), None)
    if crashed is None or result.error is None:
        return result
    side = crashed.side
    model, other = models if side == "reference" else reversed(models)
    message, is_frozen = message_of(result.error).strip(), False
    if message.startswith(_IN_TORCHSCRIPT):  # a traceback stands before what went wrong
        cause = f"The {side} raised {shortened(message.splitlines()[-1], 400)}"
    elif model.onnx and (found := _finding(model, other, arguments, message)):
        sentences = found.description, found.details, found.cause.text, found.hint
        cause = " ".join(
            filter(None, [f"The {side} fails in node `{found.site.node}`.", *sentences])
        )
        is_frozen = found.is_frozen and crashed is result.first
    else:
        return result
    rows = tuple(replace(x, cause=cause) if x is crashed else x for x in result.rows)
    return replace(result, rows=rows, is_frozen=is_frozen)


def _finding(file: Loaded, other: Loaded, arguments: Arguments, message: str) -> Finding | None:
    """The error that the file's translation has at the node which `message` names."""
    try:
        loaded, prepared = translation_call(file, other, arguments)
        snapshot = CallSnapshot.take(loaded.model, *prepared)
        with Isolation("experiment") as isolation:
            silence_warnings(isolation.undo)
            recording = Recording(Setup(loaded), [isolation])
            assert loaded.onnx is not None
            recording.diagnosis.inspect = loaded.onnx.violations  # without asking onnxruntime
            findings = recording.call(loaded.model, *isolation.restore(snapshot)).findings()
    except TensorscopeError:  # it has an operator with no translation
        return None
    errors = [x for x in findings if x.severity == "error" and x.site.node]
    if runs_in_onnxruntime(file):
        errors = [x for x in errors if message.startswith(f"In node {x.site.node}:")]
    return errors[0] if errors else None
