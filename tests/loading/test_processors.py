import copy

import numpy as np
import pytest
import soundfile
import torch
import transformers
from PIL import Image

import tensorscope as ts
from tensorscope.cli.main import main


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    """A tiny model in a folder with the processor of a real one."""

    def load(kind, config, processor=None):
        folder = tmp_path_factory.mktemp("model")
        kind(config).save_pretrained(folder)
        if processor is not None:
            transformers.AutoProcessor.from_pretrained(processor).save_pretrained(folder)
        return ts.load(f"hf:{folder}"), folder

    return load


@pytest.fixture(scope="module")
def gpt2(load):
    config = transformers.GPT2Config(n_embd=4, n_layer=1, n_head=1)
    return load(transformers.GPT2Model, config, "distilbert/distilgpt2")


@pytest.fixture(scope="module")
def resnet(load):
    config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[4], depths=[1])
    return load(transformers.ResNetModel, config, "microsoft/resnet-50")


@pytest.fixture(scope="module")
def whisper(load):
    sizes = {
        f"{side}_{name}": 1
        for side in ("encoder", "decoder")
        for name in ("layers", "attention_heads", "ffn_dim")
    }
    config = transformers.WhisperConfig(d_model=4, decoder_start_token_id=50258, **sizes)
    return load(transformers.WhisperModel, config, "openai/whisper-tiny")


@pytest.fixture
def media(gpt2, resnet, whisper, tmp_path):
    """For each kind: a scope, its folder, a file, and code that reads `path` as an object."""
    text, image, sound = (tmp_path / x for x in ("a.txt", "a.png", "a.wav"))
    text.write_text("It costs $5, {or} x=1\n")
    Image.effect_mandelbrot((40, 30), (-2, -1, 1, 1), 20).convert("P").save(image)
    soundfile.write(sound, np.sin(np.arange(800)), 8000)
    return [
        (*gpt2, text, "open(path).read().strip()"),
        (*resnet, image, "PIL.Image.open(path)"),
        (*whisper, sound, "soundfile.read(path)"),
    ]


def test_the_command_line_takes_each_kind(media, tmp_path):
    for scope, folder, path, _ in media:
        out = tmp_path / path.suffix[1:]
        assert main(["run", f"hf:{folder}", str(path), "--out", str(out)]) == 0
        found, expected = ts.open(next(out.iterdir())).steps, scope.run(path).steps
        assert found["max"].equals(expected["max"])


def hidden(scope, *args, **kwargs):
    return scope.run(*args, **kwargs).output.last_hidden_state


def test_text_goes_through_the_tokenizer(gpt2, tmp_path, capsys):
    scope, folder = gpt2
    ids = transformers.AutoTokenizer.from_pretrained(folder)("Café at noon", return_tensors="pt")
    expected = scope.model(**ids).last_hidden_state
    file = tmp_path / "my prompt.txt"
    file.write_text("Café at noon\n", encoding="utf-8-sig", newline="\r\n")
    for given in ("Café at noon", ["Café at noon"], file, str(file), ids["input_ids"]):
        assert torch.equal(hidden(scope, given), expected)
    assert torch.equal(hidden(scope, text="Café at noon"), expected)
    assert hidden(scope, ["Open notes.txt", "cat.png"]).shape[0] == 2
    assert scope.probe("Café at noon").findings.empty
    other = copy.deepcopy(scope.model)
    other.ln_f.eps = 0.1
    assert ts.compare(f"hf:{folder}", other, "Café at noon").first.module == "ln_f"
    assert ts.bisect(f"hf:{folder}", other, "Café at noon").modules == ["ln_f"]
    (file := tmp_path / "notes.md").write_text("Café at noon")
    assert torch.equal(hidden(scope, file), expected)
    assert "was taken as a text" in scope.run(str(file)).notes[0]
    assert main(["run", f"hf:{folder}", "x=1, and y=2"]) == 0
    assert "no findings" in capsys.readouterr().out


def test_an_image_is_the_same_in_every_form(resnet, tmp_path):
    scope, folder = resnet
    pixels = np.random.default_rng(0).integers(0, 256, (30, 40, 3), dtype=np.uint8)
    image, processor = Image.fromarray(pixels), transformers.AutoProcessor.from_pretrained(folder)
    expected = scope.model(**processor(image, return_tensors="pt")).last_hidden_state
    image.convert("RGBA").save(tmp_path / "alpha.PNG")
    sideways = Image.Exif()
    sideways[0x0112] = 6  # as a phone saves it
    image.transpose(Image.Transpose.ROTATE_90).save(tmp_path / "turned.png", exif=sideways)
    for given in (image, [image], pixels, tmp_path / "alpha.PNG", str(tmp_path / "turned.png")):
        assert torch.equal(hidden(scope, given), expected)


def test_a_deep_image_keeps_its_shades(resnet, tmp_path):
    grey = np.arange(256, dtype=np.uint8).reshape(16, 16)
    for deep in (grey * np.uint16(257), grey * np.int32(257), grey / np.float32(255)):
        Image.fromarray(deep).save(tmp_path / "deep.tiff")
        assert torch.equal(hidden(resnet[0], tmp_path / "deep.tiff"), hidden(resnet[0], grey))


def test_a_sound_is_brought_to_the_models_rate(whisper, tmp_path):
    scope, folder = whisper

    def tone(rate):
        return 0.5 * np.sin(2 * np.pi * 440 * np.arange(rate) / rate) * np.hanning(rate)

    extractor = transformers.AutoFeatureExtractor.from_pretrained(folder)
    expected = extractor(tone(16_000), sampling_rate=16_000, return_tensors="pt").input_features
    soundfile.write(tmp_path / "stereo.wav", np.stack([tone(44_100)] * 2, 1), 44_100)
    with scope.hook("encoder", on="input"):
        for given in (
            tmp_path / "stereo.wav",
            (8000, (tone(8000) * 32768).astype(np.int16)),
            {"array": tone(48_000), "sampling_rate": 48_000},
            tone(16_000),
        ):
            trace = scope.run(given, "Hello")
            (features,) = trace.tensors.values()
            torch.testing.assert_close(features, expected, atol=0.03, rtol=0)
    assert "taken to be at 16,000 Hz" in trace.notes[0]
    assert "Hello" in trace.attention("*.encoder_attn").tokens[0]
    assert "first 30 s" in scope.run((np.zeros(31 * 8000), 8000)).notes[0]


def test_what_cannot_be_an_input_says_why(load, gpt2, resnet, whisper, tmp_path):
    (tmp_path / "broken.jpg").write_text("<html>")
    bare = load(transformers.GPT2Model, transformers.GPT2Config(n_embd=4, n_layer=1, n_head=1))
    for (scope, _), given, message in [
        (gpt2, [Image.new("RGB", (4, 4))], "takes text, and was given an image"),
        (gpt2, [""], "no tokens"),
        (gpt2, ["prompt.txt"], "no file 'prompt.txt'"),
        (gpt2, ["a", torch.ones(1)], "by name"),
        (gpt2, ["two", "words"], "a sentence in quotes"),
        (whisper, [(np.arange(800), 8000)], "float or PCM samples, not int64"),
        (resnet, ["a cat"], "no file 'a cat' to read as an image"),
        (resnet, [tmp_path / "broken.jpg"], "cannot be read as an image"),
        (whisper, ["speech.m4a"], "needs a sound"),
        (bare, ["Hello"], "no tokenizer|processor"),
    ]:
        with pytest.raises(ts.TensorscopeError, match=message):
            scope.run(*given)
