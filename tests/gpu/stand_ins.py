"""One behaviour of an accelerator at a time, on the CPU."""

import torch

from tensorscope.tracing import meter, statistics
from tensorscope.training import measurements

_READS = "item tolist cpu numpy equal __float__ __int__ __bool__"


def measure_as_on_a_gpu(monkeypatch):
    """The same kernels, whose results arrive after the run."""
    monkeypatch.setattr(statistics, "is_on_host", lambda tensor: False)
    monkeypatch.setattr(meter, "is_on_host", statistics.is_on_host)
    monkeypatch.setattr(meter, "ordinary_statistics", lambda tensor: None)


class FailingDevice:
    """After a device-side assert, every read of a tensor raises."""

    def __init__(self, monkeypatch):
        self._monkeypatch, self.error = monkeypatch, None
        measure_as_on_a_gpu(monkeypatch)
        monkeypatch.setattr(measurements, "is_at_hand", lambda tensor: False)

    def fail(self, kind):
        message = "CUDA error: device-side assert triggered"

        def read(*args, **kwargs):
            raise RuntimeError(message)

        for name in _READS.split():
            self._monkeypatch.setattr(torch.Tensor, name, read)
        self.error = kind(message)
        raise self.error
