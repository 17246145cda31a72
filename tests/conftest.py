import functools
import sys

import pytest
import torch
import torch.utils.checkpoint
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks
from torch.overrides import _get_current_function_mode_stack
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

import tensorscope as ts
from tensorscope.torch_compat.patches import running
from tests.zoo import Net

_CLIPS = (torch.nn.utils.clip_grad_norm_, torch.nn.utils.clip_grad_value_)
_LOOP_METHODS = (
    (
        torch.nn.Module,
        "zero_grad train load_state_dict register_parameter _apply register_forward_hook",
    ),
    (torch.optim.Optimizer, "__init__ zero_grad"),
    (torch.optim.lr_scheduler.LRScheduler, "__init__"),
)


def torch_state():
    """Everything in torch that a trace or a replay changes for a while."""
    dynamo = sys.modules.get("torch._dynamo.eval_frame")
    return {
        "Module.__call__": vars(torch.nn.Module)["__call__"],
        "ScriptFunction.__call__": vars(torch.jit.ScriptFunction)["__call__"],
        "ScriptMethod.__call__": vars(torch.ScriptMethod)["__call__"],
        "has_torch_function": torch.overrides.has_torch_function,
        "compile": torch.compile,
        "checkpoint": torch.utils.checkpoint.CheckpointFunction,
        "checkpoint hooks": (
            torch.utils.checkpoint._checkpoint_hook.__init__,
            torch.utils.checkpoint._recomputation_hook,
        ),
        "custom functions": [vars(x).get("apply") for x in torch.autograd.Function.__mro__],
        "scaler": (torch.amp.GradScaler.scale, torch.amp.GradScaler.step),
        "scaler subclasses": "__init_subclass__" in vars(torch.amp.GradScaler),
        "loop methods": [
            vars(kind)[name] for kind, names in _LOOP_METHODS for name in names.split()
        ],
        "clipping": [clip.__closure__[0].cell_contents for clip in _CLIPS],
        "swap_tensors": torch.utils.swap_tensors,
        "step hooks": (len(_global_optimizer_pre_hooks), len(_global_optimizer_post_hooks)),
        "fast path": torch.backends.mha.get_fastpath_enabled(),
        "running": (running.tracer, running.loop, running.inlines_checkpoints),
        "recursion limit": sys.getrecursionlimit(),
        "function modes": _get_current_function_mode_stack(),
        "dispatch modes": _get_current_dispatch_mode_stack(),
        "torch functions": torch._C._is_torch_function_enabled(),
        "compiler stance": dynamo._stance.stance if dynamo else "default",
        "grad": torch.is_grad_enabled(),
        "inference": torch.is_inference_mode_enabled(),
        "autocast": torch.is_autocast_enabled("cpu"),
    }


@pytest.fixture(autouse=True)
def torch_is_left_as_found():
    torch.default_generator.manual_seed(0)
    before = torch_state()
    yield
    assert torch_state() == before


@pytest.fixture(autouse=True)
def onnxruntime_is_not_asked(monkeypatch):
    """Asking starts a process for each file. `test_runtime_refusals` overrides this."""
    monkeypatch.setattr("tensorscope.loading.onnx_files.refusal_note", lambda *_: "")


def _padded_text(vocabulary, pad):
    mask = torch.tensor([[1] * 7, [1] * 4 + [0] * 3])
    ids = torch.randint(200, vocabulary, mask.shape).masked_fill(mask == 0, pad)
    return {"input_ids": ids, "attention_mask": mask}


def _decoder_text(start):
    return {"decoder_input_ids": torch.tensor([[start, 300, 400], [start, 500, 600]])}


def _padded_audio():
    features = torch.randn(2, 80, 3000) * 0.3
    features[1, :, 1000:] = -0.6  # silence, as the feature extractor pads it
    return {"input_features": features}


REAL_MODELS = {
    "distilbert/distilgpt2": lambda: _padded_text(50_000, pad=50256),
    "microsoft/resnet-50": lambda: {"pixel_values": torch.randn(2, 3, 64, 64)},
    "google-t5/t5-small": lambda: _padded_text(32_000, pad=0) | _decoder_text(0),
    "sentence-transformers/all-MiniLM-L6-v2": lambda: _padded_text(30_000, pad=0),
    "openai/whisper-tiny": lambda: _padded_audio() | _decoder_text(50258),
}


@pytest.fixture(scope="session")
def pretrained():
    """Loads a model from Hugging Face by name, once for all tests. Do not change it."""
    return functools.cache(lambda name: ts.load(f"hf:{name}").model)


@pytest.fixture(params=REAL_MODELS, ids=lambda name: name.partition("/")[2])
def real_model(request, pretrained):
    """A pretrained model in eval mode, and keyword inputs for a small padded batch."""
    model = pretrained(request.param)
    torch.default_generator.manual_seed(0)  # loading draws numbers, but only the first time
    yield model, REAL_MODELS[request.param]()
    model.zero_grad()


@pytest.fixture
def scope():
    return ts.load(Net())


@pytest.fixture
def x():
    return torch.randn(5, 4)
