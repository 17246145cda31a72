"""Loads a repository's model, and says in what it may differ from the one that was saved."""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import filterfalse
from typing import Any

import torch
import transformers
from torch import nn

from tensorscope.errors import LoadError
from tensorscope.loading.files import UntrustedFileError
from tensorscope.loading.hub import CONFIG, PROCESSOR_CONFIGS
from tensorscope.loading.pretrained.adapters import Adapter, adapter_settings
from tensorscope.loading.pretrained.architectures import any_class, class_named, config_for
from tensorscope.loading.pretrained.other_libraries import check_library
from tensorscope.loading.pretrained.repository import WEIGHT_FILES, Repository
from tensorscope.record.notation import listed

# What pretraining leaves in a checkpoint, and a model does not need.
_SPARE = re.compile(r"\b(pooler|seq_relationship|num_batches_tracked)\b")
# What stands for a masked frame or patch in training. Many checkpoints leave it out.
_MASK_EMBEDDINGS = ("masked_spec_embed", "embeddings.mask_token")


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
        if (settings := adapter_settings(repository, trust)) is None:
            return _open_model(repository, _config(repository, trust), dtype, trust)
        adapter = Adapter(repository, settings)
        config = _config(repository, trust) if has_config else None
        # As in transformers, a folder's adapter goes on the model that lies beside it.
        if config and repository.is_folder and any(map(repository.path_of, WEIGHT_FILES)):
            base = _open_model(repository, config, dtype, trust, adapter)
            base.caveats.append(
                f"{repository.label} holds a whole model and an adapter, which was put on it. If "
                "the adapter has been merged into that model, it now counts twice."
            )
        else:
            base = _open_base(repository, adapter, config, dtype, trust)
        caveats = [*base.caveats, *adapter.fit_vocabulary(base.model)]
        model, ignored = adapter.applied(base.model)
        has_processor = any(map(repository.path_of, PROCESSOR_CONFIGS))
        home = repository if has_processor else base.repository
        return Pretrained(model.eval(), base.model, home, [*caveats, *ignored])


def _open_base(
    repository: Repository, adapter: Adapter, config: Any, dtype: torch.dtype | None, trust: bool
) -> Pretrained:
    """The model that an adapter names. `config` is the adapter's own, if it has one."""
    try:
        with (source := adapter.base()).explaining():
            return _open_model(source, config or _config(source, trust), dtype, trust, adapter)
    except UntrustedFileError as error:
        reason = f"is an adapter for {error.path}, which {error.reason}"
        raise UntrustedFileError(repository.label, reason) from error
    except LoadError as error:
        raise LoadError(
            f"{repository.label} is an adapter, and its base model could not be loaded. {error}"
        ) from error


def _hiding_the_adapter(folder: Repository) -> dict[str, Any]:
    """transformers would apply it too, and then report only on the adapter's weights."""
    elsewhere: dict[str, Any] = {"subfolder": "no adapter is here"}
    if transformers.utils.find_adapter_config_file(folder.location, **elsewhere):
        raise LoadError(
            f"{folder.label} holds a whole model and an adapter. To check that model's weights, "
            "upgrade transformers to 5.23, or move the adapter to a folder of its own."
        )
    return elsewhere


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
    config, options = config_for(kind, config), {}
    if adapter is not None:
        adapter.fit_config(config)
    if adapter is not None and adapter.repository is repository:
        options["adapter_kwargs"] = _hiding_the_adapter(repository)
    model, loading = repository.load(
        kind,
        trust,
        config=config,
        dtype=dtype or "auto",
        output_loading_info=True,
        ignore_mismatched_sizes=True,  # else the error does not say which they are
        **options,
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
    missing = sorted(
        x for x in loading["missing_keys"] if not (x in replaced or x.endswith(_MASK_EMBEDDINGS))
    )
    if missing:
        yield (
            f"{label} has no weights for {listed(missing, most=4)}, so in this {kind} they are "
            "untrained."
        )
    unused = _trained_weights(loading["unexpected_keys"], model)
    if unused and adapter is None:  # an adapter's task has another head on purpose
        yield (
            f"{label} also has {listed(unused, most=4)}, which {kind} does not use. If that is "
            "its head, load the model with the class that has it, and pass it to ts.load. If not, "
            "its config is that of another model."
        )


def _trained_weights(names: Iterable[str], model: Any) -> list[str]:
    """Those that are a layer's weight, or belong with one. The rest are old buffers."""
    prefix = f"{model.base_model_prefix}."
    weights = {x.removeprefix(prefix) for x, _ in model.named_parameters(remove_duplicate=False)}
    return sorted(
        x
        for x in filterfalse(_SPARE.search, names)
        if x.endswith("weight") or f"{x.removeprefix(prefix).rpartition('.')[0]}.weight" in weights
    )
