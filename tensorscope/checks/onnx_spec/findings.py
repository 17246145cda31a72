"""Findings for the nodes that torch runs and an ONNX runtime would refuse."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

from tensorscope.checks.catalog import Violation, define
from tensorscope.checks.guard import guarded
from tensorscope.checks.lineage.search import find_cause
from tensorscope.checks.located import at_step, finding
from tensorscope.checks.onnx_spec.dtypes import Mistyped
from tensorscope.checks.onnx_spec.shapes import RULES
from tensorscope.checks.operands import Dtype, Operand
from tensorscope.checks.silent.producers import named_operands
from tensorscope.onnx.lowering.registry import is_standard
from tensorscope.onnx.lowering.symbols import dtype_in_torch
from tensorscope.onnx.runtime.generated_model import Generated
from tensorscope.record.findings import Finding
from tensorscope.record.steps import Record, Site, Step

ONNX_TYPE = define("onnx-type", "The dtypes in the file must meet the operator's constraints.")

MAX_SHOWN = 20


def standard_findings(
    record: Record, generated: Generated, mistyped: Sequence[Mistyped]
) -> list[Finding]:
    """Findings for the nodes that break the ONNX standard.

    A runtime refuses the whole file for one mistyped node, so those that did not run count too.
    They are shown when no other is: those that ran have a cause, and may be theirs.

    Args:
        record: A run of the file.
        generated: The code that ran.
        mistyped: The file's `mistyped_nodes`.
    """
    steps: defaultdict[str, list[Step]] = defaultdict(list)
    for step in record.steps:
        if step.site.file == generated.filename:  # a recording can hold other models too
            steps[step.site.node].append(step)
    faults = {fault.node: fault for fault in mistyped}
    broken: list[tuple[Violation, Step]] = []
    for node, own in steps.items():
        fault = faults.pop(node, None)
        if any(step.failed for step in own):
            continue  # the crash has its findings
        with guarded(record, "The check of a node against the ONNX standard"):
            if fault:
                broken.append((_type_violation(fault, own[0]), own[0]))
            elif found := next(_misshapen(own, generated), None):
                broken.append(found)
    shown = [_located(violation, step, record) for violation, step in broken[:MAX_SHOWN]]
    shown = shown or [_unrun(fault, generated) for fault in list(faults.values())[:MAX_SHOWN]]
    if (count := len(broken) + len(faults)) > len(shown):
        record.note(f"{count:,} nodes break the ONNX standard. The findings show {len(shown)}.")
    return shown


def _misshapen(steps: Sequence[Step], generated: Generated) -> Iterator[tuple[Violation, Step]]:
    for step in steps:
        node = generated.listing.origins.get(step.site.line)
        rule = node and RULES.get((node.op_type, step.op))
        if node and rule and is_standard(node.domain, node.op_type, node.opset):
            yield from ((violation, step) for violation in rule(node, step, named_operands(step)))


def _type_violation(fault: Mistyped, step: Step) -> Violation:
    operands = list(_operands(fault, step))
    if len(operands) < len(fault.inputs):  # the one that became a number may be the odd one
        operands = []
    others = [x.dtype for x in reversed(operands)] if len(operands) > 1 else [None]
    return ONNX_TYPE(fault.details, *map(Dtype, operands, others), hint=fault.hint)


def _operands(fault: Mistyped, step: Step) -> Iterator[Operand]:
    """The tensors that have the faulty dtypes, under their names in the file."""
    by_dtype = {x.dtype: x for x in reversed(named_operands(step))}
    for value in fault.inputs:
        if value.dtype and (dtype := dtype_in_torch(value.dtype)) in by_dtype:
            yield replace(by_dtype[dtype], name=value.name or "")


def _located(violation: Violation, step: Step, record: Record) -> Finding:
    cause = find_cause(violation.suspects, record, step, step.index)
    return at_step(finding(violation, cause=cause), step)


def _unrun(fault: Mistyped, generated: Generated) -> Finding:
    """A node that computes nothing has no line either."""
    lines = (line for line, node in generated.listing.origins.items() if node.name == fault.node)
    site = Site(generated.filename, next(lines, 0), node=fault.node)
    return replace(finding(ONNX_TYPE(fault.details, hint=fault.hint)), op=fault.op_type, site=site)
