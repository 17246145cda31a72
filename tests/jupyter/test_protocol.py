"""The TypeScript that is generated from the kernel's types."""

import runpy
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple, NotRequired, TypedDict

import pytest

GENERATOR = runpy.run_path(str(Path(__file__).parents[2] / "extension/generate_protocol.py"))


def test_the_generated_file_is_current():
    written = GENERATOR["TARGET"].read_text(encoding="utf-8")
    assert written == GENERATOR["typescript"](), "Run `python extension/generate_protocol.py`."


def test_a_request_is_spelled_from_its_signature():
    class Pair(NamedTuple):
        """Two."""

        left: int
        right: Literal["a", "b"]

    class Page(TypedDict):
        rows: Sequence[Pair | None]
        more: NotRequired[dict[str, tuple[float, ...]]]

    def page(viewer, start: int, text: str | None = None) -> Page: ...

    known = GENERATOR["Declarations"]()
    assert (
        known.request(page) == "{ params: { start: number; text?: string | null }; result: Page }"
    )
    assert known.texts == {
        "Pair": '/** Two. */\nexport type Pair = [left: number, right: "a" | "b"];',
        "Page": "export interface Page {\n"
        "  rows: (Pair | null)[];\n  more?: Record<string, number[]>;\n}",
    }
    with pytest.raises(TypeError, match="not JSON of a known form"):
        known.spell(dict[str, Any])
    with pytest.raises(TypeError, match="both have a Page"):
        known.spell(TypedDict("Page", {}))
