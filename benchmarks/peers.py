"""Other tracers, each timed on the same workloads where it is installed."""

import subprocess
import sys
from importlib.util import find_spec
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode


class BareMode(TorchFunctionMode):
    """Sees every op and records nothing, which is the least that a tracer can cost."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return func(*args, **(kwargs or {}))


def run_bare_mode(model: nn.Module, x: torch.Tensor) -> object:
    with BareMode():
        return model(x)


def has_debug_mode() -> bool:
    return find_spec("torch.utils._debug_mode") is not None


def has_torchlens() -> bool:
    return find_spec("torchlens") is not None


def run_debug_mode(model: nn.Module, x: torch.Tensor) -> object:
    """Torch's own op log, with stack traces. It computes no statistics."""
    from torch.utils._debug_mode import DebugMode

    with DebugMode(record_stack_trace=True) as mode:
        output = model(x)
    return mode, output


def torchlens_ratio(workload: str, rounds: int, device: str) -> float:
    """TorchLens patches torch, and must be a main process, so it runs as a separate program."""
    command = [sys.executable, "-m", "benchmarks.torchlens_alone", workload, str(rounds), device]
    return float(subprocess.check_output(command, text=True).split()[-1])
