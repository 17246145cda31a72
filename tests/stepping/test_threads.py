"""Commands from several threads, from the pass itself, and interrupts."""

import _thread
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import tensorscope as ts
from tensorscope.api.debugger import session_of
from tensorscope.jupyter.current import current
from tensorscope.session.workspace import workspace
from tests.stepping.models import same


def counting(x):
    for _ in range(200):
        x = x + 1
    return x


def test_commands_from_several_threads_each_count_once():
    dbg = ts.load(counting).debug(torch.zeros(1))

    def work(_):
        for _ in range(10):
            assert repr(dbg.step().step().back()).startswith("Step")
            assert not dbg.done

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))
    assert (dbg.position, dbg.output.item(), dbg.resume().output.item()) == (40, 41, 200)


def test_an_interrupt_while_python_waits_for_the_new_thread_stays_an_interrupt(monkeypatch):
    def start(thread):
        event = threading.Event()
        event._cond._acquire_restore = lambda state: signal.raise_signal(signal.SIGINT)
        event.wait(0)

    monkeypatch.setattr(threading.Thread, "start", start)
    with pytest.raises(KeyboardInterrupt):
        ts.load(torch.relu).debug(torch.ones(1))


@pytest.mark.parametrize("has_ops", [True, False])
def test_one_thread_can_stop_the_endless_resume_of_another(has_ops):
    looping = threading.Event()

    def endless(x):
        x = x + 1
        while True:
            looping.set()
            time.sleep(0.001)
            x = x + 1 if has_ops else x

    dbg = ts.load(endless).debug(torch.zeros(1))
    with ThreadPoolExecutor(1) as pool:
        resumed = pool.submit(dbg.resume)
        looping.wait()
        dbg.stop()
        assert repr(resumed.result(timeout=60)).startswith("Stopped")


def test_a_second_interrupt_gives_the_prompt_back_while_the_model_is_stuck():
    released = threading.Event()

    def model(x):
        x = x + 1
        _thread.interrupt_main()
        while not session_of(dbg)._worker.interrupted:
            time.sleep(0.001)
        _thread.interrupt_main()
        released.wait()
        return x + 1 + 1

    dbg = ts.load(model).debug(torch.zeros(1))
    with pytest.raises(KeyboardInterrupt):
        dbg.resume()
    released.set()
    assert (dbg.position, dbg.done, dbg.resume().output) == (1, False, 3)


def test_a_condition_can_look_at_the_debugger_but_not_move_it(net, x):
    dbg = ts.load(net).debug(x)
    point = dbg.break_at(when=lambda t: dbg.position > 5 and dbg.module.endswith("drop"))
    assert dbg.resume().position == 10
    point.remove()
    dbg.break_at(when=lambda t: dbg.step())
    with pytest.raises(ts.HookError, match="cannot move the pass"):
        dbg.resume()
    dbg.stop()


def test_listeners_hear_of_each_command_in_its_own_thread_once_it_is_over(net, x, monkeypatch):
    heard = []

    def listen(current):
        assert threading.current_thread() is threading.main_thread()
        if isinstance(current, ts.Debugger):
            heard.append(current.position)

    monkeypatch.setattr(workspace, "listeners", [listen])
    first, second = ts.load(net).debug(x), ts.load(counting).debug(x)
    first.goto(4).back()
    assert heard == [0, 0, 4, 3]
    assert (current.debugger, current.trace) == (first, first.trace)
    assert current.debugger is not second


def test_debugging_inside_a_recording_adds_nothing_to_it(net, x):
    with ts.load(torch.tanh).record() as outer, torch.inference_mode():
        dbg = ts.load(net).debug(x)
        shown = repr(dbg.goto(9).back()), dbg._repr_html_()
        output = dbg.resume().output
        result = output.tanh()
    assert "batch_norm" in shown[0]
    assert list(outer.steps.op) == ["tanh"]
    assert len(dbg.trace.steps) == 21
    same(result, output.tanh())
