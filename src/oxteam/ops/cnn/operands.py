"""What the kernels are passed. Strides and sizes count floats."""

from functools import cache
from typing import Any, NamedTuple, Self

import torch

from oxteam.ops.cnn.codegen.builder import Builder
from oxteam.ops.cnn.codegen.kernel import Floats, Int

LINE = 16  # floats in a cache line
MOST_CHANNELS = 2**16


class Images(NamedTuple):
    """Dense, with channels last."""

    data: Floats
    batch: Int
    height: Int
    width: Int
    channels: Int

    @classmethod
    def of(cls, tensor: torch.Tensor) -> Self:
        batch, channels, height, width = tensor.shape
        return cls(channels_last(tensor), batch, height, width, channels)

    @property
    def pixels(self) -> Any:
        return self.batch * self.height * self.width

    def offset(self, image: Any, row: Any, column: Any) -> Any:
        return ((image * self.height + row) * self.width + column) * self.channels

    def at(self, image: Any, row: Any, column: Any) -> Any:
        return self.data + self.offset(image, row, column)


class Filters(NamedTuple):
    """Weights where they lie, in any layout."""

    data: Floats
    output_stride: Int
    input_stride: Int
    row_stride: Int
    column_stride: Int

    @classmethod
    def of(cls, weight: torch.Tensor) -> Self:
        return cls(weight, *weight.stride())

    @classmethod
    def reversed(cls, weight: torch.Tensor) -> Self:
        """Those that carry a gradient back: turned half a circle, and with inputs for outputs."""
        outputs, inputs, rows, columns = weight.stride()
        return cls(weight[:, :, -1, -1], inputs, outputs, -rows, -columns)

    def at(self, output: Any, channel: Any, row: Any, column: Any) -> Self:
        first = self.data + output * self.output_stride + channel * self.input_stride
        return self._replace(data=first + row * self.row_stride + column * self.column_stride)

    def pack(self, f: Builder, outputs: Any, inputs: Any, target: Any, stride: Any) -> None:
        """Copy the first tap's weights into a row for each input: up to a vector each of `outputs` and `inputs`."""
        is_square = (outputs >= f.lanes) & (inputs >= f.lanes)
        with f.either(is_square & self.input_stride.equals(1)) as (transposed, by_row):
            with transposed:
                rows = f.transpose([f.load(self.data + self.output_stride * at) for at in range(f.lanes)])
                for at, row in enumerate(rows):
                    f.store(target + stride * at, row)
            with by_row:
                for at in f.range(0, f.min(inputs, f.lanes)):
                    source, row = self.data + at * self.input_stride, target + at * stride
                    with f.either(self.output_stride.equals(1) & (outputs >= f.lanes)) as (adjacent, apart):
                        with adjacent:
                            f.store(row, f.load(source))
                        with apart:
                            f.store(row, f.gather(source, self.output_stride, outputs - 1))


class Window(NamedTuple):
    """Which of the input's pixels each of the output's depends on. Padding may be negative."""

    height: Int
    width: Int
    row_step: Int
    column_step: Int
    top: Int
    left: Int

    def slid_over(self, height: int, width: int) -> tuple[int, int]:
        """The output's height and width, if the padding is the same on both sides."""
        rows, columns = height + 2 * self.top - self.height, width + 2 * self.left - self.width
        return rows // self.row_step + 1, columns // self.column_step + 1


class Buffer(NamedTuple):
    """Working space for each thread: planes of rows, at strides that spread over the cache's sets."""

    data: Floats
    size: Int
    plane: Int
    row: Int

    @classmethod
    def new(cls, threads: int, planes: int, rows: int, columns: int) -> Self:
        row = round_up(columns, LINE)
        row += LINE * (row % (8 * LINE) == 0)
        plane = rows * row | LINE
        return cls(empty(threads, planes * plane), planes * plane, plane, row)

    def own(self, f: Builder) -> Self:
        return self._replace(data=self.data + f.thread * self.size)

    def at(self, plane: Any, row: Any) -> Any:
        return self.data + plane * self.plane + row * self.row


def channels_last(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.contiguous(memory_format=torch.channels_last)


def empty(*shape: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
    return torch.empty(shape, dtype=dtype, device="cpu")


def empty_images(batch: int, channels: int, height: int, width: int) -> torch.Tensor:
    shape = batch, channels, height, width
    return torch.empty(shape, dtype=torch.float32, device="cpu", memory_format=torch.channels_last)


@cache
def zeros() -> torch.Tensor:
    """Stands in for a pixel of padding, or for a missing bias."""
    return empty(MOST_CHANNELS).zero_()


def ceil_div(number: Any, divisor: Any) -> Any:
    return (number + (divisor - 1)) // divisor


def round_up(number: Any, multiple: Any) -> Any:
    return ceil_div(number, multiple) * multiple
