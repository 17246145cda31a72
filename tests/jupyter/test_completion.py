import pytest


@pytest.mark.parametrize(
    ("typed", "endings"),
    [
        ("unh", ["ook"]),
        ("help wh", ["y"]),
        ("load mode", ["l"]),
        ("load weig", ["hts.pt2"]),
        ("load model --dev", ["ice"]),
        ("load model --device c", ["pu", "uda"]),
        ("load model --dtype=b", ["float16"]),
        ("hook ", ["0", "1"]),
        ("hook 1.", ["attn", "mlp"]),
        ("hook *.at", ["tn"]),
        ("hook '*.1.m", ["lp"]),
        ("hook 0 --exclude 0.a", ["ttn"]),
        ("hook 0 --on g", ["rad"]),
        ("hook pri", []),
        ("unhook ", ["*.mlp"]),
        ("run x, scale=ba", ["d"]),
    ],
)
def test_tab_finishes_the_word(kernel, typed, endings):
    kernel.run("ts.load(model).hook('*.mlp'); open('weights.pt2', 'w').close()")
    code = f"y = 1\nz = %tensorscope {typed}"
    assert sorted(kernel.complete(code)) == [code + ending for ending in endings]


def test_the_cell_magic_completes_its_options(kernel):
    assert kernel.complete("%%tensorscope --wa") == ["%%tensorscope --watch"]
    assert kernel.complete("%%tensorscope --watch --model mod")[0].endswith("--model model")


def test_other_lines_complete_as_before(kernel):
    assert "%tensorscope" in kernel.complete("%tensorsc")
