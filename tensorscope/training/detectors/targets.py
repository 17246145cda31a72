"""Finds a target that the model is given, and next-token labels that are not the next tokens."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

from tensorscope.checks.catalog import define
from tensorscope.checks.located import at_step, finding
from tensorscope.checks.silent.producers import has_weights, line_of, named_operands, upstream
from tensorscope.record.findings import Finding
from tensorscope.record.notation import listed
from tensorscope.record.op_traits import DROPOUTS, RECURRENT, draws_random_numbers
from tensorscope.record.steps import Record, Step, Value
from tensorscope.tracing.observer import Observer
from tensorscope.tracing.source import place
from tensorscope.training.detectors.detector import Detector, Loop
from tensorscope.training.detectors.leaked_columns import MAX_TARGETS, Leak, find_leak
from tensorscope.training.detectors.single_calls import from_audit
from tensorscope.training.detectors.target_reader import CLASS_LOSSES, Target, TargetReader
from tensorscope.training.detectors.token_alignment import Alignment, alignments
from tensorscope.training.events import Audit

TARGET_IN_INPUT = define(
    "target-in-input", "A column of the input is the target itself.", "warning"
)
TARGET_MISALIGNED = define(
    "target-misaligned", "The labels of a language model are not the next tokens.", "warning"
)

_MIN_EVIDENCE = 12  # rows that could have disagreed
_MAX_LOOKS = 8  # audits that small batches may take to give that
_ERRORS = ("pow", "square", "abs", "mul")  # of a difference that is a loss
_NOISE = ("randn", "rand", "normal", "normal_")  # what a generator is given
_NOT_SAMPLING = DROPOUTS | RECURRENT


@dataclass
class _Suspicion:
    leak: Leak | None
    first: int
    evidence: int = 0
    looks: int = 0


class Targets(Detector):
    """Compares each audited loss's target with what the model was given."""

    checks = (TARGET_IN_INPUT, TARGET_MISALIGNED)

    def __init__(self, loop: Loop) -> None:
        super().__init__(loop)
        self._reader = TargetReader()
        self._suspicions: dict[object, _Suspicion] = {}

    def observers(self, audit: Audit) -> Iterable[Observer]:
        self._reader = TargetReader()
        return [self._reader]

    def audited(self, audit: Audit) -> None:
        reader, self._reader = self._reader, TargetReader()
        targets = [x for x in reader.targets if x.step.outputs and _is_loss(x.step, audit.record)]
        if targets and audit.passes:
            self._check_features(targets, reader, audit)
            self._check_tokens(targets, reader, audit)

    def _check_features(self, targets: list[Target], reader: TargetReader, audit: Audit) -> None:
        leaks: list[tuple[Target, Step, Leak | None]] = []
        for target in targets if reader.features else ():
            self.loop.checked.add(TARGET_IN_INPUT.code)
            for layer, features in reader.features:
                leak = find_leak(features, target.elements)
                if leak is None or _is_predicted_from(target.prediction, layer, audit.record):
                    is_code = leak is not None and _is_latent_code(target, layer, audit)
                    leaks.append((target, layer, None if is_code else leak))
        # Several losses that each match a column are an autoencoder's heads.
        matched = {column for _, _, leak in leaks if leak for column in leak.columns}
        for target, layer, leak in leaks:
            if leak and len(matched) > min(len(leak.columns), MAX_TARGETS):
                leak = None
            self._weigh(target, layer, leak, audit)

    def _weigh(self, target: Target, layer: Step, leak: Leak | None, audit: Audit) -> None:
        """The same columns have to match in every batch that is seen."""
        key = line_of(target.step.site), layer.module, layer.op
        suspicion = self._suspicions.setdefault(key, _Suspicion(leak, audit.iteration))
        if leak is None or suspicion.leak is None or leak.columns != suspicion.leak.columns:
            if suspicion.evidence < _MIN_EVIDENCE:
                suspicion.leak = None
            return
        suspicion.evidence += leak.evidence
        suspicion.looks += 1
        if suspicion.evidence >= _MIN_EVIDENCE and suspicion.looks > 1:
            found = from_audit(_leak_finding(target, layer, leak), audit)
            self.loop.findings.add(replace(found, iteration=suspicion.first), key[0])
        elif suspicion.looks < _MAX_LOOKS:
            self.loop.wants_audit = True

    def _check_tokens(self, targets: list[Target], reader: TargetReader, audit: Audit) -> None:
        tokens = {step.outputs[0]: ids for step, ids in reader.tokens if step.outputs}
        found: list[tuple[Target, Alignment]] = []
        for x in targets if tokens else ():
            if x.step.op in CLASS_LOSSES and not x.elements.is_floating_point():
                self.loop.checked.add(TARGET_MISALIGNED.code)
                lined_up = alignments(x.prediction, x.elements, x.ignored, tokens, audit.record)
                found += [(x, alignment) for alignment in lined_up]
        # With several, it is an encoder beside a decoder, or a head for each of the next tokens.
        if len({x.ahead for _, x in found}) == 1 and found[0][1].is_wrong:
            result = _misaligned_finding(*found[0], audit.record)
            self.loop.findings.add(from_audit(result, audit), line_of(result.site))


