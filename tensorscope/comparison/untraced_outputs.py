"""Checks what each side returns when nothing looks inside it.

To show every op, a comparison gives compiled code more outputs, and turns off torch's fused
attention and onnxruntime's graph optimisations. Users get none of those runs, so the outputs decide
here.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import torch

from tensorscope.comparison import caveats
from tensorscope.comparison.backends.deviation import Deviation
from tensorscope.comparison.backends.protocol import Backend, UntracedOutputs
from tensorscope.comparison.matching.pair import Pair
from tensorscope.comparison.matching.pairing import Pairing
from tensorscope.comparison.metrics.distance import Distance, incomparable, measure
from tensorscope.comparison.outline import Activation, Crash, RunOutline
from tensorscope.comparison.precision_loss import differs_in_dtype, is_quantised
from tensorscope.comparison.result import Caveat, Row
from tensorscope.comparison.row_builder import measured, nonfinite
from tensorscope.comparison.statuses import INHERITED, NEW, OK
from tensorscope.record.notation import share_text
from tensorscope.tracing.statistics import statistics

_CAUSES = {
    "compiled": "The {}'s compiled code gives other values than the same code run eagerly.",
    "stale": (
        "The {}'s compiled code gives other values than the same code run eagerly, and than it "
        "gives when compiled anew. Dynamo reuses a compilation that is out of date, as when it "
        "holds a value that has changed since and has no guard. `torch.compiler.reset()` drops it."
    ),
    "optimised": "onnxruntime's graph optimisations change this output of the {}.",
    "fused": (
        "In eval mode without gradients, torch runs the {}'s attention layers as fused kernels. "
        "Those give other values, such as zeros at padded positions."
    ),
    "untraced": (
        "The {} returns other values than its ops made. Something writes to them outside the "
        "traced calls, such as NumPy or a custom kernel."
    ),
}
_SATURATED = (
    "The sums of onnxruntime's int8 kernels overflow on this processor, as on x86 without VNNI."
)
_UNSATURATED = (
    "With `session.x64quantprecision` set to 1, the output is off by {} and not {}. Set that, or "
    "quantise with `reduce_range=True`."
)
_GROWTH = 1.5  # less than this in a low precision's error may be other rounding of the same size

Tensors = Mapping[Activation, torch.Tensor]


@dataclass(frozen=True)
class UntracedCheck:
    """`rows` has one for each output, or none if the traced outputs are the real ones."""

    rows: Sequence[Row] = ()
    caveats: Sequence[Caveat] = ()
    crash: tuple[str, Crash] | None = None  # with the side that raised it
    deviations: Mapping[Activation, Deviation] = field(default_factory=dict)  # of both sides

    @property
    def saturation(self) -> str:
        """What a row says of int8 kernels whose sums overflow, if one does."""
        return next((x.cause for x in self.rows if x.cause.startswith(_SATURATED)), "")


def check_untraced(pairing: Pairing, backends: Sequence[Backend], traced: Tensors) -> UntracedCheck:
    """`traced` has both sides' outputs from the runs that were compared op by op."""
    is_compiled = any(run.is_compiled for run in pairing.sides.values())
    # Dynamo compiles anew for another grad mode, which would not be the code that the user runs.
    for in_callers_modes in (True, False) if is_compiled else (False,):
        sides = [
            _UntracedSide(name, pairing, backend, traced, in_callers_modes)
            for name, backend in zip(pairing.sides, backends, strict=True)
        ]
        crashes = [(x.name, x.crash) for x in sides if x.crash]
        if not crashes:
            break
    else:
        return UntracedCheck(crash=crashes[0])
    found = [x.caveat for x in sides if x.caveat]
    usable = [x for x in sides if not x.caveat]
    if compiled := [x.name for x in usable if x.kind == "compiled" and x.deviations is None]:
        found.append(caveats.compiled(compiled))
    shown = [x for x in usable if x.differs or x.kind in ("compiled", "optimised")]
    pairs = pairing.output_pairs() if shown else {}
    rows = [_row(pairing, pair, name, traced, shown) for pair, name in pairs.items()]
    deviations = {x: y for side in sides for x, y in (side.deviations or {}).items()}
    return UntracedCheck(rows, found, deviations=deviations)


