"""Makes a layer and the ReLU after it one op, where one side has fused the two.

A quantiser leaves out a ReLU or a clip whose work the rounding does, since the codes start at
zero. The layer then gives what the ReLU gave, and has no tensor to pair with the one before it.
"""

from tensorscope.comparison.op_kinds import computes, family
from tensorscope.comparison.outline import Activation, Operation, RunOutline

_RECTIFIERS = ("relu", "relu6", "clip", "hardtanh")
_FUSED = ("FusedConv", "FusedGemm")


def merge_rectifiers(reference: RunOutline, candidate: RunOutline) -> None:
    """On both sides alike, so that it does not matter which of them were left out."""
    found = {
        run: [x for x in run.operations if family(x.name) in _RECTIFIERS and x.outputs]
        for run in (reference, candidate)
    }
    fewer, more = sorted(found, key=lambda run: len(found[run]))
    may_fuse = fewer.is_quantised or any(x.name in _FUSED for x in fewer.operations)
    if may_fuse and len(found[fewer]) < len(found[more]):
        for run, rectifiers in found.items():
            _merge(run, rectifiers)


def _merge(run: RunOutline, rectifiers: list[Operation]) -> None:
    """The rectifier stays in its place with nothing to do, so that the steps keep their numbers."""
    merged: dict[Activation, Activation] = {}
    for rectifier in (x for x in rectifiers if len(x.inputs) == 1):
        before, after = rectifier.inputs[0], rectifier.outputs[0]
        layer, is_shared = before.producer, len(before.consumers) > 1
        if is_shared or before in run.root.outputs.values() or not (layer and computes(layer)):
            continue
        layer.outputs[layer.outputs.index(before)] = after
        layer.roundings += rectifier.roundings
        rectifier.inputs, rectifier.outputs, rectifier.roundings = [], [], []
        after.producer = layer
        merged = {x: after if y is before else y for x, y in merged.items()} | {before: after}
    for call in run.calls:
        call.inputs = {label: merged.get(x, x) for label, x in call.inputs.items()}
        call.outputs = {label: merged.get(x, x) for label, x in call.outputs.items()}
