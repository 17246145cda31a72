"""A scope's model, hooks and options."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from tensorscope.checks.diagnosis import Exemption
from tensorscope.hooks.kept import DEFAULT_BUDGET
from tensorscope.hooks.runner import Hook
from tensorscope.hooks.targets import PatternTarget
from tensorscope.loading.origins import Origin
from tensorscope.loading.sources import Loaded
from tensorscope.record.steps import Gap
from tensorscope.torch_compat.nesting import Arguments
from tensorscope.tracing.sites import SiteCache


@dataclass
class Setup:
    """What a scope brings to each run."""

    loaded: Loaded
    stats: bool = True
    budget: int = DEFAULT_BUDGET
    hooks: list[Hook] = field(default_factory=list)
    exemptions: list[Exemption] = field(default_factory=list)
    seen: set[str] = field(default_factory=set)  # modules and taps that earlier runs met
    input_note: str | Gap = ""  # in the setup of one call, what became of its arrays or media
    origin: Origin | None = None
    sites: SiteCache = field(default_factory=SiteCache, repr=False, compare=False)

    def target(
        self, pattern: str | Sequence[str], exclude: str | Sequence[str] | None
    ) -> PatternTarget:
        return PatternTarget(pattern, exclude, self.loaded.root, self.seen)

    def prepared(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple["Setup", Arguments]:
        """The setup for one call, and its arguments as the model takes them."""
        setup, inputs = self.for_call((args, kwargs))
        arguments, note = setup.loaded.prepare_with_note(inputs)
        return replace(setup, input_note=note) if note else setup, arguments

    def for_call(self, inputs: Arguments) -> tuple["Setup", Arguments]:
        """The same, but its arguments may still have NumPy arrays, and be on any device."""
        inputs, note = self.loaded.encoded(inputs)
        loaded = self.loaded.taking(inputs[1])
        is_same = loaded is self.loaded and not note
        return self if is_same else replace(self, loaded=loaded, input_note=note), inputs
