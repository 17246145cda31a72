"""A real JupyterLab server, and a notebook in it as a user handles one."""

import json
import os
import re
import secrets
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import nbformat
from playwright.sync_api import expect, sync_playwright

QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]
# The server's own questions to the outside, and what would get between a test and the page.
_FLAGS = [
    "--no-browser",
    "--allow-root",
    "--ip=127.0.0.1",
    "--port=0",
    "--expose-app-in-browser",
    "--LabApp.news_url=None",
    "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
    "--LabApp.extension_manager=readonly",
]
_NUMBERED = re.compile(r"\d")
_SETTINGS = {
    "@jupyterlab/apputils-extension/notification": {"fetchNews": "false"},
    "@jupyterlab/notebook-extension/tracker": {"windowingMode": "none"},
}
_CLOSE_OTHER_TABS = """path => [...jupyterapp.shell.widgets("main")]
    .filter((tab) => tab.context?.path !== path).forEach((tab) => tab.close())"""
_FORGET = """
import sys
if "tensorscope" in sys.modules:
    from tensorscope.jupyter.history import history
    from tensorscope.session.workspace import workspace
    history.__init__()
    workspace.clear()
"""
_HIDE = """
import sys
class Hide:
    def find_spec(name, *rest):
        if name == "tensorscope":
            raise ModuleNotFoundError(f"No module named {name!r}")
sys.meta_path.insert(0, Hide)
"""


@dataclass
class Server:
    url: str
    token: str
    folder: Path


@contextmanager
def running_server(home):
    """Nothing of the user's is read or written. The kernel "bare" cannot import tensorscope."""
    folder, runtime = home / "work", home / "runtime"
    folder.mkdir()
    for plugin, settings in _SETTINGS.items():
        _write(home / "config/lab/user-settings" / f"{plugin}.jupyterlab-settings", settings)
    for name, flags in (("python3", []), ("bare", ["-c", _HIDE])):
        argv = [sys.executable, "-m", "ipykernel_launcher", "-f", "{connection_file}", *flags]
        spec = {"argv": argv, "display_name": name, "language": "python"}
        _write(home / "data/kernels" / name / "kernel.json", spec)
    token = secrets.token_hex()
    places = {"CONFIG": "config", "DATA": "data", "RUNTIME": "runtime"}
    env = {f"JUPYTER_{name}_DIR": str(home / place) for name, place in places.items()}
    env |= {"JUPYTER_TOKEN": token, "IPYTHONDIR": str(home / "ipython")}
    with (home / "server.log").open("w") as log:
        command = [sys.executable, "-m", "jupyterlab", *_FLAGS]
        process = subprocess.Popen(command, cwd=folder, env=os.environ | env, stderr=log)
    try:
        while not (found := [x for x in runtime.glob("jpserver-*.json") if x.stat().st_size]):
            assert process.poll() is None, (home / "server.log").read_text()
            time.sleep(0.1)
        yield Server(json.loads(found[0].read_text())["url"], token, folder)
    finally:
        process.terminate()
        with suppress(subprocess.TimeoutExpired):  # it hangs if a kernel is just starting
            process.wait(10)
        process.kill()
        process.wait()


@contextmanager
def labs():
    """For scripts. Gives a function that opens JupyterLab in a new page, with these options."""
    expect.set_options(timeout=300_000)
    with (
        tempfile.TemporaryDirectory() as home,
        running_server(Path(home)) as server,
        sync_playwright() as playwright,
    ):
        browser = playwright.chromium.launch(executable_path=chromium(), args=QUIET)
        yield lambda **options: Lab(browser.new_page(**options), server)


def settle(page):
    """Waits for the end of every action. Its result shows before then, while a click is ignored."""
    expect(page.locator(".tsp-progress")).to_have_count(0)


def press(place, name):
    settle(place.page)
    place.get_by_role("button", name=name, exact=True).click()


def chromium():
    return shutil.which("chromium") or shutil.which("chromium-browser")


