"""Numba kernels that turn bytes into normalised floats in one pass. They are serial, so forking is safe."""

import numba
import numpy as np
from numpy.typing import NDArray

_kernel = numba.njit(cache=True, nogil=True, fastmath={"contract"})


@_kernel
def scale_interleaved(
    source: NDArray[np.uint8], scale: NDArray[np.float32], shift: NDArray[np.float32], out: NDArray[np.float32]
) -> None:
    """(rows, width * channels) to the same. `scale` and `shift` span a whole row, so that the loop vectorises."""
    for row in range(source.shape[0]):
        for at in range(source.shape[1]):
            out[row, at] = np.float32(source[row, at]) * scale[at] + shift[at]


@_kernel
def scale_to_planes(
    source: NDArray[np.uint8], scale: NDArray[np.float32], shift: NDArray[np.float32], out: NDArray[np.float32]
) -> None:
    """(images, pixels * channels) to (images, channels, pixels)."""
    images, channels, pixels = out.shape
    for image in range(images):
        values = source[image]
        for channel in range(channels):
            plane, times, plus = out[image, channel], scale[channel], shift[channel]
            if channels == 3:  # a stride known at compile time vectorises
                for pixel in range(pixels):
                    plane[pixel] = np.float32(values[3 * pixel + channel]) * times + plus
            else:
                for pixel in range(pixels):
                    plane[pixel] = np.float32(values[channels * pixel + channel]) * times + plus
