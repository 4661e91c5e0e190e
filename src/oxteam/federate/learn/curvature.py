"""What both linear solvers need to know of the Hessian X' diag(h) X."""

from collections.abc import Callable

import numpy as np
from scipy import sparse

from oxteam.federate.learn.problem import Matrix
from oxteam.federate.net.wire import Array

_CHUNK = 2048  # rows; small enough to stay in the cache


def squares(inputs: Matrix) -> Matrix:
    return inputs.power(2) if sparse.issparse(inputs) else np.square(inputs)


def gram(inputs: Matrix, weights: Array) -> Array:
    """X' diag(weights) X, in single precision: it only steers a line search."""
    rows, columns = inputs.shape
    if sparse.issparse(inputs) and inputs.nnz < 0.03 * rows * columns:
        return np.asarray((inputs.T @ inputs.multiply(weights[:, None])).toarray())
    total, roots = np.zeros((columns, columns)), np.sqrt(weights).astype(np.float32)
    for at in range(0, rows, _CHUNK):
        chunk = inputs[at : at + _CHUNK].astype(np.float32)
        chunk = chunk.toarray() if sparse.issparse(chunk) else chunk
        chunk *= roots[at : at + _CHUNK, None]
        total += chunk.T @ chunk
    return total


def largest_eigenvalue(
    hessian_product: Callable[[Array], Array], diagonal: Array, start: Array | None
) -> tuple[Array, Array]:
    """For each output, the largest eigenvalue of the Hessian over its `diagonal`, and a vector to start from next."""
    root = np.sqrt(diagonal)
    vector = 1 + np.random.default_rng(0).standard_normal(diagonal.shape) if start is None else start
    for _ in range(12 if start is None else 2):
        vector = hessian_product(vector / np.maximum(np.linalg.norm(vector, axis=0), 1e-30) / root) / root
    return np.maximum(1, 1.05 * np.linalg.norm(vector, axis=0)), vector
