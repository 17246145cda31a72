"""Chooses the class that a repository's weights were saved from."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import transformers

from tensorscope.errors import LoadError
from tensorscope.loading.files import UntrustedFileError
from tensorscope.loading.pretrained.repository import Repository

_HEAD = re.compile(r"(For[A-Z]\w*|LMHeadModel|EncoderModel|Model)?$")
# Any other head has the auto class of its own name.
_AUTO_CLASSES = {
    "Model": ["AutoModel"],
    "LMHeadModel": ["AutoModelForCausalLM"],
    "ForConditionalGeneration": [
        "AutoModelForSeq2SeqLM",
        "AutoModelForImageTextToText",
        "AutoModelForSpeechSeq2Seq",
    ],
}


class Choice(NamedTuple):
    """A class with `from_pretrained`, and a caveat if it may not be the one that was saved."""

    kind: Any
    caveat: str = ""


def class_named(name: str, repository: Repository, config: Any, trust: bool) -> Choice:
    """The repository's own class of this name if it is trusted, else that of transformers."""
    own, builtin = own_classes(config), _builtin_class(name, config)
    auto = _auto_class_of(name, own)
    if auto and trust:
        return Choice(getattr(transformers, auto))
    if builtin is None and own:
        return any_class(repository, config, trust)
    if builtin is None:
        raise LoadError(
            f"{repository.label} was saved from the class {name}, which neither it nor "
            f"transformers {transformers.__version__} has. Upgrade transformers, or build the "
            "model yourself and pass it to ts.load."
        )
    if auto:
        caveat = (
            f"{repository.label} has a class of its own, {own[auto]}, which needs trust=True. It "
            f"was loaded as transformers' {builtin.__name__}, which may compute something else."
        )
        return Choice(builtin, caveat)
    if builtin.__name__ != name:
        caveat = (
            f"{repository.label} names the class {name}, but its model type is "
            f"{config.model_type!r}, so it was loaded as {builtin.__name__}."
        )
        return Choice(builtin, caveat)
    return Choice(builtin)


def any_class(repository: Repository, config: Any, trust: bool) -> Choice:
    """For a config that does not say which class was saved."""
    if config.model_type == "timm_wrapper":  # timm's never do
        auto = "AutoModelForImageClassification" if config.num_labels else "AutoModel"
        return Choice(getattr(transformers, auto))
    own = own_classes(config)
    if own and not trust:
        raise UntrustedFileError(repository.label, "runs its own code")
    # One with a head is preferred, since its weights show whether it was the wrong guess.
    auto = max(own, key=lambda x: x != "AutoModel", default="AutoModel")
    caveat = (
        f"{repository.label} does not say which class to load, so {auto} chose one"
        f"{', with no head' if auto == 'AutoModel' else ''}. For another, load the model with "
        "the AutoModelFor... class of its task, and pass it to ts.load."
    )
    return Choice(getattr(transformers, auto), caveat)


def own_classes(config: Any) -> dict[str, str]:
    """The model classes in the repository's own code, by the auto class that loads each."""
    classes = getattr(config, "auto_map", None) or {}
    return {
        auto: reference.rpartition(".")[2]
        for auto, reference in classes.items()
        if auto.startswith("AutoModel") and hasattr(transformers, auto)
    }


def config_for(kind: Any, config: Any) -> Any:
    """A class for one part of a model, such as its language model, takes that part's config."""
    wanted = getattr(kind, "config_class", None)
    parts = (getattr(config, x, None) for x in config.sub_configs)
    return next((x for x in (config, *parts) if type(x) is wanted), config)


def _auto_class_of(name: str, own: Mapping[str, str]) -> str | None:
    """The one that loads the own class of this name, or else one with the same head."""
    by_name = [auto for auto, x in own.items() if x == name]
    head = _head(name)
    by_head = _AUTO_CLASSES.get(head, [f"AutoModel{head}"] if head else [])
    return next((auto for auto in (*by_name, *by_head) if auto in own), None)


def _builtin_class(name: str, config: Any) -> Any:
    """As in the auto classes, the model type decides the family. The name gives the head."""
    named, head = _model_class(name), _head(name)
    if named and (named.config_class is type(config) or config_for(named, config) is not config):
        return named
    if not type(config).__module__.startswith("transformers."):
        return named
    sibling = type(config).__name__.removesuffix("Config") + head
    # FSDP saves a `BertModel` as `FSDPBertModel`, but an unknown `RewardModel` is no base model.
    if (named or head.startswith("For") or name.endswith(sibling)) and (x := _model_class(sibling)):
        return x
    if head in ("ForCausalLM", "LMHeadModel") and not named:  # a family has one name or the other
        task = "SEQ_TO_SEQ_CAUSAL_LM" if config.is_encoder_decoder else "CAUSAL_LM"
        return getattr(transformers, f"MODEL_FOR_{task}_MAPPING").get(type(config), None)
    return named


def _model_class(name: str) -> Any:
    """None for what else transformers exports, since the name comes from a stranger's file."""
    found = getattr(transformers, name, None)
    is_model = isinstance(found, type) and issubclass(found, transformers.PreTrainedModel)
    return found if is_model else None


def _head(name: str) -> str:
    return next(_HEAD.finditer(name))[0]
