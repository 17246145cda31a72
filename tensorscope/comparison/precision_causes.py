"""Says why a layer loses so much to quantisation or to a cast."""

import math
from collections.abc import Iterator, Mapping, Sequence

import torch

from tensorscope.comparison.backends.protocol import Backend
from tensorscope.comparison.harm import OwnErrors
from tensorscope.comparison.matching.pair import Pair
from tensorscope.comparison.metrics.distance import on_cpu
from tensorscope.comparison.op_kinds import family, only_moves
from tensorscope.comparison.outline import Activation, Operation, Rounding, UsedWeight
from tensorscope.record.masks import is_mask, may_be_mask
from tensorscope.record.notation import counted, dtype_text, listed, number_text
from tensorscope.tracing.statistics import first_position

_BULK = 0.9  # of the elements
_OUTLIER = 8.0  # times the bulk's largest; normal values reach 3
_UNUSED_RANGE = 4.0  # times the largest value; a symmetric scale leaves up to 2
_LEAST_DAMAGE = 0.03  # the relative error, of the bulk, under which there is nothing to explain
_COARSE = 0.1  # of the spread, or of a radian, in one step of a dtype
_SAMPLE = 1 << 20
_PERIODIC = ("sin", "cos", "tan")
_CENTRING = ("layernorm", "groupnorm", "instancenorm", "softmax", "logsoftmax", "var", "std")

Reason = tuple[float, str]  # the error that it accounts for, and the sentence


def cast_cause(pair: Pair, operations: Sequence[Operation]) -> str:
    """The first of these casts whose dtype cannot hold its input."""
    for cast in sorted(operations, key=lambda x: x.index):
        if family(cast.name) != "cast" or not (cast.inputs and cast.outputs):
            continue
        given, made = cast.inputs[0], cast.outputs[0]
        if not (given.stats and made.stats and made.dtype.is_floating_point):
            continue
        limits, dtype, top = torch.finfo(made.dtype), dtype_text(made.dtype), _reach(given)
        said = f"The cast {f'`{cast.node.name}` ' * bool(made.name)}to {dtype}"
        is_finite = bool(pair.candidate.stats and pair.candidate.stats.finite)
        is_only_mask = is_mask(given.stats.min, given.dtype) if given.dtype.is_floating_point else 0
        if made.stats.inf > given.stats.inf and not (is_only_mask and is_finite):
            return (
                f"{said} overflows: {_called(given)} reaches {number_text(top)}, and {dtype} ends "
                f"at {number_text(limits.max)}."
            )
        if 0 < top < limits.smallest_normal / _OUTLIER and given.dtype != made.dtype:
            return (
                f"{said} underflows: {_called(given)} stays under {number_text(top)}, and {dtype} "
                f"loses digits under {number_text(limits.smallest_normal)}."
            )
    return ""


def coarse_cause(pair: Pair) -> str:
    """If it needs differences between large numbers, which a dtype under 32 bits cannot hold."""
    if not (operation := pair.reference.producer):
        return ""
    kind, dtype = family(operation.name), _least_dtype(pair.candidate)
    reads = kind in (*_PERIODIC, *_CENTRING) and operation.inputs
    tensor, subject = (operation.inputs[0], "input") if reads else (pair.reference, "result")
    if dtype.itemsize >= torch.float32.itemsize or not (stats := tensor.stats):
        return ""
    is_periodic = kind in _PERIODIC
    size, scale = (_reach(tensor), 1.0) if is_periodic else (abs(stats.mean), stats.std)
    if not (0 < size < torch.finfo(dtype).max and scale > 0 and stats.finite):
        return ""
    step = torch.finfo(dtype).eps * 2 ** math.floor(math.log2(size))
    if step < _COARSE * scale:
        return ""
    where = f"lies around {number_text(stats.mean)} with a spread of {number_text(scale)}"
    where = f"reaches {number_text(size)}" if is_periodic else where
    return (
        f"Its {subject} {where}, and there {dtype_text(dtype)} has a step of {number_text(step)}."
    )


def _least_dtype(activation: Activation) -> torch.dtype:
    """Of it and of what it was made from, as a result may have been cast back."""
    inputs = activation.producer.inputs if activation.producer else ()
    floats = [x.dtype for x in (activation, *inputs) if x.dtype.is_floating_point]
    return min(floats, key=lambda x: x.itemsize, default=torch.float32)


