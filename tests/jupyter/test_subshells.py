"""A request never runs beside the user's code, on whichever subshell either of them arrives."""

import itertools
import time

import pytest

from tests.kernel import Kernel

# `hold(name)` says that the code has come that far, and stays there until the test lets it go.
_NOTEBOOK = """\
import asyncio, pathlib, threading, time, comm, torch, tensorscope as ts
log = []

def held(name):
    pathlib.Path(f"{name}.reached").touch()
    return not pathlib.Path(f"{name}.released").exists()

def hold(name):
    while held(name):
        time.sleep(0.01)

def work():
    log.append("work starts")
    hold("work")
    log.append("work ends")

def quick():
    log.append("model")
    print("printed by the model")
    return torch.ones(2).requires_grad_().sin()

def slow():
    log.append("model starts")
    try:
        hold("model")
    finally:
        log.append("model ends")

def on_open(button, message):
    button.on_msg(lambda click: exec(click["content"]["data"]["code"], globals()))

comm.get_comm_manager().register_target("button", on_open)
"""
_TRAINING = """\
def train(pause):
    torch.manual_seed(0)
    net.train()
    pause()
    return net.training, net(torch.ones(8)).tolist()

class Net(torch.nn.Dropout):
    def forward(self, x):
        log.append("model")
        return super().forward(x + torch.randn(8)).sin()

net = Net().eval()
trace = ts.trace(net, torch.ones(8))
"""
_ids = map(str, itertools.count())


class Panel:
    """The sidebar, or the inline widget that has this comm."""

    def __init__(self, front_end, widget=None):
        self.front_end, self._is_widget = front_end, widget is not None
        self.comm = widget or front_end.open_comm("tensorscope")

    def click(self, method, **params):
        """Returns the request's id, once the subshell has dealt with its message."""
        data = request = {"id": next(_ids), "method": method, "params": params}
        if self._is_widget:
            data = {"method": "custom", "content": request}
        self.sent = self.front_end.send("comm_msg", comm_id=self.comm, data=data)
        self.front_end.await_status(self.sent, "idle")
        return request["id"]

    def reply(self, request):
        def payload(message):
            data = message["content"]["data"] if message["msg_type"] == "comm_msg" else {}
            return data.get("content", data)

        return payload(self.front_end.await_message(lambda x: payload(x).get("id") == request))

    def ask(self, method, **params):
        reply = self.reply(self.click(method, **params))
        assert "error" not in reply, reply["error"]
        return reply["result"]

    def run(self, model):
        self.ask("model.load", source=model, device="", dtype="")
        return lambda: self.click("model.start", inputs="", debug=False)


class Holds:
    def __init__(self, folder):
        self._folder = folder

    def reached(self, name):
        deadline = time.monotonic() + 120
        while not (self._folder / f"{name}.reached").exists():
            assert time.monotonic() < deadline, f"{name} was never reached"
            time.sleep(0.01)

    def release(self, name):
        time.sleep(0.3)  # a chance for what should be waiting to go ahead wrongly
        (self._folder / f"{name}.released").touch()


@pytest.fixture
def holds(kernel, tmp_path):
    kernel.run(_NOTEBOOK.replace("pathlib.Path(f", f"pathlib.Path({str(tmp_path)!r}, f"))
    yield Holds(tmp_path)
    for name in ("work", "model"):
        (tmp_path / f"{name}.released").touch()


@pytest.fixture
def subshell(kernel):
    with kernel.subshell() as front_end:
        yield front_end


@pytest.fixture
def sidebar(subshell):
    panel = Panel(subshell)
    panel.ask("connect")
    yield panel
    subshell.await_status(subshell.send("comm_close", comm_id=panel.comm, data={}), "idle")


