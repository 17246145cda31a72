"""Loads a repository's model, and says in what it may differ from the one that was saved."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from torch import nn

from tensorscope.errors import LoadError
from tensorscope.loading.files import UntrustedFileError
from tensorscope.loading.hub import CONFIG
from tensorscope.loading.pretrained.adapters import Adapter, adapter_settings
from tensorscope.loading.pretrained.architectures import any_class, class_named
from tensorscope.loading.pretrained.other_libraries import check_library
from tensorscope.loading.pretrained.repository import Repository
from tensorscope.record.notation import listed

_PROCESSOR_FILES = ("tokenizer_config.json", "preprocessor_config.json", "processor_config.json")
_WEIGHT_FILES = tuple(
    f"{name}{index}"
    for name in ("model.safetensors", "pytorch_model.bin")
    for index in ("", ".index.json")
)


@dataclass(frozen=True)
class Pretrained:
    """A loaded `hf:` model.

    Attributes:
        model: In eval mode.
        base: The transformers model: `model` itself, or the one under its adapter.
        repository: Where its processor is.
        caveats: The ways in which it may not be the model that was saved.
    """

    model: nn.Module
    base: nn.Module
    repository: Repository
    caveats: list[str]


def open_pretrained(name: str, dtype: torch.dtype | None, trust: bool) -> Pretrained:
    """Load the class that the config names first, with its adapter if it is one.

    Args:
        name: What follows `hf:`.
        dtype: None keeps the one that it was saved in.
        trust: Whether the model's own code may run.
    """
    repository = Repository.named(name)
    with repository.explaining():
        has_config = repository.read(CONFIG) is not None
        settings = adapter_settings(repository, trust)
        # transformers itself applies an adapter that lies beside a whole model.
        if settings is None or (repository.is_folder and has_config and _has_weights(repository)):
            return _open_model(repository, _config(repository, trust), dtype, trust)
        adapter = Adapter(repository, settings)
        config = _config(repository, trust) if has_config else None
        try:
            with (source := adapter.base()).explaining():
                base = _open_model(source, config or _config(source, trust), dtype, trust, adapter)
        except UntrustedFileError as error:
            reason = f"is an adapter for {error.path}, which {error.reason}"
            raise UntrustedFileError(repository.label, reason) from error
        except LoadError as error:
            raise LoadError(
                f"{repository.label} is an adapter, and its base model could not be loaded. {error}"
            ) from error
        has_processor = any(map(repository.path_of, _PROCESSOR_FILES))
        caveats = [*base.caveats, *adapter.fit_vocabulary(base.model)]
        model = adapter.applied(base.model).eval()
        return Pretrained(model, base.model, repository if has_processor else source, caveats)


def _has_weights(repository: Repository) -> bool:
    return any(map(repository.path_of, _WEIGHT_FILES))


def _config(repository: Repository, trust: bool) -> Any:
    check_library(repository, repository.read(CONFIG))
    adapter_settings(repository, trust)  # transformers would apply it without these checks
    return repository.load(transformers.AutoConfig, trust)


def _open_model(
    repository: Repository,
    config: Any,
    dtype: torch.dtype | None,
    trust: bool,
    adapter: Adapter | None = None,
) -> Pretrained:
    name = (adapter and adapter.architecture(config)) or next(iter(config.architectures or ()), "")
    kind, caveat = (
        class_named(name, repository, config, trust)
        if name
        else any_class(repository, config, trust)
    )
    if adapter is not None:
        adapter.fit_config(config)
    model, loading = repository.load(
        kind,
        trust,
        config=config,
        dtype=dtype or "auto",
        output_loading_info=True,
        ignore_mismatched_sizes=True,  # else the error does not say which they are
    )
    unfit = _unfit_weights(repository, model, loading, adapter)
    caveats = [caveat, *unfit, _sentence_head(repository) if model.base_model is model else ""]
    return Pretrained(model.eval(), model, repository, [x for x in caveats if x])


def _sentence_head(repository: Repository) -> str:
    """sentence-transformers keeps the trained layers after its pooling in folders of their own."""
    modules = repository.read("modules.json") or ()
    if not (dense := [x["path"] for x in modules if x["type"].endswith(".Dense")]):
        return ""
    return (
        f"{repository.label} was loaded without its pooling and its head, {listed(dense)}. For "
        f"those, pass SentenceTransformer({repository.location!r}) to ts.load."
    )


def _unfit_weights(
    repository: Repository, model: Any, loading: Mapping[str, Any], adapter: Adapter | None
) -> Iterator[str]:
    """What the model and the saved weights do not have in common."""
    label, kind = repository.label, type(model).__name__
    replaced: Collection[str] = adapter.shapes if adapter else ()
    for name, saved, expected in sorted(loading["mismatched_keys"]):
        if name not in replaced:
            raise LoadError(
                f"The weights of {label} do not fit its config: {name} was saved as "
                f"{tuple(saved)}, and {kind} expects {tuple(expected)}."
            )
    if missing := sorted(x for x in loading["missing_keys"] if x not in replaced):
        yield (
            f"{label} has no weights for {listed(missing, most=4)}, so in this {kind} they are "
            "untrained."
        )
    # Checkpoints often have more inside the parts that are used, such as a pooler or old buffers.
    prefix, parts = f"{model.base_model_prefix}.", {*dict(model.named_children())}
    parts |= {*dict(model.base_model.named_children()), "pooler"}
    unused = sorted(
        x
        for x in loading["unexpected_keys"]
        if x.endswith("weight") and x.removeprefix(prefix).partition(".")[0] not in parts
    )
    if unused and adapter is None:  # an adapter's task has another head on purpose
        yield (
            f"{label} also has {listed(unused, most=4)}, which {kind} does not use. If that is "
            "its head, load the model with the class that has it, and pass it to ts.load."
        )
