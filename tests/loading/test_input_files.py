import numpy as np
import pytest
import torch
from safetensors.torch import save_file

import tensorscope as ts
from tensorscope.loading.input_files import with_files_read

A, B = torch.arange(3.0), torch.eye(2)


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with open("MY X.NPY", "wb") as stream:
        np.save(stream, A)
    np.savez("plain.npz", A, B)
    np.savez_compressed("named.npz", x=A, mask=B)
    save_file({"x": A}, "one.safetensors")
    np.save("objects.npy", np.array([{}]))
    (tmp_path / "empty.npz").touch()
    (tmp_path / "text.safetensors").write_text("1, 2, 3")


@pytest.mark.parametrize(
    ("args", "kwargs", "expected"),
    [
        (["MY X.NPY", 3, "text"], {}, ((A, 3, "text"), {})),
        (["plain.npz"], {"scale": 2}, ((A, B), {"scale": 2})),
        (["named.npz"], {}, ((), {"x": A, "mask": B})),
        ([], {"ids": "one.safetensors"}, ((), {"ids": A})),
    ],
)
def test_files_become_arguments(args, kwargs, expected):
    assert repr(with_files_read(args, kwargs)) == repr(expected)


@pytest.mark.parametrize(
    ("args", "kwargs", "message"),
    [
        (["absent.npy"], {}, "no file absent.npy"),
        (["objects.npy"], {}, "not a .npy file of numbers"),
        (["empty.npz"], {}, "not a .npz file"),
        (["text.safetensors"], {}, "not a .safetensors file"),
        (["named.npz", "one.safetensors"], {}, "'x' is given twice"),
        ([], {"x": "named.npz"}, "holds 2 arrays"),
    ],
)
def test_a_bad_file_is_named(args, kwargs, message):
    with pytest.raises(ts.LoadError, match=message):
        with_files_read(args, kwargs)
