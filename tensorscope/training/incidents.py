"""What a watch can tell about a bad iteration before it is replayed."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from tensorscope.checks.gradients import NONFINITE_GRADIENT
from tensorscope.checks.located import finding
from tensorscope.checks.numerics.wording import NONFINITE
from tensorscope.record.findings import Finding
from tensorscope.record.notation import listed, number_text
from tensorscope.record.steps import Site
from tensorscope.training.replay_log import Entry


@dataclass(frozen=True)
class Incident:
    iteration: int
    kind: str  # "loss", "gradient", "error", "peer" (another rank's), or "expectation" (no failure)
    goals: Sequence[Entry | None]  # the backward passes to suspect, or the call that raised
    text: str = ""
    finding: Finding | None = None  # for when a replay shows no more
    error: Exception | None = None
    labels: Sequence[str] = ()  # for each goal, if the iteration had several backward passes


def bad_loss(loss: float, site: Site, first_bad_point: str) -> tuple[str, Finding]:
    text = f"The loss is {number_text(loss)}."
    clue = f" The first hooked value to hold a NaN was `{first_bad_point}`." * bool(first_bad_point)
    return text, replace(finding(NONFINITE(text + clue)), op="backward", site=site)


def bad_gradients(names: Sequence[str], site: Site) -> tuple[str, Finding]:
    text = f"The gradient of {listed((f'`{name}`' for name in names), most=3)} holds NaN or inf."
    hint = "Look at what the loop does to the gradients between `backward` and the step."
    return text, replace(finding(NONFINITE_GRADIENT(text, hint=hint)), op="backward", site=site)
