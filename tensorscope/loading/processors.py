"""Turns texts, images and sounds into an `hf:` model's inputs, by the model's own processor."""

import functools
import inspect
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from tensorscope.errors import LoadError, UsageError
from tensorscope.loading import media
from tensorscope.loading.hub import PROCESSOR_CONFIGS
from tensorscope.loading.media import Kind
from tensorscope.loading.pretrained.repository import Repository
from tensorscope.loading.tokenizers import has_vocabulary
from tensorscope.record.notation import listed
from tensorscope.torch_compat.nesting import Arguments

_KEYWORDS: dict[str, Kind] = {"text": "text", "images": "image", "image": "image", "audio": "sound"}
_NOUNS: dict[Kind, str] = {"text": "text", "image": "an image", "sound": "a sound"}


class Processor:
    """A pretrained model's tokenizer, image processor and feature extractor, loaded at need.

    Attributes:
        taken: The kinds of media that the model has an input for.
    """

    def __init__(self, model: nn.Module, repository: Repository, trust: bool) -> None:
        self._repository, self._name, self._trust = repository, repository.name, trust
        self._config: Any = model.config
        self._generation = getattr(model, "generation_config", None)
        self._parameters = inspect.signature(model.forward).parameters
        takes: dict[Kind, bool] = {
            "text": not {"input_ids", "decoder_input_ids"}.isdisjoint(self._parameters),
            "image": "pixel_values" in self._parameters,
            "sound": not {"input_values", "input_features"}.isdisjoint(self._parameters),
        }
        self.taken = [kind for kind, is_taken in takes.items() if is_taken]

    def encoded(self, inputs: Arguments, on_meta: bool) -> tuple[Arguments, str]:
        """The inputs with tensors for their media, and a note on what was assumed or cut."""
        args, kwargs = inputs[0], dict(inputs[1])
        given: dict[Kind, list[Any]] = {}
        kinds = [media.kind_of(x, self.taken) for x in args]
        for kind, argument in zip(kinds, args, strict=True):
            if kind is not None:
                given.setdefault(kind, []).append(argument)
        for keyword in sorted(_KEYWORDS.keys() & kwargs.keys() - self._parameters.keys()):
            given.setdefault(_KEYWORDS[keyword], []).append(kwargs.pop(keyword))
        if not given:
            return inputs, ""
        if None in kinds:
            raise UsageError(
                "Beside a text, an image or a sound, give the other inputs by name, as in labels=y."
            )
        self._check(given)
        made, note = self._tensors(given, kwargs.pop("sampling_rate", None))
        notes = [note, self._stand_in_note, *_path_notes(given.get("text", ()))]
        if on_meta and made.pop("attention_mask", None) is not None:
            notes.append("There is no attention mask on meta, as transformers reads its values.")
            if "use_cache" in self._parameters and self._generation is not None:
                made["use_cache"] = True  # without one, it reads the values of the positions
        if self._config.is_encoder_decoder and not any(
            x in made or x in kwargs
            for x in ("decoder_input_ids", "decoder_inputs_embeds", "labels")
        ):
            made |= self._decoder_start(len(next(iter(made.values()))))
        return ((), made | kwargs), " ".join(filter(None, notes))

    @functools.cached_property
    def _whole(self) -> Any:
        import transformers

        try:
            with self._repository.explaining("Its processor"):
                return self._repository.load(transformers.AutoProcessor, self._trust)
        except LoadError as error:
            reason = self._why_withheld() or error
            raise LoadError(f"hf:{self._name} takes only tensors. {reason}") from error

    def _why_withheld(self) -> str:
        return self._repository.why_withheld(PROCESSOR_CONFIGS, "Its processor")

    @functools.cached_property
    def _stand_in_note(self) -> str:
        """Without trust, transformers takes a class of its own in silence if it has one."""
        with self._repository.explaining("Its processor"):
            configs = [] if self._trust else [*map(self._repository.read, PROCESSOR_CONFIGS)]
        if not any("auto_map" in x for x in configs if x):
            return ""
        return (
            f"hf:{self._name} has a tokenizer or processor of its own, which needs trust=True. "
            f"transformers' {type(self._whole).__name__} was used, which may give other inputs."
        )

    @functools.cached_property
    def tokenizer(self) -> Any:
        tokenizer = getattr(self._whole, "tokenizer", self._whole)
        if not has_vocabulary(tokenizer):
            reason = self._why_withheld() or "Save one beside the model."
            raise LoadError(f"hf:{self._name} has no tokenizer. {reason}")
        if tokenizer.pad_token is None:
            tokenizer.pad_token = tokenizer.eos_token
        return tokenizer

    def _check(self, given: Mapping[Kind, Sequence[Any]]) -> None:
        for kind, arguments in given.items():
            if kind not in self.taken:
                takes = listed((_NOUNS[x] for x in self.taken), "or") or "only tensors"
                raise UsageError(f"hf:{self._name} takes {takes}, and was given {_NOUNS[kind]}.")
            if not all(map(media.items_of, arguments)):
                raise UsageError(f"The list of {kind}s is empty.")
            if len(arguments) > 1 + (given.keys() == {"text"} and self._takes_two_texts()):
                raise UsageError(
                    f"hf:{self._name} was given {len(arguments)} {kind}s. Put those of a batch in "
                    "one list" + (", and a sentence in quotes." if kind == "text" else ".")
                )
        if given.keys() == {"text"} and "input_ids" not in self._parameters:
            needs = listed((_NOUNS[x] for x in self.taken if x != "text"), "or")
            raise UsageError(
                f"hf:{self._name} needs {needs}, and {given['text'][0]!r} is no file of one. Text "
                "is only for its decoder."
            )

    def _takes_two_texts(self) -> bool:
        """Without a separator, a tokenizer would run a pair together."""
        if "input_ids" not in self._parameters:
            return False
        added = self.tokenizer.num_special_tokens_to_add
        return bool(self._config.is_encoder_decoder or added(pair=True) > 2)

    def _tensors(
        self, given: Mapping[Kind, Sequence[Any]], rate: float | None
    ) -> tuple[dict[str, Any], str]:
        texts = [[media.read_text(x) for x in media.items_of(y)] for y in given.get("text", ())]
        images = [media.read_image(x) for y in given.get("image", ()) for x in media.items_of(y)]
        sounds = [
            media.read_sound(x, rate) for y in given.get("sound", ()) for x in media.items_of(y)
        ]
        is_target = self._config.is_encoder_decoder and len(texts) > (not (images or sounds))
        made = self._target(texts.pop()) if is_target else {}
        if texts and images:  # it may put a placeholder for each patch among the tokens
            options = {"padding": True, "return_tensors": "pt"}
            made |= self._whole(text=texts[0], images=images, **options)
        elif texts:
            made |= self.tokenizer(*texts, padding=True, return_tensors="pt")
        elif images:
            part = getattr(self._whole, "image_processor", self._whole)
            made |= part(images, return_tensors="pt")
        features, note = self._features(sounds) if sounds else ({}, "")
        if "input_ids" in made and not made["input_ids"].numel():
            raise UsageError("The text has no tokens.")
        if "token_type_ids" not in self._parameters:
            made.pop("token_type_ids", None)
        return made | features, note

    def _features(self, sounds: Sequence[media.Sound]) -> tuple[dict[str, Any], str]:
        extractor = getattr(self._whole, "feature_extractor", self._whole)
        rate, window = extractor.sampling_rate, getattr(extractor, "n_samples", None)
        waves, notes = [media.resampled(x, rate) for x in sounds], []
        if any(x.rate is None for x in sounds):
            notes.append(f"The sound came with no rate, and was taken to be at {rate:,} Hz.")
        if window and max(map(len, waves)) > window:
            notes.append(f"The processor kept only the first {window / rate:g} s of the sound.")
        padding = {} if window else {"padding": True}  # a fixed window is padded by itself
        made = extractor(waves, sampling_rate=rate, return_tensors="pt", **padding)
        return dict(made), " ".join(notes)

    def _target(self, texts: list[str]) -> dict[str, Any]:
        """The decoder is given the whole text after its start token, as in teacher forcing."""
        ids = self.tokenizer(text_target=texts, padding=True, return_tensors="pt")["input_ids"]
        start = self._decoder_start(len(ids)).get("decoder_input_ids")
        if start is not None and not ids[:, :1].equal(start):
            ids = torch.cat([start, ids], 1)
        return {"decoder_input_ids": ids}

    def _decoder_start(self, samples: int) -> dict[str, Any]:
        starts = (
            getattr(x, "decoder_start_token_id", None) for x in (self._config, self._generation)
        )
        start = next((x for x in starts if x is not None), None)
        if start is None or "decoder_input_ids" not in self._parameters:
            return {}
        return {"decoder_input_ids": torch.full((samples, 1), start, device="cpu")}


def _path_notes(texts: Sequence[Any]) -> Iterator[str]:
    """A string that is also a file's name could have been meant either way."""
    for text in (x for argument in texts for x in media.items_of(argument)):
        if isinstance(text, str) and not media.is_text_file(text) and os.path.isfile(text):
            yield f"{text!r} was taken as a text. To read that file, pass it as a `Path`."
