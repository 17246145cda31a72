"""Works out what was not checked in a run whose file has no `gaps` table.

The patterns are the wording of the releases that wrote such files, so they never change.
"""

import re
from collections.abc import Iterator, Sequence
from typing import Any

from tensorscope.record.file.contents import Raised
from tensorscope.record.steps import Gap, ModuleCall, Record

_NOTES: dict[str, Any] = {
    r"Recording stopped at the limit of ": "truncated",
    r"The run was stopped ": "stopped",
    r"Tensorscope failed while |A rule for \S+ failed: ": "crashed",
    r"scope\.model was never called ": "uncalled",
    r"Compiled code ran eagerly": "eager",
    r"The probe needs an input |Axis -?\d+ was not probed: ": "skipped",
    r"The model does not repeat even from one seed": "skipped",
    r"NaN and inf could not be followed |Iteration \d+ was not replayed in full": "skipped",
}


def inferred_gaps(record: Record, calls: Sequence[ModuleCall], raised: Raised | None) -> list[Gap]:
    """`calls` includes the calls of traced functions, which `record.calls` leaves out."""
    gaps = list(_from_notes(record.notes))
    kinds = {gap.kind for gap in gaps}
    if not record.complete and "truncated" not in kinds:
        gaps.append(Gap("truncated", "Recording stopped at the step limit. The model ran on."))
    if raised is not None and raised.is_interrupt:
        gaps.append(Gap("interrupted", f"A {raised.kind} ended the run."))
    outermost = [call for call in calls if call.parent is None]
    if raised is None and "stopped" not in kinds and outermost and outermost[-1].failed:
        gaps.append(Gap("stopped", "The last call of the model did not return."))
    return gaps


def _from_notes(notes: Sequence[str]) -> Iterator[Gap]:
    for note in notes:
        for pattern, kind in _NOTES.items():
            if re.match(pattern, note):
                yield Gap(kind, note)
