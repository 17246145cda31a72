"""Traces beside other threads, and inside each other."""

import threading
from concurrent.futures import ThreadPoolExecutor

import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import tensorscope as ts
from tests.checks.sketches import gaps
from tests.zoo import BLOCK_OPS, Block, Lambda, Net, noted, ops, same


def in_thread(function, *args):
    results = []
    thread = threading.Thread(target=lambda: results.append(function(*args)))
    thread.start()
    thread.join()
    return results[0]


def test_other_threads_are_neither_traced_nor_hooked():
    model, x = Block(), torch.randn(2, 4)
    expected, scope = model(x), ts.load(model)
    scope.hook("attn", lambda name, x, layer: x * 0)
    with scope.record() as trace:
        elsewhere = in_thread(model, x)
        model(x)
    same(elsewhere, expected)
    assert ops(trace) == BLOCK_OPS


def test_a_part_that_runs_on_another_thread_is_a_gap():
    block, other, x = Block(), Block(), torch.randn(2, 4)
    for model in (
        Lambda(lambda m, x: in_thread(m.b, x), b=block),
        lambda x: in_thread(block, x) * 2,
    ):
        assert ["another thread" in gap for gap in gaps(ts.trace(model, x))] == [True]
    with ts.load(block).record() as trace:
        block(in_thread(other, x))
        in_thread(ts.trace, block, x)
        in_thread(checkpoint(block, x, use_reentrant=False).sum().backward)
    assert gaps(trace) == []


def test_a_server_is_a_gap_only_if_the_run_hands_it_work():
    other, x = Block(), torch.randn(2, 4)
    with ThreadPoolExecutor(1, "server") as server, ThreadPoolExecutor(1) as pool:

        def serve(executor, request=None):
            work = lambda: other(torch.ones(2, 4) if request is None else request)  # noqa: E731
            return executor.submit(work).result()

        serve(server), serve(pool)
        assert gaps(ts.trace(lambda x: (serve(server), x * 2)[1], x)) == []
        assert gaps(ts.trace(lambda x: serve(server, x + 1) * 2, x))
        assert gaps(ts.trace(lambda x: serve(pool) * x, x))


def test_traces_in_two_threads_can_end_in_either_order():
    x, traces = torch.ones(4), []
    started, first_ended = threading.Event(), threading.Event()
    waiting = Lambda(lambda m, x: (started.set(), first_ended.wait(10), m.b(x)), b=Block())
    thread = threading.Thread(target=lambda: traces.append(ts.trace(waiting, x)))
    first = ts.trace(lambda x: (thread.start(), started.wait(10), F.relu(x)), x)
    first_ended.set()
    thread.join()
    assert (ops(first), ops(traces[0])) == (["relu"], BLOCK_OPS)
    assert traces[0].steps.module[0] == "b.attn"


def test_a_trace_inside_a_trace():
    net, x, inner = Net(), torch.randn(2, 4), []

    def model(x):
        inner.append(ts.trace(net.h[0], x.sin()))
        return net.head(inner[0].output)

    outer = ts.trace(model, x)
    assert (ops(outer), ops(inner[0])) == (["sin", "linear"], BLOCK_OPS)
    assert noted(outer, "inside this one")
    same([outer.output, outer.value(1)], [net.head(net.h[0](x.sin()))] * 2)


def test_a_callback_can_run_and_trace_models_unseen():
    model, x, inner = Block(), torch.randn(2, 4), []
    scope = ts.load(model)
    scope.hook("attn", lambda name, x, layer: inner.append((model(x), ts.trace(model, x))))
    assert ops(scope.run(x)) == BLOCK_OPS
    [(output, trace)] = inner
    assert ops(trace) == BLOCK_OPS
    same(trace.output, output)
