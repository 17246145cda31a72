"""The experiment of decoding token by token with a KV cache, against the full pass."""

import functools
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from tensorscope.checks.catalog import define
from tensorscope.checks.probing.alignment import Alignment, distance
from tensorscope.checks.probing.cache_interface import CacheInterface, has_tensors
from tensorscope.checks.probing.divergence import Divergence, divergence
from tensorscope.checks.probing.named_inputs import (
    POSITIONS,
    Input,
    SequenceInput,
    as_sequence,
    named_arguments,
    named_inputs,
    one_sample,
    subsets,
    with_argument,
)
from tensorscope.checks.probing.no_noise import NoNoiseMode
from tensorscope.checks.probing.padding_masks import padding_masks
from tensorscope.checks.probing.pairs import SMALLEST, Mismatch, Pair
from tensorscope.checks.probing.perturbing import is_mask_like, replaced
from tensorscope.checks.probing.trials import Call, NotApplicableError, TrialError, TrialRunner
from tensorscope.record.findings import Finding
from tensorscope.record.notation import counted
from tensorscope.record.op_traits import CONCATENATIONS
from tensorscope.torch_compat.nesting import Arguments, main_tensors, tensors_in

CACHE_MISMATCH = define(
    "cache-mismatch",
    "Decoding with the KV cache gave another output than the full pass.",
    "warning",
)

SUBJECT = "cache mismatches"
_MAX_DECODED = 6
_LABELS = re.compile("labels|targets?")


@dataclass(frozen=True)
class _Decoder:
    """One way to feed a model its sequence piece by piece.

    Attributes:
        arguments: For the whole sequence, with the cache that it starts from.
        sequences: The inputs that are cut to each piece.
        held: How many positions that cache has already, as far as a mask shows.
        gives_positions: Whether to pass the positions that the call left out.
        masks_cover_cache: Whether a piece's mask also has the positions before it.
        dropped: The arguments that only the first piece gets, such as an image.
    """

    model: Callable[..., Any]
    interface: CacheInterface
    arguments: Arguments
    sequences: Sequence[SequenceInput]
    held: int = 0
    gives_positions: bool = False
    masks_cover_cache: bool = True
    dropped: Sequence[str] = ()

    def piece(self, start: int, stop: int) -> Arguments:
        """The arguments for these positions, as the user would pass them with no more ado."""
        cuts = {id(x.input.tensor): self._cut(x, start, stop) for x in self.sequences}
        return replaced(self.arguments, cuts)

    def cached_piece(self, start: int, stop: int, before: Call | None) -> Arguments:
        """With the cache on, and as the call before has left it."""
        arguments, interface = self.piece(start, stop), self.interface
        changes: dict[str, Any] = dict.fromkeys(interface.switches, True)
        if before is not None:
            used = named_arguments(self.model, before.arguments)
            changes |= {x: used[x] for x in interface.names if x in used}
            changes |= interface.returned(before.output) | dict.fromkeys(self.dropped)
        given = named_arguments(self.model, arguments)
        for name in interface.positions:
            first = given.get(name, interface.default(name))
            is_scalar = isinstance(first, torch.Tensor) and first.numel() == 1
            if type(first) is int or (is_scalar and not self._is_cut(name)):
                changes[name] = first + start
            elif first is None and self.gives_positions:
                changes[name] = self._positions(name, start, stop)
        for name, value in changes.items():
            arguments = with_argument(self.model, arguments, name, value)
        return arguments

    def decoded(self, first: int, stop: int, call: Callable[[Arguments], Call]) -> Arguments:
        """Feed `first` positions at once, then one by one. The last call is left to make."""
        arguments = self.cached_piece(0, first, None)
        for position in range(first, stop):
            arguments = self.cached_piece(position, position + 1, call(arguments))
        return arguments

    def _is_cut(self, name: str) -> bool:
        return any(x.input.path == name for x in self.sequences)

    def _positions(self, name: str, start: int, stop: int) -> Any:
        if re.search("start|offset|len|index", name):
            return start
        positions = torch.arange(start, stop, device=self.sequences[0].input.tensor.device)
        return positions[None] if name.endswith("_ids") else positions

    def _cut(self, sequence: SequenceInput, start: int, stop: int) -> torch.Tensor:
        given, (*queries, keys) = sequence.input, sequence.axes
        if given.is_data or POSITIONS.fullmatch(given.name) or not self.masks_cover_cache:
            return sequence.cut(given.tensor, start, stop)
        mask = given.tensor.narrow(keys, 0, self.held + stop)
        return (mask.narrow(queries[0], start, stop - start) if queries else mask).contiguous()