class _UntracedSide:
    """One side's untraced outputs, and how far each is from the traced one."""

    def __init__(
        self, name: str, pairing: Pairing, backend: Backend, traced: Tensors, in_callers_modes: bool
    ) -> None:
        self.name, self._pairing, self._run = name, pairing, pairing.sides[name]
        self.kind = _kind(self._run)
        self.crash: Crash | None = None
        self.caveat: Caveat | None = None
        self.outputs: Tensors = {}
        self.added: dict[Pair, Distance] = {}
        self.deviations: Mapping[Activation, Deviation] | None = None
        self.cause = _CAUSES[self.kind].format(name)
        self._unsaturated: Callable[[], UntracedOutputs | Crash] | None = None
        result = backend.run_untraced(in_callers_modes)
        if isinstance(result, Crash):
            self.crash = replace(result, op=f"{self.kind} run")
            return
        self.outputs, self.deviations = self._by_activation(result), result.deviations
        self._unsaturated = result.unsaturated if self._run.is_quantised else None
        if result.is_stale:
            self.cause = _CAUSES["stale"].format(name)
        self.added = self._distances(traced, self.outputs)
        if self._run.is_compiled and not result.ran_compiled:
            self.caveat = caveats.ran_eagerly(name, in_trace=False)
        elif self.differs or self._run.is_compiled:  # which can be right at its first call only
            again = backend.run_untraced(in_callers_modes)
            repeated = {} if isinstance(again, Crash) else self._by_activation(again)
            both = self._distances(self.outputs, repeated)
            if any(x.fails for pair, x in both.items() if self.own(pair) in self.outputs):
                self.caveat = caveats.nondeterministic(name)
            elif self._run.is_compiled and self.differs and result.other_rng:
                self.caveat = caveats.other_random_numbers(name)

    @property
    def differs(self) -> bool:
        return any(x.fails for x in self.added.values())

    @functools.cached_property
    def unsaturated(self) -> Tensors:
        result = self._unsaturated() if self._unsaturated else None
        return self._by_activation(result) if isinstance(result, UntracedOutputs) else {}

    def own(self, pair: Pair) -> Activation:
        return pair.reference if self.name == "reference" else pair.candidate

    def _by_activation(self, result: UntracedOutputs) -> Tensors:
        outputs = self._run.root.outputs.items()
        return {x: result.tensors[label] for label, x in outputs if label in result.tensors}

    def _distances(self, before: Tensors, after: Tensors) -> dict[Pair, Distance]:
        found = {}
        for pair in self._pairing.output_pairs():
            own = self.own(pair)
            tolerance = self._pairing.tolerances.between(pair.reference, pair.candidate)
            if own in before and own in after:
                found[pair] = measure(before[own], after[own], tolerance)
            else:
                found[pair] = incomparable(tolerance)
        return found


def _kind(run: RunOutline) -> str:
    if run.is_onnx:
        return "optimised"
    return "compiled" if run.is_compiled else "fused" if run.is_fusable else "untraced"


def _row(
    pairing: Pairing, pair: Pair, name: str, traced: Tensors, sides: Sequence[_UntracedSide]
) -> Row:
    tolerances, ends = pairing.tolerances, (pair.reference, pair.candidate)
    tolerance = tolerances.between(*ends)
    real = {x: traced.get(x) for x in ends}
    real |= {side.own(pair): side.outputs.get(side.own(pair)) for side in sides}
    ours, theirs = (real[x] for x in ends)
    if ours is None or theirs is None:
        distance = incomparable(tolerance)
    else:
        distance = pair.measure(ours, theirs, tolerance)
    culprit = max(reversed(sides), key=lambda x: (x.added[pair].rel_error, x.kind == "compiled"))
    changed = [x for x in sides if tolerances.exceeds_rounding(x.added[pair])]
    # If both sides change alike, as two fused encoders do, all that differs came earlier.
    earlier = pair.measure(traced[pair.reference], traced[pair.candidate], tolerance)
    has_grown = tolerances.exceeds_drift(distance) and not tolerances.exceeds_drift(earlier)
    is_explained = len(changed) == 2 and earlier.fails and not has_grown
    if is_quantised(pairing) or (culprit.kind == "optimised" and differs_in_dtype(pairing)):
        is_explained |= distance.felt_error < _GROWTH * earlier.felt_error
    is_new = distance.fails and bool(changed) and not is_explained
    row = Row(
        "",
        f"{culprit.kind} {name}",
        NEW if is_new else INHERITED if distance.fails else OK,
        new_error=culprit.added[pair].rel_error,
        reference_nonfinite=0 if ours is None else nonfinite(statistics(ours)),
        candidate_nonfinite=0 if theirs is None else nonfinite(statistics(theirs)),
        cause=culprit.cause if is_new else "",
        candidate=pair.candidate.name or "output",
        shape=pair.reference.shape,
    )
    if distance.fails and ours is not None and theirs is not None:
        exact = next(
            (x.unsaturated.get(pair.candidate) for x in sides if x.name == "candidate"), None
        )
        if exact is not None:
            left = pair.measure(ours, exact, tolerance).rel_error
            if _GROWTH * left < distance.rel_error:
                tried = _UNSATURATED.format(share_text(left), share_text(distance.rel_error))
                row = replace(row, status=NEW, cause=f"{_SATURATED} {tried}")
                if not is_explained:  # else the layers' own rows have that error
                    row = replace(row, new_error=measure(exact, theirs, tolerance).rel_error)
    return measured(row, distance)
