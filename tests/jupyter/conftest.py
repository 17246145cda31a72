import pytest

from tests.kernel import Kernel

_MODEL = """\
import sys, torch, tensorscope as ts
from torch import nn
from tensorscope.session.workspace import workspace
class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.attn, self.mlp = nn.Linear(4, 4), nn.Linear(4, 4)
    def forward(self, x, scale=1):
        return self.mlp(self.attn(x)) * scale
model = nn.Sequential(Block(), Block())
x, bad = torch.ones(2, 4), torch.ones(2, 3)
"""

_FORGET = """\
from tensorscope.jupyter.current import current
from tensorscope.session.workspace import workspace
from tensorscope.jupyter.history import history
history.__init__()
workspace.clear()
"""


@pytest.fixture(scope="session")
def shared_kernel(tmp_path_factory):
    with Kernel(tmp_path_factory.mktemp("notebook")) as kernel:
        kernel.run("%load_ext tensorscope")
        yield kernel


@pytest.fixture
def kernel(shared_kernel):
    """A kernel with `model`, `x` and `bad`, where nothing has been loaded, traced or crashed."""
    shared_kernel.run(_FORGET)
    shared_kernel.run(_MODEL)
    return shared_kernel
