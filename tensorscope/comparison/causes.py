"""Says what differs in the code or the weights where new error appears."""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence

from tensorscope.comparison.matching.pair import Pair
from tensorscope.comparison.matching.pairing import Pairing
from tensorscope.comparison.onnx_causes import onnx_causes
from tensorscope.comparison.op_kinds import computes, family, is_training
from tensorscope.comparison.outline import Activation, Operation, OutlineCall, UsedWeight
from tensorscope.comparison.weight_differences import Differences
from tensorscope.record.graph import Attribute
from tensorscope.record.notation import dtype_text, listed, number_text, shape_text, shortened

_MAX_OPS = 200  # looked at upstream of one row
_MAX_LISTED = 8
_EMPTY_ROW = (
    "If the mask hides every key from some query, as left padding does, PyTorch gives zeros there "
    "and an export may not."
)
_BOTH = "It is {} in the reference and {} in the candidate."
_HARMLESS = {"training", "device", "dtype", "inplace"}

Cause = tuple[str, OutlineCall | None]  # and the reference's call that it lies in, if it has one


class Causes:
    """Explains the pairs that add error. No fault lies before the pairs in `ruled_out`."""

    def __init__(
        self,
        pairing: Pairing,
        ruled_out: Collection[Pair],
        weights: Differences,
        losses: Mapping[Pair, str],
    ) -> None:
        self._pairing, self._weights, self._losses = pairing, weights, losses
        self.named_weights: set[UsedWeight] = set()
        self.culprits: dict[Pair, Operation] = {}  # the op that a cause is about, before its row's
        self._same_format = pairing.reference.is_onnx == pairing.candidate.is_onnx
        self._ruled_out = {x for pair in ruled_out for x in (pair.reference, pair.candidate)}
        self._counterpart = {x.reference.producer: x.candidate.producer for x in pairing.pairs}

    def of(self, pair: Pair, earlier: Collection[Activation]) -> tuple[str, OutlineCall]:
        """A sentence or two, and the innermost call that surely holds the fault.

        An activation that was in an `earlier` row has nothing new upstream of it.
        """
        activations = pair.reference, pair.candidate
        if self._is_crossed(pair):
            mine, other = map(_source, activations)
            return f"The reference has {mine} here, and the candidate {other}.", pair.call
        ours, theirs = ([] if x in earlier else self._upstream_ops(x) for x in activations)
        if pair.window is not None:  # its views and masks have other sizes in any case
            ours, theirs = ([x for x in side if computes(x)] for side in (ours, theirs))
        found = [
            *self._modes(ours, theirs),
            *self._stored(ours),
            *self._settings(pair, ours, theirs),
        ]
        if pair in self._losses and not found:
            return self._losses[pair], self._enclosing_call(pair, ours)
        texts = list(dict.fromkeys(text for text, _ in found))[:3] or [self._code(ours, theirs)]
        text = " ".join(filter(None, [_symptom(pair), *texts]))
        text = text or _precision(pair) or self._operands(pair)
        named = next((call for _, call in found if call), None)
        return text, named or self._enclosing_call(pair, ours)

    def _is_crossed(self, pair: Pair) -> bool:
        """Each belongs with another tensor, so the two sides are wired differently."""
        made = {x for x in (pair.reference, pair.candidate) if x.producer}
        elsewhere = self._pairing.paired_elsewhere(pair)
        return self._same_format and bool(made) and made.issubset(elsewhere)

    def _operands(self, pair: Pair) -> str:
        ours, theirs, has = pair.reference.producer, pair.candidate.producer, self._pairing.has
        if not (ours and theirs and len(ours.inputs) == len(theirs.inputs) == 2):
            return ""
        in_order = all(map(has, ours.inputs, theirs.inputs))
        is_swapped = not in_order and all(map(has, ours.inputs, reversed(theirs.inputs)))
        return f"The candidate swaps the operands of `{ours.name}`." if is_swapped else ""

    def _upstream_ops(self, activation: Activation) -> list[Operation]:
        found: dict[Operation, None] = {}
        pending = [activation]
        while pending and len(found) < _MAX_OPS:
            if (producer := pending.pop(0).producer) is not None and producer not in found:
                found[producer] = None
                pending += [x for x in producer.inputs if x not in self._ruled_out]
        return sorted(found, key=lambda x: x.index)

    def _enclosing_call(self, pair: Pair, ours: Sequence[Operation]) -> OutlineCall:
        """With no pair inside them, the arithmetic of several modules is only their parent's."""
        # What ran before the last pair that feeds it, such as a shared mask, is a side branch.
        since = max((y.step for x in ours for y in x.inputs if y in self._ruled_out), default=-1)
        later = (x for x in ours if x.index > since and x not in self._pairing.folded)
        calls = {x.call for x in later if computes(x)}
        ancestries = [set(call.with_parents()) for call in calls]
        return next(x for x in pair.call.with_parents() if all(x in each for each in ancestries))

    def _modes(self, ours: Sequence[Operation], theirs: Sequence[Operation]) -> Iterator[Cause]:
        mine, others = _in_training(ours), _in_training(theirs)
        if bool(mine) != bool(others):
            side, operation = ("reference", mine[0]) if mine else ("candidate", others[0])
            yield f"Only the {side} runs `{operation.name}` in train mode.", None

    def _stored(self, ours: Sequence[Operation]) -> Iterator[Cause]:
        for operation in ours:
            for weight in (x for x in operation.weights if (operation, x) in self._weights):
                self.named_weights.add(weight)
                name = f"`{weight.name}`" if weight.name else f"A tensor in `{operation.name}`"
                yield f"{name} {self._weights[operation, weight]}.", operation.call

    def _settings(
        self, pair: Pair, ours: Sequence[Operation], theirs: Sequence[Operation]
    ) -> Iterator[Cause]:
        if any(run.is_onnx for run in self._pairing.sides.values()):
            for text, operation in onnx_causes(self._pairing, ours, theirs):
                self.culprits.setdefault(pair, operation)
                yield text, operation.call
            return
        for x in ours:
            y = self._counterpart.get(x)
            if y is None or y not in theirs or family(x.name) != family(y.name):
                continue
            if x.roundings or y.roundings:  # a quantised kernel takes other arguments
                continue
            mine, others = x.attributes, y.attributes
            for key in sorted((mine.keys() | others.keys()) - _HARMLESS):
                if not _equal(mine.get(key), others.get(key)):
                    both = f"`{_setting(key, mine)}` in the reference and `{_setting(key, others)}`"
                    yield f"`{x.name}` has {both} in the candidate.", x.call

    def _code(self, ours: Sequence[Operation], theirs: Sequence[Operation]) -> str:
        for layer in filter(self._pairing.folded.__contains__, (*ours, *theirs)):
            both = listed(
                f"`{x.call.path or x.name}`" for x in (layer, self._pairing.folded[layer])
            )
            return f"The other side has one op for {both}, so the fault may be in either."
        mine, others = ([x.name for x in side if computes(x)] for side in (ours, theirs))
        if self._same_format and list(map(family, mine)) == list(map(family, others)):
            mine, others = [x.name for x in ours], [x.name for x in theirs]
        if list(map(family, mine)) == list(map(family, others)):
            return ""
        attention = [x for x in (*ours, *theirs) if x.name == "scaled_dot_product_attention"]
        if not self._same_format and (attention or len(mine) + len(others) > _MAX_LISTED):
            # An exporter writes the same arithmetic with other ops, so a list would mislead.
            return _EMPTY_ROW if any(len(x.inputs) > 3 for x in attention) else ""
        said = [listed(f"`{x}`" for x in names) or "nothing" for names in (mine, others)]
        return f"The reference runs {said[0]} here, and the candidate {said[1]}."


