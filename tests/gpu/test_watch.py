import itertools
import warnings

import pytest
import torch

import tensorscope as ts
from tests.training import loops

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


def batches(count, poison=None):
    return [(x.cuda(), y.cuda()) for x, y in loops.batches(count, poison)]


def test_a_watch_waits_for_the_device_once_per_iteration():
    scope, data, waits = ts.load(loops.Net().cuda()), batches(8), []

    def counted_batches():
        for batch in data:
            waits.append(sum("called a synchronizing" in str(x.message) for x in told))
            yield batch

    scope.hook(["body", "head"])
    scope.expect("gate", finite=True, range=(-1e3, 1e3))
    with warnings.catch_warnings(record=True, action="always") as told:
        torch.cuda.set_sync_debug_mode("warn")
        try:
            with scope.watch():
                loops.two_optimizers(scope.model, counted_batches())
        finally:
            torch.cuda.set_sync_debug_mode("default")
    # Iterations 0 to 2 are audited, which takes a few more.
    assert [later - earlier for earlier, later in itertools.pairwise(waits[4:])] == [1, 1, 1]


@pytest.mark.parametrize(("poison", "op"), [(loops.BAD_LOSS, "log"), (loops.BAD_GRADIENT, "sqrt")])
def test_a_failure_on_the_device_is_explained(poison, op):
    model = loops.Net().cuda()
    with pytest.raises(FloatingPointError), ts.load(model).watch() as watch:
        loops.plain(model, batches(3, {2: poison}))
    assert list(watch.trace.findings.op) == [op]
