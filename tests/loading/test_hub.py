import subprocess
import sys

import numpy as np
import pytest
import torch
import transformers

import tensorscope as ts

IDS = torch.tensor([[1, 2, 3]])


@pytest.fixture(scope="module")
def model():
    sizes = {"n_layer": 2, "n_head": 2, "n_embd": 8, "vocab_size": 16}
    config = transformers.GPT2Config(**sizes, use_cache=False, bos_token_id=0, eos_token_id=0)
    return transformers.GPT2LMHeadModel(config).eval()


@pytest.mark.parametrize(
    ("name", "architecture"),
    [
        ("distilbert/distilgpt2", "GPT2LMHeadModel"),
        ("google-t5/t5-small", "T5ForConditionalGeneration"),
        ("sentence-transformers/all-MiniLM-L6-v2", "BertModel"),
    ],
)
def test_a_name_loads_its_first_architecture_in_eval_mode(name, architecture):
    try:
        transformers.AutoConfig.from_pretrained(name)
    except OSError:
        pytest.skip("Hugging Face cannot be reached")
    model = ts.load(f"hf:{name}").model
    assert (type(model).__name__, model.training) == (architecture, False)


def test_a_folder_loads(model, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    model.save_pretrained(tmp_path / "my gpt")
    # Weights that are mapped from a file have another alignment, which can change the last bit.
    expected = type(model).from_pretrained(tmp_path / "my gpt")(IDS).logits
    assert torch.equal(ts.trace("HF: ~/my gpt", IDS).output.logits, expected)
    twin = ts.load("hf:~/my gpt", device="meta", dtype="bf16").model
    assert (twin.device.type, twin.dtype) == ("meta", torch.bfloat16)
    assert twin.lm_head.weight is twin.transformer.wte.weight
    with pytest.raises(ts.LoadError, match=r"is a folder, not a model file\. Load it as 'hf:"):
        ts.load("~/my gpt")


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("hf:", "Give a name"),
        ("hf:./absent", "There is no folder ./absent"),
        ("hf:not a name", "is no folder, and no name of the form"),
        ("hf:runs/best/checkpoint", "There is no folder runs/best/checkpoint"),
        ("hf:runs", r"has no config.json. Load a folder in it: hf:runs.best\.$"),
        ("https://huggingface.co/us/model/blob/main/model.onnx", "is one file.*'hf:us/model'"),
        ("hf:.@main", "is a folder, which has no revision"),
        (f"hf:{__file__}", "is a file"),
    ],
)
def test_a_wrong_name_is_refused(name, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "runs" / "best").mkdir(parents=True)
    (tmp_path / "runs" / "best" / "config.json").write_text("{}")
    with pytest.raises(ts.LoadError, match=message):
        ts.load(name)


@pytest.mark.parametrize("ids", [IDS, np.array([[1, 2, 3]])])
def test_a_tokenizers_batch_follows(ids):
    batch = transformers.BatchEncoding({"input_ids": ids})
    scope = ts.load(lambda batch: (batch, batch["input_ids"].long()), device="meta")
    moved, _ = scope.run(batch).output
    assert isinstance(moved, transformers.BatchEncoding)
    assert moved["input_ids"].is_meta
    assert batch["input_ids"] is ids


def test_an_exported_model_opens_in_a_process_that_has_not_imported_transformers(model, tmp_path):
    torch.export.save(torch.export.export(model, (), {"input_ids": IDS}), tmp_path / "gpt.pt2")
    script = (
        "import torch, tensorscope\n"
        "scope = tensorscope.load('gpt.pt2')\n"
        "scope.hook('*.attn')\n"
        f"trace = scope.run(torch.tensor({IDS.tolist()}))\n"
        "torch.save((list(trace.tensors), trace.output.logits), 'result.pt')"
    )
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    names, logits = torch.load(tmp_path / "result.pt")
    assert names == ["transformer.h.0.attn", "transformer.h.1.attn"]
    assert torch.equal(logits, model(IDS).logits)
