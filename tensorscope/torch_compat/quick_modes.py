"""The modes, for a watch, which asks at every call of a loop."""

import torch

from tensorscope.torch_compat import devices
from tensorscope.torch_compat.global_state import Modes


class ModeReader:
    """As `Modes.now`. While autocast is off, its dtypes count as they were at the start."""

    def __init__(self) -> None:
        off = tuple((kind, False, dtype) for kind, _, dtype in Modes.now().autocast)
        self._plain = {(x, y): Modes(x, y, off) for x in (False, True) for y in (False, True)}

    def now(self) -> Modes:
        # Torch's own question leaves Apple's GPUs out.
        if torch._C._is_any_autocast_enabled() or (
            devices.HAS_MPS and torch.is_autocast_enabled("mps")
        ):
            return Modes.now()
        return self._plain[torch.is_grad_enabled(), torch.is_inference_mode_enabled()]
