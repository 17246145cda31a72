"""Takes a comparison with an export further: to its cause, or to other inputs."""

from dataclasses import replace

from tensorscope.checks.guard import guarded
from tensorscope.comparison.exports.example_size import agreeing_on_another_path
from tensorscope.comparison.exports.frozen import FrozenSearch
from tensorscope.comparison.exports.other_inputs import OtherInputsTrial
from tensorscope.comparison.exports.python_reads import ReadLogger
from tensorscope.comparison.exports.sides import RefusedInputError, Sides
from tensorscope.comparison.exports.swapped_inputs import may_be_swapped, swapped_inputs
from tensorscope.comparison.result import Caveat, Result
from tensorscope.record.steps import Record

_UNRELIABLE = ("nondeterministic", "nan")


def check_export(sides: Sides, result: Result, try_other_inputs: bool) -> Result:
    """`result` is the comparison on the given inputs."""
    if any(x.kind in _UNRELIABLE for x in result.caveats):
        return result
    record = Record()
    with guarded(record, "The check of the export"):
        if result.first is not None:
            return _explained(sides, result)
        if try_other_inputs and (sides.export.free_axes or isinstance(sides.source, ReadLogger)):
            return OtherInputsTrial(sides, sides.first_run(), result).run()
    gaps = (Caveat("other inputs", "other inputs could not be tried", x.text) for x in record.gaps)
    return replace(result, caveats=(*result.caveats, *gaps))


def _explained(sides: Sides, result: Result) -> Result:
    first, source, arguments = result.first, sides.source, sides.inputs.arguments
    assert first is not None
    has_reads = isinstance(source, ReadLogger) and sides.export.is_traced
    export = sides.export
    has_paths = isinstance(source, ReadLogger) and export.free_axes and not export.has_control_flow
    if not (has_reads or has_paths or may_be_swapped(sides.inputs.tensors)):
        return result
    if (run := sides.first_run()).outputs is None:
        return result
    try:
        exported = sides.export.run(arguments)
    except RefusedInputError:
        return result
    if sides.reproduces(run, exported):  # the difference is too slight to test a cause against
        return result
    if swapped := swapped_inputs(sides, run.outputs):
        cause = f"{swapped} {first.cause}" if first.status == "raised" else swapped
        return result.with_first(replace(first, cause=cause))
    if not isinstance(source, ReadLogger):
        return result
    search = FrozenSearch(sides, source, arguments, exported)
    frozen = search.by_other_branches(run) if has_reads else None
    if (
        not frozen
        and has_paths
        and run.lines
        and (agreeing := agreeing_on_another_path(sides, run))
    ):
        variant, other = agreeing
        if frozen := search.by_path(other, result, is_resized=True):
            frozen = replace(frozen, fact=f"{frozen.fact} The two agree with {variant.text}.")
    if not frozen and has_reads and sides.role == "reference":
        frozen = search.by_effect(run, result)
    return frozen.in_place_of_first(result) if frozen else result