def _source(activation: Activation) -> str:
    if (producer := activation.producer) is None:
        return "an input"
    module = f" in `{producer.call.path}`" if producer.call.path else ""
    return f"the result of `{producer.name}`{module}"


def _precision(pair: Pair) -> str:
    ours, theirs = (dtype_text(x.dtype) for x in (pair.reference, pair.candidate))
    return f"It is sensitive to precision: {ours} against {theirs}." if ours != theirs else ""


def _symptom(pair: Pair) -> str:
    ours, theirs = pair.reference, pair.candidate
    if ours.text is not None and theirs.text is not None:
        texts = [shortened(repr(x), 80).replace("`", "'") for x in (ours.text, theirs.text)]
        return _BOTH.format(*texts)
    # A reshape pairs 6 heads of 8 with 4 heads of 12, but that is more than a layout.
    sizes = sorted(ours.shape), sorted(theirs.shape)
    is_regrouped = len(ours.shape) == len(theirs.shape) and sizes[0] != sizes[1]
    if not pair.is_comparable or (is_regrouped and pair.window is None):
        return (
            f"The shape is {shape_text(ours.shape)} in the reference and "
            f"{shape_text(theirs.shape)} in the candidate."
        )
    if ours.stats and theirs.stats and not (ours.producer or theirs.producer or ours.shape):
        return _BOTH.format(number_text(ours.stats.max), number_text(theirs.stats.max))
    for side, own, other in (("candidate", theirs, ours), ("reference", ours, theirs)):
        if own.stats and other.stats and other.stats.finite and not own.stats.finite:
            largest = max(other.stats.max, -other.stats.min)
            if own.stats.inf and own.dtype.is_floating_point and own.dtype != other.dtype:
                return (
                    f"The {side} overflows {dtype_text(own.dtype)}, where the other side reaches "
                    f"{number_text(largest)}."
                )
            return f"Only the {side} has {'NaN' if own.stats.nan else 'inf'} here."
    return ""


def _in_training(operations: Sequence[Operation]) -> list[Operation]:
    return [x for x in operations if is_training(x)]


def _equal(ours: Attribute, theirs: Attribute) -> bool:
    if isinstance(ours, float) and isinstance(theirs, float):
        return math.isclose(ours, theirs, rel_tol=1e-6) or repr(ours) == repr(theirs)
    return ours == theirs


def _setting(key: str, attributes: Mapping[str, Attribute]) -> str:
    if key not in attributes:
        return f"{key}=<default>"
    value = attributes[key]
    return f"{key}={value:.6g}" if isinstance(value, float) else f"{key}={value!r}"
