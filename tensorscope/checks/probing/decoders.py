"""Feeds a model a sequence piece by piece, handing its KV cache on."""

import functools
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from tensorscope.checks.probing.alignment import distance
from tensorscope.checks.probing.cache_interface import CacheInterface, has_tensors
from tensorscope.checks.probing.named_inputs import (
    POSITIONS,
    SequenceInput,
    named_arguments,
    with_arguments,
)
from tensorscope.checks.probing.no_noise import NoNoiseMode
from tensorscope.checks.probing.pairs import SMALLEST
from tensorscope.checks.probing.perturbing import replaced
from tensorscope.checks.probing.trials import Call, TrialError, TrialRunner
from tensorscope.torch_compat.nesting import Arguments, main_tensors

_OF_THE_PROMPT = re.compile("pixel|image|video|audio|features")


@dataclass(frozen=True)
class Decoder:
    """One way to do that.

    Attributes:
        arguments: For the whole sequence, with the cache that it starts from.
        sequences: The inputs that are cut to each piece. The first has the tokens.
        held: How many positions that cache has already, as far as a mask shows.
        gives_positions: Whether to pass the positions that the call left out.
        masks_cover_cache: Whether a piece's mask also has the positions before it.
        repeats_tokens: Whether all inputs have, for a model that picks the new ones itself.
        dropped: The arguments that only the first piece gets, such as an image.
    """

    runner: TrialRunner
    interface: CacheInterface
    arguments: Arguments
    sequences: Sequence[SequenceInput]
    held: int = 0
    gives_positions: bool = False
    masks_cover_cache: bool = True
    repeats_tokens: bool = False
    dropped: Sequence[str] = ()

    def piece(self, start: int, stop: int) -> Arguments:
        """The call's own arguments, cut to these positions."""
        cuts = {id(x.input.tensor): self._cut(x, start, stop) for x in self.sequences}
        return replaced(self.arguments, cuts)

    def decoded(self, first: int, stop: int, call: Callable[[Arguments], Call]) -> Arguments:
        """Feed `first` positions at once, then one by one. The last call is left to make."""
        arguments = self._cached_piece(0, first, None)
        for position in range(first, stop):
            arguments = self._cached_piece(position, position + 1, call(arguments))
        return arguments

    def with_cache(self, first: int, has_more: bool) -> "Decoder | None":
        """The first way in which a call on `first` positions fills a cache, if there is one."""
        for decoder in self._starts():
            try:
                if decoder.keeps_something(first, has_more):
                    return decoder
            except TrialError:
                continue
        return None

    def keeps_something(self, first: int, has_more: bool) -> bool:
        """Whether a call returns a cache, fills the one it is given, or fills one of its own."""
        interface, runner = self.interface, self.runner
        with runner.isolation() as isolation:
            call = runner.call(self._cached_piece(0, first, None), isolation)
            if interface.returned(call.output) or has_tensors(interface.given(call.arguments)):
                return True
            if not (has_more and (interface.switches or interface.positions)):
                return False
            following = self._cached_piece(first, first + 1, call)
            after = runner.call(following, isolation, modes=[NoNoiseMode()]).output
        with runner.isolation() as isolation:
            try:
                alone = runner.call(following, isolation, modes=[NoNoiseMode()]).output
            except TrialError:
                return True
        pairs = zip(main_tensors(after), main_tensors(alone), strict=False)
        return any(distance(*x) > SMALLEST for x in pairs)

    def accepted_variants(self, first: int) -> Iterator["Decoder"]:
        """Each convention by which the model takes one more position and gives one result.

        Raises:
            TrialError: If there is none.
        """
        variants = list(self._variants())
        refusals: list[TrialError] = []
        for decoder in variants:
            # Positions that the call leaves out are the model's to work out, if it can do without.
            if decoder.gives_positions > self.gives_positions and len(refusals) < len(variants) - 1:
                return
            try:
                decoder.try_one_more(first)
            except TrialError as refusal:
                refusals.append(refusal)
            else:
                yield decoder
        if len(refusals) == len(variants):
            raise TrialError(f"given one more position and the cache, {refusals[0]}")

    def try_one_more(self, first: int) -> None:
        """A mask of the wrong length may broadcast, and so give a result for every position."""
        with self.runner.isolation() as isolation:
            call = functools.partial(self.runner.call, isolation=isolation)
            before = call(self._cached_piece(0, first, None))
            after = call(self._cached_piece(first, first + 1, before))
        shapes = [
            next((x.shape for x in main_tensors(y.output) if x.ndim), ()) for y in (before, after)
        ]
        sizes = list(zip(*shapes, strict=False))
        if any(new > old for old, new in sizes) or (
            self.repeats_tokens and (first, 1) not in sizes
        ):
            raise TrialError("the model gave results for the cached positions too")

    def _starts(self) -> Iterator["Decoder"]:
        """As called; with an empty cache to fill; or with the positions that may switch one on."""
        interface = self.interface
        if interface.names and all(x is None for x in interface.given(self.arguments)):
            caches: list[Any] = [*interface.annotated_caches(), None, {}, []]
            for empty in caches:
                changes = {} if empty is None else {interface.names[0]: empty}
                yield replace(
                    self, arguments=with_arguments(interface.model, self.arguments, changes)
                )
        else:
            yield self
            if interface.positions and not interface.names:
                yield replace(self, gives_positions=True)

    def _variants(self) -> Iterator["Decoder"]:
        yield self
        given = named_arguments(self.interface.model, self.arguments)
        if dropped := [x for x in given if _OF_THE_PROMPT.search(x) and not self._is_cut(x)]:
            yield replace(self, dropped=dropped)
        if any("mask" in x.input.name for x in self.sequences):
            yield replace(self, masks_cover_cache=False)
        yield replace(self, repeats_tokens=True)
        if self.interface.positions and not self.gives_positions:
            yield replace(self, gives_positions=True)

    def _cached_piece(self, start: int, stop: int, before: Call | None) -> Arguments:
        """With the cache on, and as the call before has left it."""
        arguments, interface = self.piece(start, stop), self.interface
        changes: dict[str, Any] = dict.fromkeys(interface.switches, True)
        if before is not None:
            used = named_arguments(interface.model, before.arguments)
            changes |= {x: used[x] for x in interface.names if x in used}
            changes |= dict.fromkeys(self.dropped)
            for name, cache in interface.returned(before.output).items():
                # Beside a cache that it fills in place, a model may return its attention weights.
                if _is_alike(cache, used.get(name)) or not has_tensors(used.get(name)):
                    changes[name] = cache
        given = named_arguments(interface.model, arguments)
        for name in interface.positions:
            first = given.get(name, interface.default(name))
            is_scalar = isinstance(first, torch.Tensor) and first.numel() == 1
            if type(first) is int or (is_scalar and not self._is_cut(name)):
                changes[name] = first + start
            elif first is None and self.gives_positions:
                changes[name] = self._positions(name, start, stop)
        return with_arguments(interface.model, arguments, changes)

    def _is_cut(self, name: str) -> bool:
        return any(x.input.path == name for x in self.sequences)

    def _positions(self, name: str, start: int, stop: int) -> int | torch.Tensor:
        if re.search("start|offset|len|index", name):
            return start
        positions = torch.arange(start, stop, device=self.sequences[0].input.tensor.device)
        return positions[None] if name.endswith("_ids") else positions

    def _cut(self, sequence: SequenceInput, start: int, stop: int) -> torch.Tensor:
        given, (*queries, keys) = sequence.input, sequence.axes
        start = 0 if self.repeats_tokens else start
        if given.is_data or POSITIONS.fullmatch(given.name) or not self.masks_cover_cache:
            return sequence.cut(given.tensor, start, stop)
        mask = given.tensor.narrow(keys, 0, self.held + stop)
        return (mask.narrow(queries[0], start, stop - start) if queries else mask).contiguous()


def _is_alike(ours: object, theirs: object) -> bool:
    return type(ours) is type(theirs) or all(isinstance(x, tuple | list) for x in (ours, theirs))