def _write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(content))


class Lab:
    def __init__(self, page, server):
        self.page, self.server = page, server
        self.sidebar = page.get_by_role("region", name="Tensorscope", exact=True)
        self.graph = page.locator("#tensorscope-graph")
        self.notebook = page.locator(".jp-NotebookPanel:not(.lm-mod-hidden)")
        self.message_sizes = []
        page.on("websocket", self._listen)
        page.goto(f"{server.url}lab/workspaces/{secrets.token_hex(4)}?token={server.token}")
        self._wait()

    def reload(self):
        """Once the server has the layout, which JupyterLab sends a while after each change."""
        with self.page.expect_request(lambda x: x.method == "PUT" and "/workspaces/" in x.url) as x:
            self.page.evaluate("jupyterapp.shell.layoutModified.emit()")
        assert x.value.response().ok
        self.page.reload()
        self._wait()

    def command(self, name, **arguments):
        script = "([name, args]) => jupyterapp.commands.execute(name, args).then(() => {})"
        self.page.evaluate(script, [name, arguments])

    def open(self, name, kernel="python3"):
        """Makes the notebook if it is new, and waits for its kernel."""
        if not (path := self.server.folder / name).exists():
            spec = {"name": kernel, "display_name": kernel}
            nbformat.write(nbformat.v4.new_notebook(metadata={"kernelspec": spec}), path)
        self.activate(name)
        self._name = name
        self.await_kernel()

    def activate(self, path):
        self.command("docmanager:open", path=path)
        is_current = "path => jupyterapp.shell.currentWidget?.context?.path === path"
        self.page.wait_for_function(is_current, arg=path)

    def await_kernel(self):
        self.page.wait_for_function(
            'jupyterapp.shell.currentWidget.sessionContext.session?.kernel?.status === "idle"'
        )

    def start(self, code):
        """Types the code into a new cell and starts it. Returns the cell's output area."""
        self.activate(self._name)
        index = self.page.evaluate(
            """source => {
                const notebook = jupyterapp.shell.currentWidget.content;
                const index = notebook.widgets.length;
                notebook.model.sharedModel.addCell({ cell_type: "code", source });
                notebook.activeCellIndex = index;
                void jupyterapp.commands.execute("notebook:run-cell");
                return index;
            }""",
            code.strip(),
        )
        return self.notebook.locator(".jp-Cell").nth(index)

    def run(self, code):
        cell = self.start(code)
        expect(cell.locator(".jp-InputPrompt")).to_have_text(_NUMBERED)
        return cell.locator(".jp-OutputArea")

    def kernel(self, action):
        """Such as "restart" or "interrupt", without the dialog."""
        self.activate(self._name)
        self.page.evaluate(
            "action => jupyterapp.shell.currentWidget.sessionContext.session.kernel[action]()",
            action,
        )

    def show_sidebar(self):
        self.page.locator('.jp-SideBar [data-id="tensorscope-sidebar"]').click()

    def section(self, name):
        """A section of the sidebar, opened in one step, since it may be about to open itself."""
        section = self.sidebar.get_by_role("region", name=name, exact=True)
        section.locator("h3 > button").evaluate("x => x.ariaExpanded === 'true' || x.click()")
        return section

    def forget(self):
        """Clears away an earlier scenario's tabs, outputs and runs, if there was one."""
        self.page.evaluate(_CLOSE_OTHER_TABS, self._name)
        self.activate(self._name)
        self.command("notebook:clear-all-cell-outputs")
        self.run(_FORGET)

    def close(self):
        self.page.evaluate("jupyterapp.serviceManager.sessions.shutdownAll()")

    def _listen(self, socket):
        socket.on("framereceived", lambda frame: self.message_sizes.append(len(frame)))

    def _wait(self):
        self.page.wait_for_function("window.jupyterapp?.restored.then(() => true)")
        expect(self.page.locator("#jupyterlab-splash")).to_have_count(0)
