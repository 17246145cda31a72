"""What a kernel pushes while a watch runs, and `%%tensorscope --watch`."""

import pytest

from tensorscope.jupyter.watch_frames import FRAME

_LOOP = """\
import os, time, threading
def train(net, count, bad=None, rate=0.01):
    optimizer = torch.optim.SGD(net.parameters(), rate)
    for iteration in range(count):
        loss = net(torch.randn(2, 4)).square().mean()
        loss = (loss - 1e9).sqrt() if iteration == bad else loss
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
go = threading.Event()
"""


class Page:
    """Hears a kernel's outputs, whichever cell they are for."""

    def __init__(self, front_end):
        self.front_end = front_end

    def await_frame(self, fits):
        message = self.front_end.await_message(lambda x: (frame := _frame(x)) and fits(frame))
        return _frame(message)

    def pushes(self):
        """Up to now: the kind of each, and its bundle."""
        self.front_end.await_status(self.front_end.send("kernel_info_request"), "idle")
        return [(x["msg_type"], x["content"]["data"]) for x in self.front_end.heard if _frame(x)]

    def last(self):
        return self.pushes()[-1][1][FRAME]


def _frame(message):
    return message["content"].get("data", {}).get(FRAME)


@pytest.fixture(scope="module")
def listener(shared_kernel):
    with shared_kernel.main_shell() as front_end:
        yield Page(front_end)


@pytest.fixture
def page(kernel, listener):
    kernel.run(_LOOP)
    listener.pushes()
    listener.front_end.heard.clear()
    return listener


def test_a_stalled_loop_shows_its_findings_and_then_its_interrupt(kernel, page):
    def has_every_loss(frame):  # an iteration is counted before its loss is noted
        return any(len(x["series"][0]["points"]) == 40 for x in frame["curves"]["charts"][:1])

    running = kernel.start("with ts.load(model).watch():\n train(model, 40, rate=0)\n go.wait(600)")
    frame = page.await_frame(lambda x: x["facts"][0] == "40 iterations" and has_every_loss(x))
    assert (frame["name"], frame["status"]) == ("Sequential", "running")
    assert [x["check"] for x in frame["findings"]] == ["learning-rate-zero"]
    assert frame["badges"][-1] == ["incomplete", "not fully checked (still running)"]
    kernel.send_interrupt()
    shown = kernel.finish(running)
    assert (page.last()["status"], page.last()["cell"]) == ("interrupted", shown.count)
    assert page.last()["gaps"] == ["A KeyboardInterrupt ended the loop."]
    assert ": interrupted at " in page.pushes()[-1][1]["text/html"]


def test_pushes_go_by_the_clock_and_the_last_is_a_whole_report(kernel, page):
    kernel.run("%reload_ext tensorscope")  # which must not double them
    kernel.run("with ts.load(model).watch() as watch:\n train(model, 300)")
    kinds, bundles = zip(*page.pushes(), strict=True)
    frame, html = bundles[-1][FRAME], bundles[-1]["text/html"]
    assert kinds == ("display_data", *["update_display_data"] * (len(kinds) - 1))
    assert len(kinds) <= 2 + frame["seconds"]
    assert (frame["status"], frame["badges"]) == ("finished", [["good", "no failure"]])
    assert "gradient-cut" in frame["checks"]["Checked"]
    assert (html.count("<img"), "no failure" in html, "<script" in html) == (4, True, False)
    assert kernel.value("current.watch is watch")


def test_a_watch_in_a_thread_goes_on_after_its_cell(kernel, page):
    kernel.run(
        "def work():\n with ts.load(model).watch():\n"
        "  model(x).sum().backward()\n  go.wait(600)\n"
        "thread = threading.Thread(target=work)\nthread.start()"
    )
    waiting = "No update yet, after 1 call and 1 backward pass."
    assert page.await_frame(lambda x: waiting in x["notes"])["cell"] is None
    kernel.run("go.set()\nthread.join()")
    assert page.last()["status"] == "finished"
    assert "no gradient was checked" in page.last()["badges"][-1][1]


