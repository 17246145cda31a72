"""The graph that `torch.jit.trace`, or torch's older ONNX exporter, is recording on this thread."""

from collections.abc import Callable
from typing import Any

import torch

jit_trace: Callable[[], Any] = torch._C._get_tracing_state  # None if there is none
set_jit_trace: Callable[[Any], None] = torch._C._set_tracing_state  # type: ignore[attr-defined]