def rounding_causes(
    layers: Mapping[Pair, Sequence[Operation]],
    errors: OwnErrors,
    candidate: Backend,
    saturation: str,
) -> dict[Pair, str]:
    """For each pair, the worst of the roundings in the ops that made it. Where none stands out, it
    may be the `saturation` of the kernels, if that was seen in the outputs."""
    operations = {x for layer in layers.values() for x in layer}
    values = _unrounded(operations, errors, candidate)
    causes = {}
    for pair, layer in layers.items():
        roundings = [(x, y) for x in layer for y in x.roundings]
        reasons: list[Reason] = []
        for operation, rounding in roundings:
            if isinstance(weight := rounding.tensor, UsedWeight):
                original = _original(weight, layer, errors.pairing.folded)
                # An outlier among the weights makes one in the output too.
                stored, name = on_cpu(original.read()), _weight_name(original, weight)
                found = _reasons(rounding, stored, name, is_rounded=original is weight)
                reasons += _nonfinite(rounding, weight, name)
                share = _share_of_step(rounding, stored, original, weight)
                reasons += [(2 * share * damage, text) for damage, text in found]
            elif (tensor := _subject(operation, rounding)) and tensor in values:
                subject = f"its {rounding.role}"
                if operation is not pair.candidate.producer and tensor.producer:
                    subject = _called(tensor)
                reasons += _shared_scale(rounding, tensor, values[tensor])
                reasons += _reasons(rounding, values[tensor], subject)
        plain = f"{_plain([x for _, x in roundings])} {saturation}".strip()
        causes[pair] = max(reasons)[1] if reasons else plain
    return causes


def _unrounded(
    operations: set[Operation], errors: OwnErrors, candidate: Backend
) -> dict[Activation, torch.Tensor]:
    """What these ops round: the reference's values, or else the candidate's own."""
    partners = {x.candidate: x.reference for x in errors.pairing.pairs if not x.adapter}
    values: dict[Activation, torch.Tensor] = {}
    missing: dict[Activation, Activation] = {}
    theirs = set(errors.pairing.candidate.operations)
    for operation in operations & theirs:
        for rounding in operation.roundings:
            if (tensor := _subject(operation, rounding)) is None:
                continue
            if tensor in partners:
                values[tensor] = errors.exact.get(partners[tensor])
            elif isinstance(rounding.tensor, Activation) and rounding.tensor.stats:
                missing[rounding.tensor] = tensor
    if missing:
        candidate.visit(missing, lambda x, y: values.update({missing[x]: on_cpu(y).clone()}))
    return values


def _subject(operation: Operation, rounding: Rounding) -> Activation | None:
    if rounding.role == "output":
        return next(iter(operation.outputs), None)
    return rounding.tensor if isinstance(rounding.tensor, Activation) else None


def _original(
    weight: UsedWeight, layer: Sequence[Operation], folded: Mapping[Operation, Operation]
) -> UsedWeight:
    """The float weight that it was made from, if the other side has that as it was."""
    floats = [x for op in layer if op not in folded for x in op.weights if x.step is None]
    alike = [x for x in floats if sorted(x.shape) == sorted(weight.shape)]
    return alike[0] if len(alike) == 1 else weight


def _nonfinite(rounding: Rounding, weight: UsedWeight, name: str) -> Iterator[Reason]:
    """Of a format that cannot be read, all elements are NaN."""
    if weight.stats and 0 < (count := weight.stats.nan + weight.stats.inf) < math.prod(
        weight.shape
    ):
        yield math.inf, f"In {rounding.format}, {name} has {counted(count, 'non-finite element')}."


def _share_of_step(
    rounding: Rounding, stored: torch.Tensor, original: UsedWeight, weight: UsedWeight
) -> float:
    """With a scale for each channel, only some of the weights have the largest step."""
    if rounding.is_per_tensor or original is weight or not stored.any():
        return 1.0
    rounded = on_cpu(weight.read()).float()
    ways = [rounded, rounded.T] if rounded.ndim == 2 else [rounded]
    errors = [float((x - stored).square().mean().sqrt()) for x in ways if x.shape == stored.shape]
    return min([1.0, *(math.sqrt(12) * x / _step(rounding, stored) for x in errors)])


def _weight_name(*weights: UsedWeight) -> str:
    return next((f"`{x.name}`" for x in weights if x.name), "its weight")


