"""What is known of DeepSpeed's engine. Nothing here imports DeepSpeed."""

import sys
from contextlib import nullcontext
from typing import Any

from torch import nn

_HOME = "deepspeed.runtime.engine"
MODEL_STEP = "_take_model_step"  # what `step` and a pipeline call once gradients have accumulated


def engine_class() -> Any:
    """None until the user's program has imported it."""
    return getattr(sys.modules.get(_HOME), "DeepSpeedEngine", None)


def is_engine(kind: type) -> bool:
    return issubclass(kind, engine_class() or ())


def is_partitioned(parameter: nn.Parameter | None) -> bool:
    """Whether ZeRO-3 gathers it from the other ranks for each use."""
    return hasattr(parameter, "ds_id")


def call_module(engine: Any, *args: Any, **kwargs: Any) -> Any:
    """The engine's forward without the hooks by which a backward pass starts the reduction."""
    with getattr(sys.modules[_HOME], "autocast_if_enabled", nullcontext)(engine):
        return engine.module(*args, **kwargs)


def gradient_norm(engine: Any) -> Any:
    """Over all ranks and before clipping, once the step has begun. None if it is not computed."""
    return getattr(engine.optimizer, "_global_grad_norm", None)


def loss_scale(engine: Any) -> float:
    """1 if the loss is not scaled."""
    optimizer = engine.optimizer
    return float(getattr(getattr(optimizer, "loss_scale_config", optimizer), "cur_scale", 1))
