import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from oxteam.codecs import CODECS, ErrorFeedback

NUMBERS = arrays(np.float32, st.integers(0, 400), elements=st.floats(-1e6, 1e6, width=32))


@given(NUMBERS)
def test_bf16_rounds_as_torch_does(values):
    decoded = CODECS["bf16"].decode(CODECS["bf16"].encode(values), len(values))
    np.testing.assert_array_equal(decoded, torch.from_numpy(values).bfloat16().float().numpy())


def test_bf16_keeps_every_nan_and_infinity():
    bits = np.array([0x7FFFFFFF, 0xFFFFFFFF, 0x7F800001, 0x7FC00000, 0x7F800000, 0xFF800000], dtype=np.uint32)
    decoded = CODECS["bf16"].decode(CODECS["bf16"].encode(bits.view(np.float32)), len(bits))
    np.testing.assert_array_equal(decoded, [np.nan] * 4 + [np.inf, -np.inf])


@given(NUMBERS)
def test_int4_is_within_half_a_level(values):
    decoded = CODECS["int4"].decode(CODECS["int4"].encode(values), len(values))
    np.testing.assert_allclose(decoded, values, rtol=0, atol=np.abs(values).max(initial=0) / 13.99 + 1e-34)


def test_error_feedback_loses_nothing_and_a_retry_counts_nothing_twice():
    values, span = np.array([1.0, 0.01, -0.003], dtype=np.float32), slice(0, 3)
    feedback, received = ErrorFeedback(CODECS["int4"], 3), np.zeros(3)
    for _ in range(1000):
        feedback.encode(values, span)
        received += feedback.encode(values, span)[1]
        feedback.commit()
    np.testing.assert_allclose(received, 1000 * values, atol=0.1)
