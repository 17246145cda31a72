"""For an export that fails on the given inputs, looks for a size at which it is right.

That is likely its example's. If the model takes another path there, the export has frozen it.
"""

import itertools
from collections.abc import Iterator, Mapping

from tensorscope.comparison.exports.call_inputs import Variant
from tensorscope.comparison.exports.other_sizes import Dimension, dimensions, resized
from tensorscope.comparison.exports.python_reads import LoggedRun
from tensorscope.comparison.exports.sides import RefusedInputError, Sides
from tensorscope.comparison.exports.size_choice import MAX_WORK
from tensorscope.comparison.exports.size_conditions import turning_sizes

_MAX_RUNS = 40
_COMMON = (*range(1, 17), 20, 32, 50, 64, 100, 128, 224, 256, 512)


def agreeing_on_another_path(sides: Sides, given: LoggedRun) -> tuple[Variant, LoggedRun] | None:
    """`given` is the source's run on the given inputs."""
    inputs, runs_left, work_left = sides.inputs, _MAX_RUNS, MAX_WORK
    for dimension in dimensions(inputs.tensors, sides.export.free_axes):
        runs, tried = {dimension.size: given}, {dimension.size}
        while size := next((x for x in _sizes(dimension, runs) if x not in tried), None):
            tried.add(size)
            work = given.work * max(size / dimension.size, 1) ** 2
            if not runs_left or work > work_left:
                continue
            if not (variant := resized(inputs.tensors, dimension, size)):
                continue
            runs_left, work_left = runs_left - 1, work_left - int(work)
            arguments = inputs.replaced(variant.changes)
            if (run := sides.run_source(arguments, by_line=True)).outputs is None:
                continue
            runs[size] = run
            try:
                if run.path != given.path and sides.reproduces(run, sides.export.run(arguments)):
                    return variant, run
            except RefusedInputError:
                continue
    return None


def _sizes(dimension: Dimension, runs: Mapping[int, LoggedRun]) -> Iterator[int]:
    """More than a few only once the path is known to depend on the size."""
    yield from dimension.near_sizes()
    conditions = {size: x.size_conditions for size, x in runs.items()}
    yield from (size for _, size in turning_sizes(conditions, dimension.size))
    if runs[dimension.size].size_conditions:  # for a remainder
        yield from (-(-dimension.size // x) * x for x in (4, 32))
    if any(x.path != y.path for x, y in itertools.pairwise(runs.values())):
        yield from _COMMON
