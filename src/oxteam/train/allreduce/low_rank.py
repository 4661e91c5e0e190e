"""Sending each matrix of gradients as two thin factors, with error feedback (PowerSGD; Vogels et al., 2019).

A step is one round of power iteration, from the last step's right factor. The trainers sum M Q to get P, make its
columns orthonormal, and sum M' P to get the next Q. The gradient is then P Q'. Vectors are sent as they are.
"""

from dataclasses import dataclass, field

import numpy as np
import torch

from oxteam.train.allreduce.buckets import Gradients
from oxteam.train.allreduce.encodings import Exact, Piece, Values
from oxteam.train.core.sync_config import RANK, as_matrix

_LEFT, _RIGHT = 0, 1  # a bucket's phases


@dataclass
class _Matrix:
    own: torch.Tensor  # (rows, columns), a view of the trainer's gradient
    total: torch.Tensor
    error: torch.Tensor
    next_error: torch.Tensor
    left: torch.Tensor = field(init=False)  # (rows, RANK)
    right: torch.Tensor = field(init=False)  # (columns, RANK)
    next_right: torch.Tensor = field(init=False)


class LowRank(Exact):
    def __init__(self, gradients: Gradients) -> None:
        super().__init__(gradients)
        self._matrices: list[list[_Matrix]] = [[] for _ in self._buckets]
        self._vectors: list[list[slice]] = [[] for _ in self._buckets]
        for parameter, span, bucket in zip(gradients.parameters, gradients.spans, gradients.bucket_of, strict=True):
            if shape := as_matrix(parameter):
                own, total = gradients.own[span].view(shape), gradients.total[span].view(shape)
                self._matrices[bucket].append(_Matrix(own, total, torch.zeros_like(own), torch.empty_like(own)))
            else:
                self._vectors[bucket].append(span)
        self._every = [matrix for matrices in self._matrices for matrix in matrices]
        self._start_anew()

    def begin(self, shards: int, is_new_team: bool) -> None:
        super().begin(shards, is_new_team)
        if is_new_team:  # a newcomer does not have the last right factors
            self._start_anew()

    def start(self, bucket: int) -> dict[Piece, Values]:
        lefts = [torch.add(m.own, m.error, out=m.next_error) @ m.right for m in self._matrices[bucket]]
        parts = [*(left.numpy().ravel() for left in lefts), *(self._own[span] for span in self._vectors[bucket])]
        return {Piece(bucket, bucket % self._shards, _LEFT): np.concatenate(parts)}

    def room_for(self, piece: Piece) -> None:
        return None

    def conclude(self, piece: Piece, total: Values) -> Values:
        """Only the root orthonormalises, as machines that round differently could find quite different columns."""
        if piece.phase == _LEFT:
            for left in self._factors(piece, torch.from_numpy(total)):
                left.copy_(torch.linalg.qr(left).Q)
        return total

    def accept(self, piece: Piece, sent: Values, is_root: bool) -> dict[Piece, Values]:
        matrices, factors = self._matrices[piece.bucket], self._factors(piece, torch.tensor(sent))
        if piece.phase == _RIGHT:
            for matrix, right in zip(matrices, factors, strict=True):
                torch.mm(matrix.left, right.T, out=matrix.total)
                # A column of zeros, as after a step without a gradient, would never find a direction again.
                matrix.next_right = right.where(right.any(0), matrix.right)
            return {}
        at, rights = sum(left.numel() for left in factors), []
        for span in self._vectors[piece.bucket]:
            self._total[span] = sent[at : (at := at + span.stop - span.start)]
        for matrix, left in zip(matrices, factors, strict=True):
            matrix.left, right = left, (left.T @ matrix.next_error).T
            matrix.next_error.addmm_(left, right.T, alpha=-1)
            rights.append(right.numpy().ravel())
        return {piece._replace(phase=_RIGHT): np.concatenate(rights)} if rights else {}

    def commit(self) -> None:
        for matrix in self._every:
            matrix.error, matrix.next_error, matrix.right = matrix.next_error, matrix.error, matrix.next_right

    def _start_anew(self) -> None:
        generator = np.random.RandomState(0)  # the same numbers on every machine
        for matrix in self._every:
            matrix.right = torch.from_numpy(generator.standard_normal((matrix.own.shape[1], RANK))).to(matrix.own)

    def _factors(self, piece: Piece, flat: torch.Tensor) -> list[torch.Tensor]:
        sizes = [matrix.own.shape[piece.phase] * RANK for matrix in self._matrices[piece.bucket]]
        return [part.view(-1, RANK) for part in flat.split([*sizes, len(flat) - sum(sizes)])[:-1]]