def _reasons(
    rounding: Rounding, tensor: torch.Tensor, subject: str, is_rounded: bool = False
) -> Iterator[Reason]:
    values = tensor.nan_to_num(0).double()
    if "float" in rounding.format or not values.any():
        return
    sizes, step, name = values.abs(), _step(rounding, values), rounding.format
    sample = sizes.flatten()[:: 1 + sizes.numel() // _SAMPLE]
    sample = sample if is_rounded or not sample.any() else sample[sample > 0]
    top, bulk = float(sizes.max()), max(float(sample.quantile(_BULK)), step / 2 * is_rounded)
    damage = min(step / math.sqrt(3) / bulk, 1.0) if bulk else 1.0
    zeroed = float((sample < step / 2).float().mean())
    effect = f"The step is {number_text(step)}"
    effect += f", and {zeroed:.0%} of the values round to zero." if zeroed >= 0.1 else "."
    effect = effect if rounding.is_per_tensor else f"The step is up to {number_text(step)}."

    # Nothing is lost where a ReLU was left to the rounding.
    low = -math.inf if rounding.low == 0 and rounding.role == "output" else rounding.low
    beyond = values - values.clamp(low - step, rounding.high + step)
    if (lost := float(beyond.norm() / values.norm())) > _LEAST_DAMAGE:
        ends = _span(rounding.low, rounding.high), _span(float(values.min()), float(values.max()))
        yield (
            2 * lost,
            f"The {name} scale of {subject} was calibrated for values {ends[0]}, but here they run "
            f"{ends[1]}, so {float((beyond != 0).float().mean()):.2%} of them are clipped.",
        )
    reach, rest = max(-rounding.low, rounding.high), sizes[~may_be_mask(values)]
    if rounding.role != "weight" and rest.any() and rest.max() < min(step, top / _OUTLIER):
        yield (
            1.0,
            f"A mask of {number_text(float(values.min()))} sets the {name} scale of {subject}. Its "
            f"other values stay under {number_text(float(rest.max()))}, which is less than a step.",
        )
    elif step > (spread := float(values.std(correction=0))) > 0 and sizes.min() > top / 2:
        yield (
            1.0,
            f"An offset sets the {name} scale of {subject}: the values lie around "
            f"{number_text(float(values.mean()))} with a spread of {number_text(spread)}. {effect}",
        )
    elif damage <= _LEAST_DAMAGE:
        return
    elif _UNUSED_RANGE * top < reach < math.inf:
        yield (
            damage,
            f"The {name} scale of {subject} is made for values up to {number_text(reach)}, but "
            f"here they reach only {number_text(top)}. {effect}",
        )
    elif top > _OUTLIER * bulk:
        yield (
            damage,
            f"An outlier sets the {name} scale of {subject}: it is "
            f"{number_text(float(values[place := first_position(sizes == top)]))} at "
            f"{list(place)}, while {_BULK:.0%} of the values are under {number_text(bulk)}. "
            + effect,
        )


def _shared_scale(rounding: Rounding, tensor: Activation, values: torch.Tensor) -> Iterator[Reason]:
    """Tensors that are joined get one scale, which the largest of them sets."""
    while (join := tensor.producer) and join.inputs and only_moves(join):
        tensor = join.inputs[0]
    if not join or family(join.name) not in ("concat", "stack") or "float" in rounding.format:
        return
    parts = sorted((x for x in join.inputs if _reach(x) > 0), key=_reach)
    step = _step(rounding, values)
    if parts and _reach(parts[-1]) > _OUTLIER * (least := _reach(parts[0])):
        small, large = _called(parts[0]), _called(parts[-1])
        left = "all of it rounds to zero"
        left = left if least < step / 2 else f"it keeps {round(least / step) + 1} levels"
        if (damage := min(step / least, 1.0)) > _LEAST_DAMAGE:
            yield (
                3 * damage,
                f"The inputs of `{join.name}` have unlike ranges and share one {rounding.format} "
                f"scale: {large} reaches {number_text(_reach(parts[-1]))}, and {small} only "
                f"{number_text(least)}. The step is {number_text(step)}, so {left}.",
            )


def _plain(roundings: Sequence[Rounding]) -> str:
    roles: dict[str, dict[str, None]] = {}
    for rounding in roundings:
        roles.setdefault(rounding.format, {})[rounding.role] = None
    return f"It rounds {listed(f'its {listed(x)} to {name}' for name, x in roles.items())}."


def _step(rounding: Rounding, values: torch.Tensor) -> float:
    """A scale that is chosen in each run spans the values and zero."""
    if not math.isnan(rounding.step):
        return rounding.step
    low, high = min(float(values.min()), 0.0), max(float(values.max()), 0.0)
    span = high - low if rounding.format.startswith("u") else 2 * max(high, -low)
    return float(span / (2**rounding.bits - 1))


def _span(low: float, high: float) -> str:
    return f"from {number_text(low)} to {number_text(high)}"


def _reach(activation: Activation) -> float:
    return max(activation.stats.max, -activation.stats.min) if activation.stats else 0.0


def _called(activation: Activation) -> str:
    producer = activation.producer
    if activation.name:
        return f"`{activation.name}`"
    if producer is None:
        return "the model's input"
    module = f" in `{producer.call.path}`" if producer.call.path else ""
    return f"the result of `{producer.name}`{module}"