def test_the_end_is_shown_though_a_picture_before_it_failed(kernel, page):
    kernel.run(
        "watch = ts.load(model).watch()\nwatch._session.events.append(None)\n"
        "with watch:\n watch._session.events.clear()\n train(model, 3)"
    )
    assert [x[FRAME]["status"] for _, x in page.pushes()][-1:] == ["finished"]


@pytest.mark.parametrize("show", [True, False])
def test_a_sweep_floods_neither_its_cell_nor_the_page(kernel, page, show):
    kernel.run(
        f"began = time.monotonic()\nfor n in range(12):\n with ts.load(model).watch(show={show}):\n"
        "  train(model, 3 * (n == 11))\nseconds = time.monotonic() - began"
    )
    kinds = [kind for kind, _ in page.pushes()]
    assert kinds.count("display_data") == 6 * show
    assert kinds.count("update_display_data") <= 2 + 2 * kernel.value("seconds")
    assert (page.last()["status"], page.last()["facts"][0]) == ("finished", "3 iterations")
    assert not show or "take turns" in page.last()["notes"][-1]


def test_a_watch_that_is_not_shown_has_no_output_and_is_not_kept_alive(kernel, page):
    cell = "with ts.load(model).watch(show=False) as watch:\n train(model, 3)\n"
    assert kernel.run(cell).texts == []
    assert page.last()["status"] == "finished"  # for the sidebar
    kernel.run("import gc, weakref\nheld = weakref.ref(watch._session)\n" + cell + "gc.collect()")
    assert kernel.value("held() is None")


def test_the_magic_names_what_it_trains_whatever_scope_is_current(kernel, page):
    kernel.run("%tensorscope load model\n%tensorscope hook 0.mlp")
    shown = kernel.run("%%tensorscope --watch run\nother = Block()\ntrain(other, 4)\n1 + 1")
    assert (shown.texts[1], shown.stderr) == ("2", "")
    assert shown.texts[2].startswith("Watch of other: 4 iterations")
    assert shown.texts[2].endswith("no failure.")
    kernel.run("%%tensorscope --watch\ntrain(model, 3)")
    kernel.run("latest = %tensorscope current watch")
    assert page.last()["name"] == "Sequential"
    assert kernel.value("len(run.history), '0.mlp/std' in latest.history") == (4, True)
    shown = kernel.run("%%tensorscope --watch --model other\ntrain(model, 3)")
    assert "Watch of Block" in shown.texts[-1]
    assert "the model was never called" in shown.texts[-1]


def test_the_magic_takes_the_options_of_a_watch(kernel, page):
    shown = kernel.attempt("%%tensorscope --watch halted\n\ntrain(model, 9, bad=4)")
    assert shown.error.startswith("NonFiniteError: Iteration 4 failed")
    assert f"Cell In[{shown.count}], line 3" in shown.traceback
    frame = page.last()
    assert (frame["status"], frame["failedAt"], frame["findings"][0]["op"]) == ("failed", 4, "sqrt")
    assert frame["curves"]["charts"][0]["series"][0]["nonfinite"] == [[4, "NaN"]]
    assert "Trace of model, iteration 4" in kernel.value("repr(halted.trace)")
    options = "--no-stop --keep-batch --directory 'bad runs'"
    kernel.run(f"%%tensorscope carried --watch {options}\ntrain(model, 9, bad=4)")
    assert kernel.value("len(carried.history), carried.path.parent.name") == (9, "bad runs")
    assert kernel.value("len(carried.trace.tensors) > len(halted.trace.tensors)")


def test_probe_is_a_command(kernel):
    kernel.run("%tensorscope load lambda t, by: t.flip(1) * by")
    shown = kernel.run("%tensorscope probe torch.randn(2, 3), by=2, causal_axis=1")
    assert "1 warning" in shown.text or "1 error" in shown.text
    assert "flip" in shown.text
