"""A trace's failure as a script to send."""

import os
from pathlib import Path

from tensorscope.errors import UsageError
from tensorscope.extraction.reproducing.confirmation import reproducer_folder, write_confirmed
from tensorscope.extraction.reproducing.planning import can_be_reproduced, plan
from tensorscope.record.findings import Finding
from tensorscope.record.paths import given_path
from tensorscope.session.run import Run


def reproducer(run: Run, folder: str | os.PathLike[str], found: Finding | None) -> Path:
    replayer = run.require_replayer()
    run.require_finished("reproducer")
    target = reproducer_folder(given_path(folder, "bug/"))
    found = reproducible_finding(run, found)
    target.check_free()
    return write_confirmed(plan(replayer, found, run.error), target)


def reproducible_finding(run: Run, found: Finding | None) -> Finding:
    crashes = run.diagnosis.crash
    if found is None:
        found = next((x for x in run.findings() if can_be_reproduced(x, crashes)), None)
        if found is None:
            raise UsageError(
                "This run raised no error and no step of it gave a NaN or inf, so there is "
                "nothing to reproduce. For a bad gradient, call trace.backward() first."
            )
        return found
    if not can_be_reproduced(found, crashes):
        raise UsageError(
            f"This finding ({found.check}) is no raised error, and no NaN or inf of a traced "
            "step, so a script has nothing to show. trace.extract(outputs=[step]) cuts it out."
        )
    return found
