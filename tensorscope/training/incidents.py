"""What a watch can tell about a bad iteration before it is replayed."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from tensorscope.checks.gradients import NONFINITE_GRADIENT
from tensorscope.checks.located import finding
from tensorscope.checks.numerics.wording import NONFINITE
from tensorscope.record.findings import Finding
from tensorscope.record.notation import listed, number_text
from tensorscope.record.steps import Site
from tensorscope.training.log_entries import LogEntry


@dataclass(frozen=True)
class Incident:
    """Something that went wrong in one iteration.

    Attributes:
        kind: "loss", "gradient", "error", "peer" (another rank's), or "expectation" or
            "inference" (a call without gradients), which are no failures.
        suspects: The backward passes to replay, or the call that raised. None for one not kept.
        finding: For when a replay shows no more.
        labels: One for each suspect, if the iteration had several backward passes.
        is_abandoned: The loop has ended at it by itself, so there is nothing to stop.
    """

    iteration: int
    kind: str
    suspects: Sequence[LogEntry | None]
    text: str = ""
    finding: Finding | None = None
    error: Exception | None = None
    labels: Sequence[str] = ()
    is_abandoned: bool = False


def bad_loss(loss: float, site: Site, first_bad_point: str) -> tuple[str, Finding]:
    text = f"The loss is {number_text(loss)}."
    first_nan = f" The first hooked value to hold a NaN was `{first_bad_point}`." * bool(
        first_bad_point
    )
    return text, replace(finding(NONFINITE(text + first_nan)), op="backward", site=site)


def bad_gradients(names: Sequence[str], site: Site) -> tuple[str, Finding]:
    text = f"The gradient of {listed((f'`{name}`' for name in names), most=3)} holds NaN or inf."
    hint = "Look at what the loop does to the gradients between `backward` and the step."
    return text, replace(finding(NONFINITE_GRADIENT(text, hint=hint)), op="backward", site=site)


def bad_gradient_norm(site: Site) -> tuple[str, Finding]:
    text = "The gradients of some rank hold NaN or inf."
    return text, replace(finding(NONFINITE_GRADIENT(text)), op="backward", site=site)
