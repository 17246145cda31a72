"""A failed check, ready to be shown. In its texts, backticks mark the user's own names."""

from dataclasses import dataclass, field

from tensorscope.record.steps import NOWHERE, Site


@dataclass(frozen=True)
class Sketch:
    """One operand in a finding's diagram."""

    name: str
    shape: tuple[int, ...] | None
    dtype: str
    device: str
    marked: frozenset[int | str] = frozenset()  # the clashing axes, "dtype" or "device"


@dataclass(frozen=True)
class Link:
    """One step on the way from a finding's cause to the step that failed."""

    step: int | None  # None for a tensor from outside
    op: str  # or the origin
    module: str
    site: Site
    shape: tuple[int, ...] | None
    dtype: str
    axis: int | None  # where the offending size lies at this step
    effect: str  # what this step did with it


@dataclass(frozen=True)
class Cause:
    """Where the offending size, dtype or value came from."""

    text: str = ""
    step: int | None = None
    origin: str = ""
    chain: tuple[Link, ...] = ()
    hint: str = ""

    @property
    def site(self) -> Site:
        """That of its step, or else of the first link."""
        return next((x.site for x in self.chain if self.step in (x.step, None)), NOWHERE)


@dataclass(frozen=True)
class Finding:
    """One row of `trace.findings`.

    Attributes:
        severity: "error" or "warning".
        check: The check's stable code.
        description: The condition that was broken.
        details: How it was broken, with expected and actual values.
        step: Where it happened, with `op`, `module` and `site`; None if at no step.
        hint: What to try, if the evidence supports a suggestion.
        operands: For the diagram.
        cause: Where the offending property came from.
        iteration: Of a watched loop, where it first showed.
        is_frozen: The cause is a size that an exporter made a constant. It is not saved.
    """

    severity: str
    check: str
    description: str
    details: str
    step: int | None = None
    op: str = ""
    module: str = ""
    site: Site = NOWHERE
    hint: str = ""
    operands: tuple[Sketch, ...] = ()
    cause: Cause = Cause()
    iteration: int | None = None
    is_frozen: bool = field(default=False, compare=False)
