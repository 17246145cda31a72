"""The sidebar's requests about a profile."""

import pytest

from tests.jupyter.test_sidebar_truth import _SETUP, View


@pytest.fixture
def sidebar(kernel):
    kernel.run(_SETUP)
    view = View(kernel)
    view.pick("model")
    view.ask("profile.start", inputs="x, repeats=1", backward=True)
    return view


@pytest.mark.parametrize("grouping", ["modules", "lines", "ops", "alive"])
def test_the_rows_add_up_to_the_whole_call(sidebar, grouping):
    rows = sidebar.ask("profile.rows", grouping=grouping, measure="flops", path=[])["rows"]
    assert sum(row["share"] for row in rows) == pytest.approx(1)


def test_a_profile_leaves_the_run_current_and_goes_out_of_date_itself(sidebar):
    sidebar.run()
    sidebar.ask("profile.start", inputs="x, repeats=1", backward=False)
    assert (sidebar.state["trace"]["stale"], sidebar.state["profile"]["stale"]) == ("", "")
    assert (
        "cannot be multiplied"
        in sidebar.attempt("profile.start", inputs="bad", backward=False)["error"]
    )
    assert sidebar.state["profile"]["stale"] == "The latest profile did not finish."


def test_the_source_hints_have_its_costs_until_the_next_trace(sidebar):
    def hinted():
        return [line for text in sidebar.ask("source.hints") for line in text["lines"]]

    assert any("256 FLOPs" in x["note"] and x["step"] is None for x in hinted())
    sidebar.run()
    assert [x["note"] for x in hinted() if x["step"] is not None] == [""]
