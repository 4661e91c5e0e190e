"""A graph's edges in blocks that fit the cache, and the fused operations on one block, for any device."""

from dataclasses import dataclass

import torch

from oxteam.ops.segments import Segments, has_kernels

_ROWS_A_THREAD = 4096


def spans(rows: int, like: torch.Tensor) -> list[slice]:
    """Runs of about equal length. A GPU takes all the rows at once."""
    count = -(-rows // (_ROWS_A_THREAD * torch.get_num_threads())) if has_kernels(like) else min(1, rows)
    return [slice(at * rows // count, (at + 1) * rows // count) for at in range(count)]


@dataclass(frozen=True)
class EdgeBlock:
    """Matrices that are called `ends` have a row a node: the left half is for sources, and the right for targets."""

    rows: slice
    sources: Segments
    targets: Segments
    fused: bool

    def scatter(self, values: torch.Tensor, ends: torch.Tensor) -> None:
        """Add each edge's `values` to both of its ends."""
        left, right = ends.chunk(2, 1)
        self.sources.add(left, values)
        self.targets.add(right, values)

    def gather_relu(self, out: torch.Tensor, ends: torch.Tensor) -> None:
        """`out = relu(out + both ends)`."""
        if self.fused:
            torch.ops.oxteam.gather_add(out, ends, self.sources.index, self.targets.index, [])
        else:
            self._gather(out, ends).relu_()

    def gather_gated(
        self, out: torch.Tensor, ends: torch.Tensor, scales: torch.Tensor, row: torch.Tensor, gate: torch.Tensor
    ) -> None:
        """`out = out + both ends + scales * row` where `gate` is positive, and 0 elsewhere."""
        if self.fused:
            torch.ops.oxteam.gather_add(out, ends, self.sources.index, self.targets.index, [scales, row, gate])
        else:
            keep_where_positive(self._gather(out.addcmul_(scales[:, None], row), ends), gate)

    def _gather(self, out: torch.Tensor, ends: torch.Tensor) -> torch.Tensor:
        left, right = ends.chunk(2, 1)
        return out.add_(left.index_select(0, self.sources.index)).add_(right.index_select(0, self.targets.index))


def cut(edge_index: torch.Tensor, nodes: torch.Tensor) -> list[EdgeBlock]:
    return [
        EdgeBlock(rows, *(Segments(end, len(nodes)) for end in edge_index[:, rows]), has_kernels(nodes))  # type: ignore[call-arg,arg-type]
        for rows in spans(edge_index.shape[1], nodes)
    ]


def keep_where_positive(gradient: torch.Tensor, gate: torch.Tensor, total: torch.Tensor | None = None) -> None:
    """Take `gradient` back through the ReLU that gave `gate`, in place, and add it to `total`."""
    if total is not None and has_kernels(gradient):
        torch.ops.oxteam.gate_add(gradient, gate, total)
        return
    torch.ops.aten.threshold_backward.grad_input(gradient, gate, 0, grad_input=gradient)
    if total is not None:
        total += gradient
