"""Loads `hf:NAME` through transformers."""

import os

import torch
from torch import nn

from tensorscope.errors import LoadError
from tensorscope.record.exceptions import message_of
from tensorscope.record.notation import shortened


def is_hub_source(source: object) -> bool:
    """Whether it is written as `hf:NAME`."""
    return isinstance(source, str) and source.strip().lower().startswith("hf:")


def open_pretrained(name: str, dtype: torch.dtype | None, trust: bool) -> nn.Module:
    """The config's first architecture, in eval mode.

    Args:
        name: On the hub, or a saved model's folder.
        dtype: None keeps the one that it was saved in.
        trust: Whether the model's own code may run.
    """
    try:
        import transformers
    except ImportError as error:
        raise LoadError("'hf:' models need transformers: pip install transformers") from error
    if not name:
        raise LoadError("Give a name after 'hf:', as in 'hf:distilbert/distilgpt2'.")
    source = os.path.expanduser(name)
    if name.startswith((".", "/", "~")) and not os.path.isdir(source):
        raise LoadError(f"There is no folder {name}. 'hf:' takes a name or a saved model's folder.")
    try:
        config = transformers.AutoConfig.from_pretrained(source, trust_remote_code=trust)
        architecture = (config.architectures or ["AutoModel"])[0]
        if not hasattr(transformers, architecture):  # it is defined in the model's repository
            classes = getattr(config, "auto_map", {}).items()
            architecture = next((auto for auto, x in classes if architecture in x), "AutoModel")
        model: nn.Module = getattr(transformers, architecture).from_pretrained(
            source, dtype=dtype or "auto", trust_remote_code=trust
        )
    except Exception as error:
        if "trust_remote_code" in message_of(error):
            raise LoadError(
                f"hf:{name} runs its own code. If you trust it, pass trust=True."
            ) from error
        advice = "" if os.path.isdir(source) else " Is the name right?"
        reason = shortened(message_of(error), 300)
        raise LoadError(f"hf:{name} could not be loaded.{advice} {reason}") from error
    return model.eval()