def _is_loss(step: Step, record: Record) -> bool:
    if step.op != "sub":
        return True
    readers = record.steps[step.index + 1 : step.index + 3]
    return any(x.op in _ERRORS and set(x.operands) == set(step.outputs) for x in readers)


def _is_predicted_from(prediction: Value, layer: Step, record: Record) -> bool:
    """Not if a sample is drawn on the way: a conditional VAE's encoder may see its target."""
    steps = [record.steps[x.step] for x in upstream([prediction], record) if x.step is not None]
    later = (x.op for x in steps if x.index > layer.index and x.op not in _NOT_SAMPLING)
    return layer in steps and not any(
        draws_random_numbers(x) and "attention" not in x for x in later
    )


def _is_latent_code(target: Target, layer: Step, audit: Audit) -> bool:
    """Whether one model is to recover it from what another made of it and of random numbers."""
    makers = map(audit.record.producer, upstream([target.target], audit.record))
    is_drawn = all(x and (x.operands or draws_random_numbers(x.op)) for x in makers)
    given = map(audit.record.producer, upstream(layer.operands[:1], audit.record))
    is_drawn |= any(x and x.op in _NOISE for x in given)
    layers = [
        x.index for x in audit.record.steps[layer.index : target.step.index] if has_weights(x)
    ]
    return is_drawn and sum(any(x in call.steps for x in layers) for call in audit.calls) > 1


def _leak_finding(target: Target, layer: Step, leak: Leak) -> Finding:
    features = named_operands(layer)[0]
    lead = "..." if len(leak.columns[0]) + 1 < features.ndim else ":"
    indices = (", ".join(map(str, (lead, *column))) for column in leak.columns)
    columns = listed(f"`{features.name}[{index}]`" for index in indices)
    relation = "a rescaled copy of" if leak.is_rescaled else "equal to"
    violation = TARGET_IN_INPUT(
        f"In every sample, {columns} {'is' if len(leak.columns) == 1 else 'are'} {relation} the "
        f"target of the loss at {place(target.step.site)}. The model only has to copy that column.",
        hint="Take the target out of the features, and check where each window of a series ends.",
    )
    return at_step(finding(violation), layer)


def _misaligned_finding(target: Target, alignment: Alignment, record: Record) -> Finding:
    ahead, step = alignment.ahead, target.step
    if ahead > 1:
        which = f"the token {ahead} positions ahead, not the next one"
        hint = "Shift the labels once."
        if step.site.in_library:
            hint = "This model shifts the labels itself, so pass the same tokens for both."
    else:
        which = "the token that it has just been given, so it only learns to copy"
        if ahead:
            which = "the token before its own, which it has already seen"
        hint = "Hold the scores of `tokens[:, :-1]` against `tokens[:, 1:]`."
    details = f"`{step.op}` asks each position for {which}."
    if shifts := _shifts_of(target.target, record):
        details += f" The labels are shifted at {listed(place(x.site) for x in shifts)}."
    found = at_step(finding(TARGET_MISALIGNED(details, hint=hint)), step)
    return replace(found, site=step.site.shown)


def _shifts_of(labels: Value, record: Record) -> list[Step]:
    """The steps on the labels' way that drop their first positions, in order."""
    shifts = []
    while (step := record.producer(labels)) is not None and step.operands:
        index = step.args[1] if step.op == "getitem" and isinstance(step.args[1], tuple) else ()
        if step.op == "roll" or any(isinstance(x, slice) and x.start == 1 for x in index):
            shifts.append(step)
        labels = step.operands[0]
    return shifts[::-1]
