"""One behaviour of an accelerator at a time, on the CPU."""

from tensorscope.tracing import statistics


def measure_as_on_a_gpu(monkeypatch):
    """The same kernels, whose results arrive after the run."""
    monkeypatch.setattr(statistics, "is_on_host", lambda tensor: False)
    monkeypatch.setattr(statistics, "ordinary_statistics", lambda tensor: None)