def cache_mismatch(
    runner: TrialRunner, batch_axis: int, axis: int | None, output: Any
) -> Finding | None:
    """The first step at which cached decoding differs from the full pass.

    Args:
        runner: Repeats the call.
        batch_axis: The axis of the inputs that counts samples.
        axis: The one that counts positions, if the user has said.
        output: Of the probe's own run.

    Raises:
        NotApplicableError: If the model takes no cache.
    """
    interface = CacheInterface(runner.model)
    if not (
        interface.names or interface.switches or interface.positions or interface.returned(output)
    ):
        raise NotApplicableError
    experiment = _CacheExperiment(runner, batch_axis, axis)
    if (found := experiment.mismatch()) is None:
        return None
    pair, mismatch, details = found
    where = divergence(pair, mismatch)
    violation = CACHE_MISMATCH(details, hint=_hint(where, interface))
    return where.finding(violation, "differ from the full pass")


class _CacheExperiment:
    """Each decoded position is compared with a full pass over the sequence up to it."""

    def __init__(self, runner: TrialRunner, batch_axis: int, axis: int | None) -> None:
        self._runner, self._model, self._batch_axis = runner, runner.model, batch_axis
        self._interface = CacheInterface(runner.model)
        self._arguments = self._without_labels(runner.arguments)
        given = named_arguments(self._model, self._arguments)
        # `forward(q, kv)` is cross-attention.
        self._interface.names = [
            x
            for x in self._interface.names
            if not isinstance(given.get(x), torch.Tensor) or re.search("cache|_k|_v", x)
        ]
        self._caches = [given.get(x) for x in self._interface.names]
        self._is_filled = any(x.any() for _, x in tensors_in(self._caches))
        self._start, self._stop, self._held = 0, 0, 0
        self._choose_sequence(axis)

    def mismatch(self) -> tuple[Pair, Mismatch, str] | None:
        start, length = self._start, self._stop
        first = max((start + length) // 2, length - _MAX_DECODED, min(start + 2, length - 1))
        full, decoder = self._decoders(first)
        stops = [min(x, length) for x in (first + 1, first + 2, length)]
        for stop in dict.fromkeys([first, *stops]):
            alignment = Alignment(stop, stop - 1, stop)
            if stop == first:
                alignment = Alignment(stop, start, stop, is_cut=False)
            whole = functools.partial(_only, full.piece(0, stop))
            part = functools.partial(decoder.decoded, first, stop)
            pair = Pair(
                self._runner, SUBJECT, whole, part, alignment, self._interface.returned, True
            )
            if (mismatch := pair.mismatch()) is not None:
                how = f"{counted(first, 'position')} went into the cache at once"
                where = "For those"
                if stop > first:
                    how += f", then {stop - first} more" + ", one by one" * (stop > first + 1)
                    where = f"At position {stop - 1}"
                return pair, mismatch, f"{how}. {where}, {mismatch.text} from the full pass."
        return None

    def _without_labels(self, arguments: Arguments) -> Arguments:
        """A loss is of no use here. Labels that stand for a decoder's input become that."""
        given, parameters = named_arguments(self._model, arguments), self._interface.parameters
        for name in filter(_LABELS.fullmatch, given):
            labels = given[name]
            if isinstance(labels, torch.Tensor) and self._interface.default(name) is None:
                arguments = with_argument(self._model, arguments, name, None)
                if "decoder_input_ids" in parameters and "decoder_input_ids" not in given:
                    ids = labels.clamp(min=0)
                    arguments = with_argument(self._model, arguments, "decoder_input_ids", ids)
        return arguments

    def _inputs(self) -> list[Input]:
        given = named_arguments(self._model, self._arguments)
        return named_inputs({k: x for k, x in given.items() if k not in self._interface.names})

    def _choose_sequence(self, axis: int | None) -> None:
        """With a padding mask, one sample is taken, so that every decoded position is real."""
        data = [x for x in self._inputs() if x.is_data and x.tensor.ndim]
        order = list(self._interface.parameters)
        data.sort(key=lambda x: order.index(x.path) if x.path in order else len(order))
        if not data:
            raise NotApplicableError
        main = next((x for x in data if x.is_target_side), data[0])
        shape, is_flat = main.tensor.shape, main.tensor.ndim == 1
        self._path, self._axis = (
            main.path,
            (1 - self._batch_axis if axis is None else axis) % len(shape),
        )
        self._stop, samples = shape[self._axis], 1 if is_flat else shape[int(self._axis == 0)]
        for mask, *_ in padding_masks(self._inputs(), self._batch_axis):
            held = mask.real.shape[1] - self._stop
            if mask.sequence.input.is_target_side != main.is_target_side or mask.real.all():
                continue
            if held == 0 and not self._is_filled and len(mask.real) == samples:
                spans = [mask.span(row) for row in range(samples)]
                row = max(range(samples), key=lambda x: _merit(*spans[x]))
                inputs = self._inputs()
                found = [as_sequence(x, samples, self._stop, self._batch_axis) for x in inputs]
                # A cache that the user has allocated is for this batch size.
                rows = [row] * (samples if has_tensors(self._caches) else 1)
                sequences = list(filter(None, found))
                self._arguments, _ = one_sample(self._arguments, inputs, sequences, rows, samples)
                self._start, self._stop = spans[row]
                return

    def _decoders(self, first: int) -> tuple[_Decoder, _Decoder]:
        """One for the full pass, and the first way of decoding that the model takes."""
        full, prefills = self._full_pass(max(first, 1)), []
        for decoder in self._starts(full):
            try:
                if self._keeps_something(decoder, max(first, 1)):
                    prefills.append(decoder)
                    break
            except TrialError:
                continue
        if not prefills:
            interface = self._interface
            is_plain = not (interface.switches or interface.takes_any_keyword)
            if is_plain and any(re.search("cache|past", x) for x in interface.names):
                raise TrialError(
                    f"the model returned no cache. Pass an empty one as `{interface.names[0]}`"
                )
            raise NotApplicableError
        if self._stop - self._start < 2:
            raise TrialError("it needs two or more positions. Pass the whole sequence")
        refusals = []
        for decoder in self._variants(prefills[0]):
            try:
                with self._runner.isolation() as isolation:
                    call = functools.partial(self._runner.call, isolation=isolation)
                    call(decoder.decoded(first, first + 1, call))
                return self._without_cache(full), decoder
            except TrialError as refusal:
                refusals.append(refusal)
        raise TrialError(f"given one more position and the cache, {refusals[0]}")

    def _full_pass(self, stop: int) -> _Decoder:
        """Finds the inputs that the model needs to have cut along with the sequence."""
        inputs = self._inputs()
        main = next(x for x in inputs if x.path == self._path)
        length, rank = main.tensor.shape[self._axis], main.tensor.ndim
        samples = 1 if rank == 1 else main.tensor.shape[int(self._axis == 0)]
        certain, doubtful, held = [SequenceInput(main, (self._axis,))], [], 0
        for given in (x for x in inputs if x is not main):
            is_own = not given.is_data and given.is_target_side == main.is_target_side
            is_own &= re.search("memory|enc|cross|context", given.name) is None
            extra = given.tensor.shape[-1] - length if given.tensor.ndim > 1 else 0
            if is_own and self._is_filled and extra > 0 and is_mask_like(given.tensor):
                last, held = given.tensor.ndim - 1, extra
                has_queries = last > 1 and given.tensor.shape[-2] == length
                certain.append(SequenceInput(given, (last - 1, last) if has_queries else (last,)))
            elif sequence := as_sequence(given, samples, length, self._batch_axis):
                (certain if is_own else doubtful).append(sequence)
        refusals = []
        for chosen in subsets(doubtful):
            decoder = _Decoder(
                self._model, self._interface, self._arguments, certain + chosen, held
            )
            try:
                self._runner.check(decoder.piece(0, min(stop, length)))
                return decoder
            except TrialError as refusal:
                refusals.append(refusal)
        if not self._interface.names:
            raise NotApplicableError
        raise TrialError(f"given fewer positions, {refusals[0]}")

    def _starts(self, full: _Decoder) -> Iterator[_Decoder]:
        """As called; then with the positions that may switch a cache on, or an empty container."""
        interface = self._interface
        yield full
        if not interface.names:
            yield from [replace(full, gives_positions=True)] * bool(interface.positions)
        elif all(x is None for x in self._caches):
            for empty in ({}, []):
                arguments = with_argument(self._model, full.arguments, interface.names[0], empty)
                yield replace(full, arguments=arguments)

    def _keeps_something(self, decoder: _Decoder, stop: int) -> bool:
        """Whether a call returns a cache, fills the one it is given, or fills one of its own."""
        interface, runner = self._interface, self._runner
        with runner.isolation() as isolation:
            call = runner.call(decoder.cached_piece(0, stop, None), isolation)
            used = named_arguments(self._model, call.arguments)
            if interface.returned(call.output) or has_tensors(
                [used.get(x) for x in interface.names]
            ):
                return True
            if stop >= self._stop or not (interface.switches or interface.positions):
                return False
            following = decoder.cached_piece(stop, stop + 1, call)
            after = runner.call(following, isolation, modes=[NoNoiseMode()]).output
        with runner.isolation() as isolation:
            try:
                alone = runner.call(following, isolation, modes=[NoNoiseMode()]).output
            except TrialError:
                return True
        pairs = zip(main_tensors(after), main_tensors(alone), strict=False)
        return any(distance(*x) > SMALLEST for x in pairs)

    def _variants(self, decoder: _Decoder) -> Iterator[_Decoder]:
        yield decoder
        if any(not x.input.is_data for x in decoder.sequences):
            yield replace(decoder, masks_cover_cache=False)
        given, cut = (
            named_arguments(self._model, decoder.arguments),
            {x.input.path for x in decoder.sequences},
        )
        others = [
            name
            for name, value in given.items()
            if isinstance(value, torch.Tensor) and name not in (*cut, *self._interface.names)
        ]
        if optional := [x for x in others if re.search("pixel|image|video|audio|features", x)]:
            yield replace(decoder, dropped=optional)
        if self._interface.positions and not decoder.gives_positions:
            yield replace(decoder, gives_positions=True)

    def _without_cache(self, full: _Decoder) -> _Decoder:
        """An empty cache is left out if it may be, or its faults would be on both sides."""
        arguments, interface = full.arguments, self._interface
        given = named_arguments(self._model, arguments)
        for name in () if self._is_filled else interface.names:
            if given.get(name) is not None and interface.default(name) is None:
                arguments = with_argument(self._model, arguments, name, None)
        for name in interface.switches:
            if given.get(name) and not self._is_filled and interface.default(name) is False:
                arguments = with_argument(self._model, arguments, name, False)
        return replace(full, arguments=arguments)


def _only(arguments: Arguments, call: Callable[[Arguments], Call]) -> Arguments:
    return arguments


def _merit(start: int, stop: int) -> tuple[int, int, int]:
    """Enough tokens to decode a few, and then as much padding before them as there is."""
    return min(stop - start, 4), start, stop


def _hint(found: Divergence, interface: CacheInterface) -> str:
    step = found.step
    if step is None:
        return ""
    is_mask = any(x.dtype is torch.bool for x in found.path[: found.path.index(found.culprit)])
    if step.op == "scaled_dot_product_attention" and step.argument(5, "is_causal"):
        return (
            "`is_causal` lines the queries up with the first keys, not the last. Turn it off for "
            "a single query, or pass a mask that counts the cached positions."
        )
    if is_mask:
        return "The mask differs. Its rows must start at the length of the cache."
    if found.is_of_positions:
        given = f", or pass `{interface.positions[0]}`" if interface.positions else ""
        return f"Count the new positions from the length of the cache{given}."
    if step.op in CONCATENATIONS:
        return (
            "The cache holds other values than the full pass has. Check what is stored, in which "
            "order, and that no position sees a later one (`causal_axis`)."
        )
    return ""
