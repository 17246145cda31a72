"""Where a pass stops by itself."""

import bisect
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

import torch

from tensorscope.checks.numerics.masks import has_infinite_constant
from tensorscope.checks.numerics.nonfinite_tracker import NonfiniteTracker
from tensorscope.errors import HookError
from tensorscope.hooks.targets import PatternTarget
from tensorscope.record.exceptions import message_of
from tensorscope.record.steps import Record
from tensorscope.stepping.events import Event
from tensorscope.torch_compat.global_state import RngState, grad_mode
from tensorscope.torch_compat.nesting import main_tensors
from tensorscope.tracing.statistics import statistics
from tensorscope.tracing.tracer import Tracer

Condition = Callable[[torch.Tensor], object]
NONFINITE = "nonfinite"


@dataclass(eq=False)
class BreakpointState:
    """One breakpoint, and where its condition has held.

    The condition is evaluated once for each moment, however often that is replayed.
    """

    number: int
    target: PatternTarget
    on_entry: bool
    when: Condition | str | None
    hit: int | None
    enabled: bool = True
    results: dict[int, bool] = field(default_factory=dict)  # of the condition, by moment
    _hits: list[int] = field(default_factory=list)  # the moments at which it held, in order

    def should_stop(self, event: Event, tracer: Tracer, tracker: NonfiniteTracker) -> bool:
        if not self.enabled or (event.kind == "entry") != self.on_entry or event.error:
            return False
        kind = event.kind if event.kind in ("op", "tap", "node") else "module"
        is_function = kind == "module" and not (event.call and event.call.kind)
        if is_function or self.target.name_for(kind, event.name) is None:
            return False
        if event.moment not in self.results:
            self.results[event.moment] = False  # it stays so if the condition raises
            if self._holds(event, tracer, tracker):
                self.results[event.moment] = True
                bisect.insort(self._hits, event.moment)
        return self.stops_at(event.moment)

    def stops_at(self, moment: int) -> bool:
        if not (self.enabled and self.results.get(moment)):
            return False
        return self.hit is None or self.hit == self.hits_until(moment)

    def hits_until(self, moment: int) -> int:
        return bisect.bisect_right(self._hits, moment)

    def forget_after(self, moment: int) -> None:
        del self._hits[self.hits_until(moment) :]
        self.results = {at: result for at, result in self.results.items() if at <= moment}

    def matches_nothing(self, record: Record, taps: Iterable[str]) -> bool:
        points = [("op", f"{step.module}:{step.op}") for step in record.steps]
        points += [("module", call.path) for call in record.calls] + [("tap", x) for x in taps]
        return not self.target.nodes and all(
            self.target.name_for(*point) is None for point in points
        )

    def _holds(self, event: Event, tracer: Tracer, tracker: NonfiniteTracker) -> bool:
        if self.when is None:
            return True
        tensors = main_tensors(event.arguments if self.on_entry else event.output)
        if isinstance(self.when, str):
            return any(_is_nonfinite(tensor, event, tracer, tracker) for tensor in tensors)
        rng = RngState.now()  # a condition that draws numbers must not change dropout
        try:
            with grad_mode(False):
                result = self.when(tensors[0]) if tensors else False
            return bool(result.any() if isinstance(result, torch.Tensor) else result)
        except Exception as error:
            raise HookError(
                f"The condition of breakpoint {self.number} failed at {event.name!r} with "
                f"{type(error).__name__}: {message_of(error)}"
            ) from error
        finally:
            rng.restore(RngState.now())


def _is_nonfinite(
    tensor: torch.Tensor, event: Event, tracer: Tracer, tracker: NonfiniteTracker
) -> bool:
    """Whether it has a NaN, or an inf that is no mask."""
    value = tracer.flow.read(tensor)
    stats = value.stats or statistics(tensor)
    if stats is None or stats.finite or stats.nan:
        return bool(stats and stats.nan)
    if (value, "inf") in tracker.trails:
        return tracker.trails.fault(value) is not None
    # The tracker has not seen where this one first appeared: statistics are off, or on a device.
    if event.step is not None:
        if has_infinite_constant(event.step):
            return False
        operands = filter(None, map(statistics, main_tensors(event.arguments)))
        if all(operand.finite for operand in operands):
            return True
    return tensor.is_complex() or tensor.layout != torch.strided or bool(tensor.isposinf().any())
