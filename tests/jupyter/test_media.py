"""Texts, images and sounds through the magics and the sidebar, and what the sidebar shows."""

import torch
from PIL import Image

import tensorscope as ts
from tensorscope.jupyter.media_choices import media_detail
from tests.inspection.test_attention import IDS, Attention
from tests.jupyter.test_service import connect  # noqa: F401
from tests.loading.test_processors import gpt2, load, media, resnet, whisper  # noqa: F401

SIDEBAR = """
from tensorscope.jupyter.panels import model as panel
from tensorscope.jupyter.viewer import Viewer
panel.start(Viewer(), {typed!r}, debug=False)
"""


def test_each_kind_as_a_path_and_as_an_object(kernel, media):  # noqa: F811
    for scope, folder, path, code in media:
        expected = scope.run(path).output.last_hidden_state.flatten()[:8].tolist()
        kernel.run(f"import PIL.Image, soundfile\npath = {str(path)!r}\ngiven = {code}")
        kernel.run(f"%tensorscope load hf:{folder}")
        for cell in (
            f"%tensorscope run {path}",
            "%tensorscope run given",
            SIDEBAR.format(typed=repr(str(path))),
            SIDEBAR.format(typed="given"),
        ):
            kernel.run(cell)
            found = kernel.value("current.trace.output.last_hidden_state.flatten()[:8].tolist()")
            torch.testing.assert_close(found, expected, atol=1e-5, rtol=1e-4)


def test_a_kept_tensor_has_its_tokens_until_the_weights_change(connect):  # noqa: F811
    scope = ts.load(Attention())
    scope.hook("words")
    for tokens in (["1", "2", "3", "4"], []):
        trace = scope.run(IDS)
        if not tokens:
            scope.model.qkv.weight.data = torch.zeros(12, 4)
        front = connect(trace)
        front.ask("steps.select", kept="words")
        assert front.ask("tensor.view")["heat"]["tokens"] == [tokens, []]


def test_a_long_attention_fits_in_a_message_and_zooms_to_its_weights(connect):  # noqa: F811
    ids = torch.arange(2048)[None] % 8
    model = Attention()
    model.places = torch.nn.Embedding(2048, 4)
    trace = ts.trace(model, ids)
    front = connect(trace)
    ((_, step),) = front.ask("attention.modules")
    front.ask("steps.select", step=step)
    assert len(front.ask("attention.heads")["pictures"]) == 2
    heat = front.ask("attention.heads", head=1, spans=[[2046, 2048], [9, 12]])["heat"]
    assert heat["tokens"] == [["6", "7"], ["1", "2", "3"]]
    assert heat["cells"] == trace.attention().weights[0, 1, 2046:, 9:12].tolist()


def test_the_sidebar_offers_only_what_a_model_takes(tmp_path):
    (photo := tmp_path / "a.png").touch()
    values = ["a cat", ["a", "b"], str(photo), Image.new("RGB", (3, 2)), 7]
    assert [media_detail(x, ["text"]) for x in values] == ["a cat", "2 texts", None, None, None]
    assert [bool(media_detail(x, ["image"])) for x in values] == [False, False, True, True, False]
