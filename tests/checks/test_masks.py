"""One definition of a mask, for numbers and for tensors."""

import pytest
import torch

from tensorscope.record.masks import is_mask, may_be_mask

DTYPES = [torch.float16, torch.bfloat16, torch.float32, torch.float64]


@pytest.mark.parametrize("dtype", DTYPES)
def test_masks_with_a_score_added(dtype):
    constants = torch.tensor([-1e4, -1e9, torch.finfo(dtype).min, -torch.inf], dtype=torch.float64)
    masked = constants.to(dtype) + 50
    assert may_be_mask(masked).all()
    assert is_mask(masked, dtype).tolist() == [False, True, True, True]
    assert [is_mask(x, dtype) for x in masked.tolist()] == [False, True, True, True]


def test_data_is_no_mask():
    data = torch.tensor([0, -100, 1e9, torch.inf, torch.nan])
    assert not may_be_mask(data).any()
    assert not is_mask(data, data.dtype).any()
    assert not is_mask(-3e7, torch.float32)
