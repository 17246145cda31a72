"""Places a failed `torch.onnx.export` in the model, and not at the line that called it."""

import itertools
from dataclasses import replace

from tensorscope.checks.catalog import UNEXPLAINED, Violation, define
from tensorscope.checks.located import finding
from tensorscope.record.findings import Finding
from tensorscope.record.notation import shortened
from tensorscope.record.steps import NOWHERE, Record, Site
from tensorscope.torch_compat.export_errors import ExportFailure
from tensorscope.tracing.sites import is_own, is_users

ONNX_EXPORT = define("onnx-export", "The exporter must be able to follow and translate each op.")


def with_export_failure(
    crash: list[Finding], failure: ExportFailure, record: Record
) -> list[Finding]:
    """A rule that explains the error is kept: then the model fails without an export too."""
    if crash[0].check != UNEXPLAINED.code or not failure.is_exporters:
        # The older exporter puts a module of its own around the model, and so before each path.
        return [replace(found, module=failure.module or found.module) for found in crash]
    op = failure.op.replace("::", ".").partition(".")[2] or crash[0].op
    site = _site_in_run(failure, record) or site_of(failure)
    found = replace(finding(violation_of(failure)), step=crash[0].step, op=op)
    return [replace(found, module=failure.module, site=site if site.file else crash[0].site)]


def _site_in_run(failure: ExportFailure, record: Record) -> Site | None:
    """The exporter keeps only the lines of `forward` methods, and the op may lie in what they call.

    So this is the first call of the op's function below the innermost of those lines.
    """
    known = site_of(failure)

    def is_below(site: Site | None) -> bool:
        while site and (site.file, site.line) != (known.file, known.line):
            site = site.caller
        return site is not None

    steps = (x for x in record.steps if getattr(x.func, "__name__", None) == failure.function)
    return next((x.site for x in steps if is_below(x.site)), None)


def violation_of(failure: ExportFailure) -> Violation:
    reason = shortened(failure.reason.replace("`", "'"), 300).rstrip(".")
    if failure.needs_value:
        return ONNX_EXPORT(
            "Python needs a tensor's value here, and an export runs without values.",
            hint="For a branch, use torch.where or torch.cond.",
        )
    if failure.op:
        return ONNX_EXPORT(
            f"{failure.op} could not be translated: {reason}.",
            hint="Write it with other ops, or leave it out of the exported part.",
        )
    return ONNX_EXPORT(f"{reason}.")


def site_of(failure: ExportFailure) -> Site:
    """The innermost line outside torch, with its path. `NOWHERE` if all of them are torch's."""
    site = NOWHERE
    for (file, line), _ in itertools.groupby(x for x in failure.frames if is_users(x[0])):
        site = Site(file, line, in_library=not is_own(file), caller=site if site.file else None)
    return site
