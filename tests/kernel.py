"""A real ipykernel, driven as a notebook drives it."""

import re
import sys
import uuid
from ast import literal_eval
from dataclasses import dataclass, field

from jupyter_client.kernelspec import KernelSpecManager
from jupyter_client.manager import KernelManager
from jupyter_client.session import Session

_TIMEOUT = 120


@dataclass
class Outputs:
    """What one cell showed. `texts` and `htmls` have an entry per displayed object."""

    count: int = 0  # the n of In[n]
    texts: list[str] = field(default_factory=list)
    htmls: list[str] = field(default_factory=list)  # "" for an object without HTML
    stdout: str = ""
    stderr: str = ""
    error: str = ""  # "Type: message", if the cell failed
    traceback: str = ""  # without colours

    @property
    def text(self):
        return "\n".join(self.texts)

    @property
    def html(self):
        return "".join(self.htmls)


class Kernel:
    """A kernel of this interpreter, which a `with` block shuts down.

    >>> with Kernel() as kernel:
    ...     assert kernel.run("1 + 1").text == "2"
    """

    def __init__(self, folder=None):
        # With no folders to search, no installed kernelspec can point at another Python.
        self._manager = KernelManager(kernel_spec_manager=KernelSpecManager(kernel_dirs=[]))
        self._manager.kernel_spec.argv[0] = sys.executable
        self._manager.start_kernel(cwd=folder, extra_arguments=["--HistoryManager.enabled=False"])
        self._client = self._manager.client()
        self._client.start_channels()
        try:
            self._client.wait_for_ready(_TIMEOUT)
        except BaseException:
            self.shut_down()
            raise

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.shut_down()

    def run(self, cell):
        """Run a cell that has to succeed."""
        outputs = self.attempt(cell)
        assert not outputs.error, outputs.traceback or outputs.error
        return outputs

    def attempt(self, cell):
        """Run a cell that may fail."""
        return self.finish(self.start(cell))

    def interrupt(self, cell):
        """Run a cell, and interrupt it as soon as it has printed a line."""
        return self.finish(self.start(cell), interrupt=True)

    def value(self, expression):
        """The value of an expression whose repr is a literal. It takes no cell number."""
        request = self._client.execute(
            "", silent=True, user_expressions={"": f"repr(({expression}))"}
        )
        result = self._reply(request)["user_expressions"][""]
        assert result["status"] == "ok", f"{result['ename']}: {result['evalue']}"
        return literal_eval(literal_eval(result["data"]["text/plain"]))

    def complete(self, code):
        """The code as each choice would leave it, after a Tab at its end."""
        reply = self._reply(self._client.complete(code))
        before, after = code[: reply["cursor_start"]], code[reply["cursor_end"] :]
        return [before + match + after for match in reply["matches"]]

    def shut_down(self):
        self._client.stop_channels()
        self._manager.shutdown_kernel(now=True)

    def send_interrupt(self):
        self._manager.interrupt_kernel()

    def subshell(self):
        """A second front end, whose messages the kernel handles on a thread of their own."""
        return FrontEnd(self._new_client(), on_subshell=True)

    def main_shell(self):
        """A second front end, whose messages queue with the cells."""
        return FrontEnd(self._new_client(), on_subshell=False)

    def start(self, cell):
        """Send a cell, and return the id that `finish` takes."""
        return self._client.execute(cell, allow_stdin=False, stop_on_error=False)

    def _new_client(self):
        client = self._manager.client(session=Session(key=self._manager.session.key))
        client.start_channels()
        client.wait_for_ready(_TIMEOUT)
        return client

    def _reply(self, request):
        while True:
            message = self._client.get_shell_msg(timeout=_TIMEOUT)
            if message["parent_header"].get("msg_id") == request:
                return message["content"]

    def finish(self, request, interrupt=False):
        outputs = Outputs()
        while True:
            message = self._client.get_iopub_msg(timeout=_TIMEOUT)
            if message["parent_header"].get("msg_id") != request:
                continue
            match message["msg_type"], message["content"]:
                case "status", {"execution_state": "idle"}:
                    break
                case "execute_result" | "display_data", {"data": data}:
                    outputs.texts.append(data.get("text/plain", ""))
                    outputs.htmls.append(data.get("text/html", ""))
                case "stream", {"name": name, "text": text}:
                    setattr(outputs, name, getattr(outputs, name) + text)
                case "error", {"traceback": lines}:
                    outputs.traceback += re.sub(r"\x1b\[[\d;]*m", "", "\n".join(lines))
            if interrupt and "\n" in outputs.stdout:
                self.send_interrupt()
                interrupt = False
        reply = self._reply(request)
        outputs.count = reply["execution_count"]
        if reply["status"] == "error":
            outputs.error = f"{reply['ename']}: {reply['evalue']}"
        return outputs


class FrontEnd:
    """A client that speaks comms, which a `with` block disconnects.

    Attributes:
        heard: Every message that it has read from IOPub.
    """

    def __init__(self, client, on_subshell):
        self._client, self._subshell, self.heard = client, None, []
        if on_subshell:
            client.control_channel.send(client.session.msg("create_subshell_request", {}))
            self._subshell = client.get_control_msg(timeout=_TIMEOUT)["content"]["subshell_id"]

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self._client.stop_channels()

    def send(self, kind, **content):
        """Send a shell message, and return its id."""
        message = self._client.session.msg(kind, content)
        if self._subshell:
            message["header"]["subshell_id"] = self._subshell
        self._client.shell_channel.send(message)
        return message["header"]["msg_id"]

    def open_comm(self, target):
        comm = uuid.uuid4().hex
        self.await_status(self.send("comm_open", comm_id=comm, target_name=target, data={}), "idle")
        return comm

    def await_message(self, fits):
        """The first message that fits, whether it has arrived already or not."""
        while (found := next(filter(fits, self.heard), None)) is None:
            self.heard.append(self._client.get_iopub_msg(timeout=_TIMEOUT))
        return found

    def await_status(self, request, status):
        self.await_message(
            lambda x: (
                x["parent_header"].get("msg_id") == request
                and x["content"].get("execution_state") == status
            )
        )
