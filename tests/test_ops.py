import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

import oxteam


@given(arrays(np.uint8, array_shapes(min_dims=3, max_dims=4, max_side=6)), st.sampled_from(["new", "last", "strided"]))
def test_to_normalized_agrees_with_numpy(images, layout):
    mean, std = np.linspace(0.2, 0.6, images.shape[-1]), np.linspace(0.1, 0.3, images.shape[-1])
    expected = np.moveaxis((images / 255 - mean) / std, -1, -3)
    out = {
        "new": None,
        "last": torch.empty(images.shape).movedim(-1, -3),
        "strided": torch.empty(*expected.shape, 2)[..., 0],
    }[layout]
    result = oxteam.ops.to_normalized(torch.from_numpy(images), mean.tolist(), std.tolist(), out=out)
    np.testing.assert_allclose(result.numpy(), expected, atol=1e-5)
    assert result.is_contiguous() if out is None else result is out


@pytest.mark.parametrize(
    "changes, message",
    [
        ({"images": torch.zeros(4, 4, 3)}, "found torch.float32"),
        ({"mean": [0.1, 0.2]}, "3 channels, found 2"),
        ({"std": 0}, "not zero"),
        ({"out": torch.empty(4, 4, 3)}, r"\(3, 4, 4\)"),
    ],
)
def test_mistakes_are_named(changes, message):
    with pytest.raises(oxteam.UserError, match=message):
        oxteam.ops.to_normalized(**{"images": torch.zeros(4, 4, 3, dtype=torch.uint8), "mean": 0, "std": 1} | changes)
