"""Extracts a function or writes a reproducer. Neither replaces anything of the user's."""

import itertools
from collections.abc import Callable
from pathlib import Path
from typing import TypedDict

from IPython.core.interactiveshell import InteractiveShell

from tensorscope.api.trace import run_of
from tensorscope.jupyter.panels.serialization import Place, place_json
from tensorscope.jupyter.viewer import Viewer
from tensorscope.record.steps import Site


class Extracted(TypedDict):
    """Where a function or a reproducer went."""

    text: str
    place: Place | None


def extract(viewer: Viewer, cluster: str | None = None, step: int = 0) -> Extracted:
    """Put a cluster, or all that leads to a step, in a new variable as a function.

    For a step that raised, it is all that leads to its inputs.
    """
    trace, variables = viewer.require_trace(), InteractiveShell.instance().user_ns
    if cluster is None:
        last = run_of(trace).record.steps[step]
        function = trace.extract(outputs=last.sources if last.failed else [step])
    else:
        function = trace.extract(cluster)
    name = unused_name("fn", variables.__contains__)
    variables[name] = function
    return {"text": f"The variable `{name}` now holds `{function.signature}`.", "place": None}


def reproduce(viewer: Viewer, number: int) -> Extracted:
    """Write a finding's reproducer into a new folder beside the notebook."""
    folder = Path.cwd() / unused_name("repro", lambda name: Path(name).exists())
    script = viewer.require_trace().reproducer(folder, number)
    text = f"The folder `{folder.name}` has a script that fails the same way, and its data."
    return {"text": text, "place": place_json(Site(str(script), 1))}


def unused_name(stem: str, is_taken: Callable[[str], bool]) -> str:
    """The stem, with a number if that is needed."""
    names = itertools.chain([stem], (f"{stem}_{number}" for number in itertools.count(2)))
    return next(name for name in names if not is_taken(name))


REQUESTS = (extract, reproduce)
