"""The modes, for a watch, which asks at every call of a loop."""

import torch

from tensorscope.torch_compat.global_state import Modes

_WITHOUT_AUTOCAST: dict[tuple[bool, bool], Modes] = {}


def current_modes() -> Modes:
    """As `Modes.now`, but for the dtypes of an autocast that is off."""
    if torch._C._is_any_autocast_enabled():
        return Modes.now()
    key = torch.is_grad_enabled(), torch.is_inference_mode_enabled()
    return _WITHOUT_AUTOCAST.get(key) or _WITHOUT_AUTOCAST.setdefault(key, Modes.now())
