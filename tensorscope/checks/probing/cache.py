"""The experiment of decoding token by token with a KV cache, against the full pass."""

import functools
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch

from tensorscope.checks.catalog import define
from tensorscope.checks.probing.alignment import Alignment
from tensorscope.checks.probing.cache_interface import CacheInterface
from tensorscope.checks.probing.decoders import Decoder
from tensorscope.checks.probing.divergence import Divergence, divergence
from tensorscope.checks.probing.named_inputs import (
    Input,
    SequenceInput,
    as_sequence,
    named_arguments,
    named_inputs,
    one_sample,
    subsets,
    with_arguments,
)
from tensorscope.checks.probing.padding_masks import padding_masks
from tensorscope.checks.probing.pairs import Mismatch, Pair, one_call
from tensorscope.checks.probing.perturbing import is_mask_like
from tensorscope.checks.probing.trials import NotApplicableError, TrialError, TrialRunner
from tensorscope.record.findings import Finding
from tensorscope.record.notation import counted
from tensorscope.record.op_traits import CONCATENATIONS
from tensorscope.torch_compat.nesting import Arguments, tensors_in

CACHE_MISMATCH = define(
    "cache-mismatch", "Decoding with the KV cache differs from the full pass.", "warning"
)

SUBJECT = "cache mismatches"
_MAX_DECODED = 6
_LABELS = re.compile("labels|targets?")
_OF_AN_ENCODER = re.compile("memory|enc|cross|context")


