"""The tuned network's matrix products: by kernels of our own where they are faster than BLAS, and else by torch."""

from functools import cached_property

import torch
from torch import Tensor

from oxteam.ops import product_kernels
from oxteam.ops.segments import has_kernels


def _has_products(like: Tensor) -> bool:
    return has_kernels(like) and like.dtype == torch.float32 and product_kernels.are_faster()


class TunedLinear:
    """A layer with its gradients, which are gathered over blocks of rows and over steps."""

    def __init__(self, weight: Tensor, bias: Tensor | None = None) -> None:
        self.weight, self.bias, self._own_kernels = weight, bias, _has_products(weight)

    def forward(self, x: Tensor, out: Tensor | None = None, term: Tensor | None = None, relu: bool = False) -> Tensor:
        """A `term` takes the place of the bias."""
        return self._product(x, self._forward_factor, self.bias if term is None else term, out, relu)

    def backward(self, x: Tensor, d_y: Tensor, out: Tensor | None = None, term: Tensor | None = None) -> Tensor:
        """Take these rows' share of the layer's gradients, and return that of `x`, plus `term`."""
        d_weight, d_bias = self._sums
        if self._own_kernels:
            torch.ops.oxteam.add_cross_product(d_weight, d_y, x)
        else:
            d_weight += d_y.T @ x
        if self.bias is not None:
            d_bias += d_y.sum(0, dtype=d_bias.dtype)
        return self._product(d_y, self._backward_factor, term, out, relu=False)

    def gradients(self) -> tuple[Tensor, Tensor | None]:
        return self._sums[0].sum(0), None if self.bias is None else self._sums[1]

    @cached_property
    def _sums(self) -> tuple[Tensor, Tensor]:
        weight, wide = self.weight, torch.promote_types(self.weight.dtype, torch.float32)
        parts = torch.get_num_threads() if self._own_kernels else 1
        return weight.new_zeros(parts, *weight.shape, dtype=wide), weight.new_zeros(len(weight), dtype=wide)

    @cached_property
    def _forward_factor(self) -> Tensor:
        return product_kernels.in_panels(self.weight.T) if self._own_kernels else self.weight.T

    @cached_property
    def _backward_factor(self) -> Tensor:
        return product_kernels.in_panels(self.weight) if self._own_kernels else self.weight

    def _product(self, x: Tensor, factor: Tensor, term: Tensor | None, out: Tensor | None, relu: bool) -> Tensor:
        if self._own_kernels:
            out = x.new_empty(len(x), factor.numel() // x.shape[1]) if out is None else out
            torch.ops.oxteam.product(out, x, factor, term, relu)
            return out
        out = torch.mm(x, factor, out=out) if term is None else torch.addmm(term, x, factor, out=out)
        return out.relu_() if relu else out
