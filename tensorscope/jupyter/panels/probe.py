"""Starting a probe. Its result is a trace, which the other panels show."""

from tensorscope.errors import UsageError
from tensorscope.jupyter.commands import probe_call
from tensorscope.jupyter.panels.model import call_current
from tensorscope.jupyter.viewer import Viewer


def start(viewer: Viewer, inputs: str, batch: str, causal: str, gradients: bool) -> None:
    """Probe the current model. An axis that is left empty skips its experiment."""

    def options() -> dict[str, object]:
        axes = {"batch_axis": _axis("batch", batch), "causal_axis": _axis("causal", causal)}
        return {**axes, "gradients": gradients}

    call_current(inputs, lambda scope: probe_call(scope, **options()))


def _axis(kind: str, text: str) -> int | None:
    if text.strip().lower() in ("", "none"):
        return None
    try:
        return int(text)
    except ValueError:
        raise UsageError(f"The {kind} axis is a number, or empty for none; got {text!r}.") from None


REQUESTS = (start,)