@pytest.fixture(params=["cell", "awaiting cell", "console", "button"])
def start_user_code(request, kernel):
    """Starts code in one of the ways that a user has. Returns what waits for its end."""
    with kernel.subshell() as other:

        def start(code):
            if request.param == "console":
                sent = other.send("execute_request", code=code, silent=False)
            elif request.param == "button":
                sent = other.send("comm_msg", comm_id=button, data={"code": code})
            else:
                waiting = "while held('work'): await asyncio.sleep(0.01)"
                if request.param == "awaiting cell" and code == "work()":
                    code = f"log.append('work starts')\n{waiting}\nlog.append('work ends')"
                sent = kernel.start(code)
            return lambda: other.await_status(sent, "idle")

        button = other.open_comm("button")
        yield start


def click_tensors_while_training(kernel, holds, panel):
    panel.ask("connect")
    panel.ask("tensor.kept")
    kernel.value("log.clear()")
    cell = kernel.start("trained = train(work)")
    holds.reached("work")
    clicks = []
    for step in (0, 1, 2, 1, 0):
        panel.click("steps.select", step=step)
        clicks.append(panel.click("tensor.view"))
    holds.release("work")
    assert not kernel.finish(cell).error
    titles = [panel.reply(click)["result"]["title"] for click in clicks]
    assert kernel.value("log[:3]") == ["work starts", "work ends", "model"]
    assert kernel.value("trained == train(lambda: None)")
    assert titles == ["randn", "add", "dropout", "add", "randn"]


def test_clicks_in_the_sidebar_leave_training_alone(kernel, holds, sidebar):
    kernel.run(_TRAINING)
    click_tensors_while_training(kernel, holds, sidebar)


def test_clicks_in_a_widget_leave_training_alone_without_load_ext(tmp_path):
    with Kernel(tmp_path) as kernel, kernel.subshell() as subshell:
        kernel.run(_NOTEBOOK + _TRAINING + "trace")
        shown = subshell.await_message(lambda x: x["msg_type"] == "execute_result")
        widget = shown["content"]["data"]["application/vnd.jupyter.widget-view+json"]
        click_tensors_while_training(kernel, Holds(tmp_path), Panel(subshell, widget["model_id"]))


def test_a_request_waits_for_user_code(kernel, holds, sidebar, start_user_code):
    click = sidebar.run("quick")
    finish = start_user_code("work()")
    holds.reached("work")
    request = click()
    holds.release("work")
    finish()
    assert sidebar.reply(request) == {"id": request, "result": None}
    assert kernel.value("log") == ["work starts", "work ends", "model"]
    printed = sidebar.front_end.await_message(lambda x: x["msg_type"] == "stream")
    assert printed["parent_header"]["msg_id"] == sidebar.sent


def test_user_code_waits_for_a_request(kernel, holds, sidebar, start_user_code):
    request = sidebar.run("slow")()
    holds.reached("model")
    finish = start_user_code("log.append('work')")
    holds.release("model")
    finish()
    assert "error" not in sidebar.reply(request)
    assert kernel.value("log") == ["model starts", "model ends", "work"]


def test_an_interrupt_ends_the_request_that_a_cell_waits_for(
    kernel, holds, sidebar, start_user_code
):
    request = sidebar.run("slow")()
    holds.reached("model")
    finish = start_user_code("log.append('work')")
    kernel.send_interrupt()
    assert sidebar.reply(request)["error"] == "Interrupted."
    finish()
    assert kernel.value("log") == ["model starts", "model ends", "work"]
    kernel.send_interrupt()  # which an idle kernel ignores, as before
    assert kernel.value("1 + 1") == 2


def test_an_interrupt_ends_the_cell_that_a_request_waits_for(kernel, holds, sidebar):
    click = sidebar.run("quick")
    cell = kernel.start("work()")
    holds.reached("work")
    request = click()
    kernel.send_interrupt()
    assert kernel.finish(cell).error.startswith("KeyboardInterrupt")
    assert "error" not in sidebar.reply(request)
    assert kernel.value("log") == ["work starts", "model"]


def test_a_waiting_request_does_not_block_a_button_that_the_cell_waits_for(kernel, holds, sidebar):
    click, button = sidebar.run("quick"), sidebar.front_end.open_comm("button")
    cell = kernel.start("pressed = threading.Event(); held('work'); log.append(pressed.wait(60))")
    holds.reached("work")
    request = click()
    sidebar.front_end.send("comm_msg", comm_id=button, data={"code": "pressed.set()"})
    kernel.finish(cell)
    sidebar.reply(request)
    assert kernel.value("log") == [True, "model"]


