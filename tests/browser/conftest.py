"""A real Chromium. Each test also checks that its page logs no error and asks no other host."""

import shutil
from contextlib import contextmanager
from urllib.parse import urlsplit

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.browser.lab import QUIET, Lab, chromium, running_server

PATIENCE = 120_000  # milliseconds; a kernel has to import torch on a busy machine
MAX_MESSAGE = 1_000_000  # bytes


@pytest.fixture(scope="module")
def browser():
    """Per module, since Playwright's event loop would get in the way of other tests."""
    if chromium() is None:
        pytest.skip("chromium is not on the PATH")
    expect.set_options(timeout=PATIENCE)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium(), args=QUIET)


@pytest.fixture
def complaints():
    """What the page has done wrong so far."""
    return []


@pytest.fixture
def page(browser, complaints):
    with _watched_page(browser, complaints) as page:
        yield page


@contextmanager
def _watched_page(browser, complaints):
    def requested(request):
        url = urlsplit(request.url)
        if url.scheme not in ("file", "data", "blob") and url.hostname != "127.0.0.1":
            complaints.append(f"request: {request.url}")

    def logged(message):
        # JupyterLab's own debugger complains when a restart cuts its request short.
        if message.type == "error" and "restore the debugger state" not in message.text:
            complaints.append(f"console: {message.text} {message.location['url']}")

    def asked(dialog):
        if dialog.type != "beforeunload":
            complaints.append(f"dialog: {dialog.message}")
        dialog.accept()

    with browser.new_context(viewport={"width": 1400, "height": 1100}) as context:
        context.set_default_timeout(PATIENCE)
        page = context.new_page()
        page.on("request", requested)
        page.on("console", logged)
        page.on("pageerror", lambda error: complaints.append(f"uncaught: {error.stack}"))
        page.on("dialog", asked)
        yield page
        assert complaints == []


@pytest.fixture(scope="session")
def shared_server(tmp_path_factory):
    with running_server(tmp_path_factory.mktemp("lab")) as server:
        yield server


@pytest.fixture(scope="module")
def server(shared_server):
    """Each file of tests finds its folder empty."""
    yield shared_server
    for path in shared_server.folder.iterdir():
        shutil.rmtree(path) if path.is_dir() else path.unlink()


@pytest.fixture
def lab(page, server):
    lab = Lab(page, server)
    yield lab
    lab.close()
    assert max(lab.message_sizes, default=0) < MAX_MESSAGE
    for notebook in server.folder.glob("*.ipynb"):
        notebook.unlink()


@pytest.fixture(scope="module")
def shared_lab(browser, server):
    """One page and one kernel for all the tests of a file, which then cannot use `lab`."""
    with _watched_page(browser, []) as page:
        lab = Lab(page, server)
        lab.open("shared.ipynb")
        lab.show_sidebar()
        yield lab
        lab.close()
        assert max(lab.message_sizes) < MAX_MESSAGE
