"""Linear sub-models: a party's blocks side by side, fitted for each task apart."""

from collections.abc import Mapping

import numpy as np
from scipy import sparse

from oxteam.federate.layout import by_consensus, piece_name
from oxteam.federate.learn import svrg
from oxteam.federate.learn.curvature import squares
from oxteam.federate.learn.newton import Newton
from oxteam.federate.learn.problem import Course, Examples, Loss, Matrix, Penalty, shrink
from oxteam.federate.net.wire import Array, Arrays

# Consensus ADMM's rho, as a share of a weight's typical curvature. It should lie between the flattest and the steepest
# direction's, and one-hot inputs, whose mean square is small, can stand in for each other, which makes some very flat.
_RHO_RARE, _RHO_DENSE = 0.05, 0.4


class Linear:
    def __init__(self, widths: Mapping[str, int], course: Course, examples: Mapping[int, Examples]) -> None:
        """`widths` are the blocks' numbers of inputs."""
        self._course, self._examples = course, examples
        self._consensus = by_consensus(course.algorithm)
        self._task_of = {piece_name(block, at, True): at for block in widths for at in range(len(course.tasks))}
        self._weights = {
            piece_name(block, at, True): np.zeros((width, task.width))
            for block, width in widths.items()
            for at, task in enumerate(course.tasks)
        }
        self._agreed = {piece: self._weights[piece] for piece in course.shares}
        self._views: Arrays = {}  # consensus ADMM's local weights plus duals
        self._stiffness: Arrays = {}  # each shared weight's typical curvature
        self._rho: Arrays = {}
        self._solvers: dict[int, Newton | svrg.Svrg] = {}

    def sizes(self) -> dict[str, int]:
        return {piece: values.size for piece, values in self._agreed.items()}

    def origins(self) -> Arrays:
        return {}

    def energies(self) -> Arrays:
        """Each shared input's sum of squares here. Their totals set how firmly each weight is held to the others'."""
        found = {piece: np.zeros(len(values)) for piece, values in self._agreed.items()}
        for task, examples in self._examples.items():
            for block, inputs in examples.inputs.items():
                if (piece := piece_name(block, task, True)) in found:
                    found[piece] = squares(inputs).T @ examples.served[block].astype(float)
        return found

    def begin(self, given: Arrays) -> None:
        for piece in self._agreed:
            task = self._task_of[piece]
            energy = given[piece][:, None] / self._course.totals[task] + 1e-12
            self._stiffness[piece] = (0.12 if self._course.tasks[task].classes else 1) * energy
            share = np.where(energy > 0.95, _RHO_DENSE, _RHO_RARE)
            share[-1] = _RHO_RARE if energy.min() < 0.5 else _RHO_DENSE  # the intercept can stand in for them too
            self._rho[piece] = share * self._stiffness[piece] + self._course.l2[task]

    def adopt(self, shared: Arrays) -> None:
        for piece, values in shared.items():
            values = values.reshape(self._agreed[piece].shape).astype(np.float64)
            if self._consensus:  # the penalty is applied once, to the mean, so that all parties get the same zeros
                ridge, lasso = self._strengths(piece)
                values = shrink(values * self._rho[piece], lasso) / (self._rho[piece] + ridge)
            self._agreed[piece] = self._weights[piece] = values

    def improve(self, losses: Mapping[int, Loss], turn: int, rounds: int) -> Arrays:
        for task, loss in losses.items():
            pieces = [piece_name(block, task, True) for block in self._examples[task].inputs]
            penalty = Penalty(*map(np.vstack, zip(*(self._terms(piece, turn) for piece in pieces), strict=True)))
            reached = self._solver(task).improve(np.vstack([self._weights[piece] for piece in pieces]), loss, penalty)
            cuts = np.cumsum([len(self._weights[piece]) for piece in pieces])[:-1]
            self._weights |= zip(pieces, np.split(reached, cuts), strict=True)
        moves = {piece: self._weights[piece] - agreed for piece, agreed in self._agreed.items()}
        if self._consensus:
            moves = self._views = {piece: self._view(piece) + move for piece, move in moves.items()}
        return {piece: move.ravel() for piece, move in moves.items()}

    def bends(self) -> Arrays:
        return {
            piece: np.broadcast_to(one, self._agreed[piece].shape).ravel() for piece, one in self._stiffness.items()
        }

    def fit(self, losses: Mapping[int, Loss], rounds: int) -> None:
        """To the end, for a party on its own."""
        for task in losses:
            self._solvers[task] = Newton(_side_by_side(self._examples[task]), self._course.totals[task], 50, 1e-6)
        self.improve(losses, 0, rounds)

    def outputs(self, task: int, examples: Examples) -> Arrays:
        return {
            block: (inputs @ self._weights[piece_name(block, task, True)]) * examples.served[block][:, None]
            for block, inputs in examples.inputs.items()
        }

    def penalty(self) -> float:
        total = 0.0
        for piece, weights in (self._weights | self._agreed).items():
            ridge, lasso = self._strengths(piece)
            total += self._course.shares.get(piece, 1) * Penalty(ridge, np.zeros(1), lasso).value(weights)
        return total

    def state(self) -> Arrays:
        return self._weights | self._agreed | {f"dual/{piece}": view for piece, view in self._views.items()}

    def load(self, state: Arrays) -> None:
        self._weights = {piece: state[piece].reshape(values.shape) for piece, values in self._weights.items()}
        self._agreed = {piece: self._weights[piece] for piece in self._agreed}
        self._views = {piece: state[f"dual/{piece}"] for piece in self._agreed if f"dual/{piece}" in state}

    def _strengths(self, piece: str) -> tuple[Array, Array]:
        """L2's and L1's, for each input. The last is the intercept, which is free."""
        penalised = np.append(np.ones(len(self._weights[piece]) - 1), 0)[:, None]
        return penalised * self._course.l2[self._task_of[piece]], penalised * self._course.l1[self._task_of[piece]]

    def _view(self, piece: str) -> Array:
        return self._views.get(piece, self._agreed[piece])

    def _terms(self, piece: str, turn: int) -> tuple[Array, Array, Array]:
        """Its rows of the local step's `Penalty`."""
        ridge, lasso = self._strengths(piece)
        if piece not in self._agreed:
            return ridge, np.zeros_like(self._weights[piece]), lasso
        share = self._course.shares[piece] or 1
        if self._consensus:
            hold = share * self._rho[piece]
            return hold, hold * (2 * self._agreed[piece] - self._view(piece)), 0 * lasso
        hold = (
            share * self._course.proximal * (1 + turn) ** 1.75 * self._stiffness[piece]
        )  # grows, as a rate would fall
        return share * ridge + hold, hold * self._agreed[piece], lasso

    def _solver(self, task: int) -> Newton | svrg.Svrg:
        if task not in self._solvers:
            examples, course = self._examples[task], self._course
            if course.algorithm == "admm":
                self._solvers[task] = Newton(_side_by_side(examples), course.totals[task])
            else:
                batches = examples.batches(max(svrg.SMALLEST_BATCH, -(-len(examples.rows) // svrg.STEPS)), course.seed)
                self._solvers[task] = svrg.Svrg(_side_by_side(examples), course.totals[task], batches, course.seed)
        return self._solvers[task]


def _side_by_side(examples: Examples) -> Matrix:
    parts = [
        inputs if (served := examples.served[block]).all() else sparse.diags_array(served.astype(float)) @ inputs
        for block, inputs in examples.inputs.items()
    ]
    if len(parts) == 1:
        return parts[0]
    if any(map(sparse.issparse, parts)):
        return sparse.hstack([sparse.csr_array(part) for part in parts], format="csr")
    return np.hstack(parts)
