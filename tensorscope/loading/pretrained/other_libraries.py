"""Says what to do with a repository that transformers cannot load."""

import glob
import importlib.util
import os
from collections.abc import Mapping
from typing import Any

from tensorscope.errors import LoadError
from tensorscope.loading.hub import CONFIG, HUB_CONFIGS, PIPELINE_INDEX
from tensorscope.loading.pretrained.repository import Repository
from tensorscope.record.notation import listed


def check_library(repository: Repository, config: Mapping[str, Any] | None) -> None:
    """Raise unless this is a config that transformers reads."""
    label, arguments = repository.label, repository.arguments
    if config is not None and "pretrained_cfg" in config:
        if importlib.util.find_spec("timm") is None:
            raise LoadError(f"{label} is a timm model, which needs timm: pip install timm")
        return
    if config is not None and ("model_type" in config or "auto_map" in config):
        return
    if (index := repository.read(PIPELINE_INDEX)) is not None:
        part = next((x for x in ("unet", "transformer", "vae") if x in index), "PART")
        raise LoadError(
            f"{label} is a diffusers pipeline, which holds several models. Load one of them: "
            f"ts.load(diffusers.DiffusionPipeline.from_pretrained({arguments}).{part})"
        )
    if config is not None and "_diffusers_version" in config:
        raise LoadError(
            f"{label} is a diffusers model. Load it with "
            f"ts.load(diffusers.AutoModel.from_pretrained({arguments}))"
        )
    if config is None and (inside := _models_inside(repository)):
        raise LoadError(
            f"{label} has no {CONFIG}. Load a folder in it: {listed(inside, 'or', most=4)}."
        )
    lack = f"has no {CONFIG}" if config is None else f"has no model_type in its {CONFIG}"
    raise LoadError(
        f"{label} {lack}, so it is not a transformers model. Build the model with its own library "
        "and pass it to ts.load, or give the path of its ONNX file."
    )


def _models_inside(repository: Repository) -> list[str]:
    """As in a Trainer's output folder, or in one of the Hub's cache. The newest come first."""
    if not repository.is_folder:
        return []
    patterns = (f"{x}/{config}" for x in ("*", "snapshots/*") for config in HUB_CONFIGS)
    found = [x for pattern in patterns for x in glob.glob(pattern, root_dir=repository.location)]
    found.sort(key=lambda x: -os.lstat(os.path.join(repository.location, x)).st_mtime)
    return [*dict.fromkeys(os.path.join(repository.label, os.path.dirname(x)) for x in found)]
