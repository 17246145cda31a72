"""The manual's examples run, its links lead somewhere, and it names every magic."""

import re
from pathlib import Path
from urllib.parse import unquote, urlsplit

import nbformat
import pytest
from markdown_it import MarkdownIt

import tensorscope.jupyter.magics  # noqa: F401  registers every command
from tensorscope.jupyter.registry import COMMANDS
from tests.kernel import Kernel

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]

# Each page must load the extension itself, and finds no scope, trace, debugger or crash.
_FORGET = """\
import os, torch
from tensorscope.jupyter.current import current
from tensorscope.session.workspace import workspace
from tensorscope.jupyter.history import history
if current.debugger is not None:
    current.debugger.stop()
history.__init__()
workspace.clear()
for magics in get_ipython().magics_manager.magics.values():
    magics.pop("tensorscope", None)
get_ipython().extension_manager.loaded.discard("tensorscope")
torch.manual_seed(0)
torch.set_grad_enabled(True)
os.chdir({folder!r})
%reset -f
"""


def name_of(path):
    return str(path.relative_to(ROOT))


def tokens(path):
    """The blocks of a page or of a notebook's text."""
    text = path.read_text(encoding="utf-8")
    if path.suffix == ".ipynb":
        cells = nbformat.reads(text, 4).cells
        text = "\n\n".join(cell.source for cell in cells if cell.cell_type == "markdown")
    return MarkdownIt().enable("table").parse(text)


def examples(page):
    return [x for x in tokens(page) if x.type == "fence" and x.info in ("python", "ipython")]


def links(page):
    inline = (child for token in tokens(page) for child in token.children or ())
    return [x.attrs[key] for x in inline for key in ("href", "src") if key in x.attrs]


def anchors(page):
    """As GitHub makes them from the headings."""
    blocks = tokens(page)
    titles = (blocks[at + 1].content for at, x in enumerate(blocks) if x.type == "heading_open")
    return {re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in titles}


@pytest.fixture(scope="module")
def kernel(tmp_path_factory):
    with Kernel(tmp_path_factory.mktemp("docs")) as kernel:
        yield kernel


@pytest.mark.parametrize("page", [page for page in PAGES if examples(page)], ids=name_of)
def test_examples_run(kernel, page, tmp_path):
    kernel.run(_FORGET.format(folder=str(tmp_path)))
    for example in examples(page):
        shown = kernel.attempt(example.content)
        where = f"{name_of(page)}:{example.map[0] + 1}"
        assert not shown.error, f"{where}\n{shown.traceback or shown.error}"


@pytest.mark.parametrize("page", [*PAGES, *sorted(ROOT.glob("notebooks/*.ipynb"))], ids=name_of)
def test_relative_links_resolve(page):
    broken = []
    for link in map(urlsplit, links(page)):
        if link.scheme:
            continue
        target = page.parent / unquote(link.path) if link.path else page
        has_anchor = link.fragment and target.suffix == ".md"
        if not target.exists() or (has_anchor and link.fragment not in anchors(target)):
            broken.append(link.geturl())
    assert broken == []


@pytest.mark.parametrize("name", COMMANDS)
def test_the_magics_page_has_a_row_for_the_command_with_its_options(name):
    page = (ROOT / "docs/magics.md").read_text(encoding="utf-8")
    rows = "".join(re.findall(rf"(?m)^\| `{name}[ `].*", page))
    assert rows
    assert set(re.findall(r"--([\w-]+)", rows)) == set(COMMANDS[name].options)