@dataclass(frozen=True)
class _Prompt:
    """A call in which the positions from `start` to `stop` are real, in every sample."""

    arguments: Arguments
    start: int
    stop: int

    def first_pieces(self) -> list[int]:
        """How many positions to feed at once. An image's placeholders may need more than half."""
        half = max((self.start + self.stop) // 2, self.stop - _MAX_DECODED)
        longest = max(self.stop - 1, 1)
        return sorted({min(max(half, self.start + 2), longest), longest})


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
    interface = CacheInterface(runner.model, runner.arguments)
    if not (
        interface.names or interface.switches or interface.positions or interface.returned(output)
    ):
        raise NotApplicableError
    experiment = _CacheExperiment(runner, interface, batch_axis, axis)
    if (found := experiment.mismatch()) is None:
        return None
    pair, mismatch, details = found
    where = divergence(pair, mismatch)
    violation = CACHE_MISMATCH(details, hint=_hint(where, interface))
    return where.finding(violation, "differ from the full pass")


class _CacheExperiment:
    """Each decoded position is compared with a full pass over the sequence up to it."""

    def __init__(
        self, runner: TrialRunner, interface: CacheInterface, batch_axis: int, axis: int | None
    ) -> None:
        self._runner, self._interface, self._batch_axis = runner, interface, batch_axis
        self._arguments = self._without_labels(runner.arguments)
        self._is_filled = any(x.any() for _, x in tensors_in(interface.given(self._arguments)))
        order = list(interface.parameters)
        data = [x for x in self._inputs(self._arguments) if x.is_data and x.tensor.ndim]
        data.sort(key=lambda x: order.index(x.path) if x.path in order else len(order))
        if not data:
            raise NotApplicableError
        self._tokens = next((x for x in data if x.is_target_side), data[0])
        self._axis = (1 - batch_axis if axis is None else axis) % self._tokens.tensor.ndim

    def mismatch(self) -> tuple[Pair, Mismatch, str] | None:
        """There is one only if no convention that the model accepts gives the right result."""
        prompt, first, full = self._full_pass()
        decoder, interface = full.with_cache(first, first < prompt.stop), self._interface
        if decoder is None:
            is_plain = not (interface.switches or interface.takes_any_keyword)
            if is_plain and any(re.search("cache|past", x) for x in interface.names):
                name = interface.names[0]
                raise TrialError(f"the model returned no cache. Pass an empty one as `{name}`")
            raise NotApplicableError
        if prompt.stop - prompt.start < 2:
            raise TrialError("it needs two or more positions. Pass the whole sequence")
        full, found = self._without_cache(full), []
        for variant in decoder.accepted_variants(first):
            if (mismatch := self._compare(prompt, first, full, variant)) is None:
                return None
            found.append(mismatch)
        return found[0]

    def _compare(
        self, prompt: _Prompt, first: int, full: Decoder, decoder: Decoder
    ) -> tuple[Pair, Mismatch, str] | None:
        """A fault may show at once, once the cache has been extended, or when a window is full."""
        for stop in sorted({first, first + 1, min(first + 2, prompt.stop), prompt.stop}):
            how, where = f"{counted(first, 'position')} went into the cache at once", "For those"
            alignment = Alignment(stop, prompt.start, stop, is_cut=False)
            if stop > first:
                how += f", then {stop - first} more" + ", one by one" * (stop > first + 1)
                alignment, where = Alignment(stop, stop - 1, stop), f"At position {stop - 1}"
            whole = one_call(full.piece(0, stop))
            part = functools.partial(decoder.decoded, first, stop)
            pair = Pair(self._runner, SUBJECT, whole, part, alignment, self._interface, True)
            if (mismatch := pair.mismatch()) is not None:
                return pair, mismatch, f"{how}. {where}, {mismatch.text} from the full pass."
        return None

    def _without_labels(self, arguments: Arguments) -> Arguments:
        """A loss is of no use here. Labels that stand for a decoder's input become that."""
        interface, changes = self._interface, dict[str, Any]()
        given = named_arguments(interface.model, arguments)
        for name in filter(_LABELS.fullmatch, given):
            if isinstance(given[name], torch.Tensor) and interface.default(name) is None:
                changes[name] = None
                if "decoder_input_ids" in interface.parameters.keys() - given.keys():
                    changes["decoder_input_ids"] = given[name].clamp(min=0)
        return with_arguments(interface.model, arguments, changes)

    def _without_cache(self, full: Decoder) -> Decoder:
        """An empty cache is left out if it may be, or its faults would be on both sides."""
        interface = self._interface
        given = named_arguments(interface.model, full.arguments)
        defaults = {x: interface.default(x) for x in (*interface.names, *interface.switches)}
        changes = {k: x for k, x in defaults.items() if k in given and (x is None or x is False)}
        without = replace(full, arguments=with_arguments(interface.model, full.arguments, changes))
        return full if self._is_filled else without

    def _inputs(self, arguments: Arguments) -> list[Input]:
        given = named_arguments(self._interface.model, arguments)
        return named_inputs({k: x for k, x in given.items() if k not in self._interface.names})

    def _sizes(self, tokens: torch.Tensor) -> tuple[int, int]:
        """The samples and the positions."""
        return 1 if tokens.ndim == 1 else tokens.shape[self._axis == 0], tokens.shape[self._axis]

    def _prompts(self) -> Iterator[_Prompt]:
        """With padding, one sample: alone or, if the batch size is fixed, repeated."""
        inputs, (samples, length) = self._inputs(self._arguments), self._sizes(self._tokens.tensor)
        for mask, *_ in padding_masks(inputs, self._batch_axis):
            is_own = mask.sequence.input.is_target_side == self._tokens.is_target_side
            if (
                is_own
                and mask.real.shape == (samples, length)
                and not (self._is_filled or mask.real.all())
            ):
                row = max(range(samples), key=lambda x: _merit(*mask.span(x)))
                sequences = [as_sequence(x, samples, length, self._batch_axis) for x in inputs]
                is_allocated = any(tensors_in(self._interface.given(self._arguments)))
                for count in sorted({samples if is_allocated else 1, samples}):
                    arguments, _ = one_sample(
                        self._arguments, inputs, [*filter(None, sequences)], [row] * count, samples
                    )
                    yield _Prompt(arguments, *mask.span(row))
                return
        yield _Prompt(self._arguments, 0, length)

    def _full_pass(self) -> tuple[_Prompt, int, Decoder]:
        """A prompt, a length of its start that the model takes, and how to cut the inputs so."""
        refusals = []
        for prompt in self._prompts():
            for first in prompt.first_pieces():
                for decoder in self._cuts(prompt.arguments):
                    try:
                        self._runner.check(decoder.piece(0, first))
                        return prompt, first, decoder
                    except TrialError as refusal:
                        refusals.append(refusal)
        if not self._interface.names:
            raise NotApplicableError
        raise TrialError(f"given fewer positions, {refusals[0]}")

    def _cuts(self, arguments: Arguments) -> Iterator[Decoder]:
        """Masks and positions go with the tokens. Other inputs may be as long by chance."""
        inputs = self._inputs(arguments)
        tokens = next(x for x in inputs if x.path == self._tokens.path)
        samples, length = self._sizes(tokens.tensor)
        certain, held = [SequenceInput(tokens, (self._axis,))], 0
        doubtful: list[SequenceInput] = []
        for given in (x for x in inputs if x is not tokens):
            is_own = not (given.is_data or _OF_AN_ENCODER.search(given.name))
            is_own &= given.is_target_side == tokens.is_target_side
            shape = given.tensor.shape
            is_longer = len(shape) > 1 and shape[-1] > length and is_mask_like(given.tensor)
            if is_own and is_longer and self._is_filled:
                last, held = len(shape) - 1, shape[-1] - length
                has_queries = last > 1 and shape[-2] == length
                certain.append(SequenceInput(given, (last - 1, last) if has_queries else (last,)))
            elif sequence := as_sequence(given, samples, length, self._batch_axis):
                (certain if is_own else doubtful).append(sequence)
        for chosen in subsets(doubtful):
            yield Decoder(self._runner, self._interface, arguments, certain + chosen, held)


def _merit(start: int, stop: int) -> tuple[int, int, int]:
    """Enough tokens to decode a few, and then as much padding before them as there is."""
    return min(stop - start, 4), start, stop


def _hint(found: Divergence, interface: CacheInterface) -> str:
    step = found.step
    if step is None:
        return ""
    if step.op == "scaled_dot_product_attention" and step.argument(5, "is_causal"):
        return (
            "`is_causal` lines the queries up with the first keys, not the last. Turn it off for "
            "a single query, or pass a mask that counts the cached positions."
        )
    if any(x.dtype is torch.bool for x in found.path[: found.path.index(found.culprit)]):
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