def test_a_callback_that_raised_is_over(kernel, holds, sidebar):
    button = sidebar.front_end.open_comm("button")
    sidebar.front_end.send("comm_msg", comm_id=button, data={"code": "1 / 0"})
    sidebar.reply(sidebar.run("quick")())
    assert kernel.value("log") == ["model"]


def test_a_request_on_the_main_shell_waits_for_a_cell_that_awaits(kernel, holds):
    with kernel.main_shell() as front_end:
        panel = Panel(front_end)
        panel.ask("model.load", source="quick", device="", dtype="")
        cell = kernel.start("while held('work'): await asyncio.sleep(0.01)\nlog.append('work')")
        holds.reached("work")
        request = {"id": "run", "method": "model.start", "params": {"inputs": "", "debug": False}}
        front_end.send("comm_msg", comm_id=panel.comm, data=request)
        holds.release("work")
        kernel.finish(cell)
        panel.reply("run")
    assert kernel.value("log") == ["work", "model"]


def test_a_request_has_the_grad_mode_of_the_cells(kernel, holds, sidebar):
    kernel.run(
        "def note_grad_mode(): log.append(torch.is_grad_enabled())\ntorch.set_grad_enabled(False)"
    )
    try:
        sidebar.reply(sidebar.run("note_grad_mode")())
    finally:
        kernel.run("torch.set_grad_enabled(True)")
    assert kernel.value("log") == [False]


def test_a_request_fires_no_ipython_event_beside_a_cell(kernel, holds, sidebar):
    """Matplotlib's `post_execute` would show and close the figure that the cell is drawing."""
    kernel.run("def flush(): log.append('flush')\nevents = get_ipython().events")
    sidebar.ask("connect")
    cell = kernel.start(
        "events.register('post_execute', flush); work(); events.unregister('post_execute', flush)"
    )
    holds.reached("work")
    request = sidebar.click("connect")
    holds.release("work")
    kernel.finish(cell)
    sidebar.reply(request)
    assert kernel.value("log") == ["work starts", "work ends"]


def test_a_request_gets_past_a_gui_event_loop(kernel, holds, sidebar):
    """Like Qt's and Tk's, this loop keeps the main thread until a message comes for it."""
    kernel.run("""
from ipykernel import eventloops
@eventloops.register_integration("test")
def loop(kernel):
    while held("work") and not eventloops.get_shell_stream(kernel).flush(limit=1):
        time.sleep(0.01)
""")
    click = sidebar.run("quick")
    kernel.run("eventloops.enable_gui('test')")
    try:
        holds.reached("work")
        assert "error" not in sidebar.reply(click())
    finally:
        # ipykernel may enter the loop between taking a cell and starting it, and the cell then
        # waits for the next message. So the loop lets go first.
        holds.release("work")
        kernel.run("eventloops.enable_gui(None)")


def test_loading_in_the_middle_of_cells(tmp_path):
    """Both a cell that awaits and a console have begun before Tensorscope could see them."""
    holds = Holds(tmp_path)
    with Kernel(tmp_path) as kernel, kernel.subshell() as console, kernel.subshell() as subshell:
        kernel.run(_NOTEBOOK)
        console.send("execute_request", code="work()", silent=False)
        holds.reached("work")
        cell = kernel.start(
            "%load_ext tensorscope\n"
            "while held('cell'): await asyncio.sleep(0.01)\n"
            "log.append('cell ends')"
        )
        holds.reached("cell")
        sidebar = Panel(subshell)
        sidebar.click("model.load", source="quick", device="", dtype="")
        request = sidebar.click("model.start", inputs="", debug=False)
        holds.release("cell")
        kernel.finish(cell)
        holds.release("work")
        sidebar.reply(request)
        assert kernel.value("log") == ["work starts", "cell ends", "work ends", "model"]
