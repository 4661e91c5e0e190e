"""Linear sub-models: a party's blocks side by side, fitted for each task apart."""

from collections.abc import Mapping

import numpy as np
from scipy import sparse

from oxteam.federate.layout import by_consensus, param_name
from oxteam.federate.learn import svrg
from oxteam.federate.learn.curvature import squares
from oxteam.federate.learn.newton import Newton
from oxteam.federate.learn.problem import Examples, FitConfig, Loss, Matrix, Penalty, soft_threshold
from oxteam.federate.net.wire import Array, Arrays

# Consensus ADMM's rho, as a fraction of a weight's typical curvature. It converges fastest between the least and the
# greatest curvature. One-hot inputs (small mean square) are collinear, which makes the least very small.
_RHO_RARE, _RHO_DENSE = 0.05, 0.4


class LinearLearner:
    """A party's part of the model. Shared parameters travel flat, and begin at zero."""

    def __init__(self, widths: Mapping[str, int], config: FitConfig, examples: Mapping[int, Examples]) -> None:
        """`widths` are the blocks' numbers of inputs."""
        self._config, self._examples = config, examples
        self._consensus = by_consensus(config.algorithm)
        self._task_of = {param_name(block, at, True): at for block in widths for at in range(len(config.tasks))}
        self._weights = {
            param_name(block, at, True): np.zeros((width, task.width))
            for block, width in widths.items()
            for at, task in enumerate(config.tasks)
        }
        self._shared = {param: self._weights[param] for param in config.shares}  # as the coordinator last sent them
        self._estimates: Arrays = {}  # consensus ADMM's local weights plus duals
        self._curvature: Arrays = {}  # each shared weight's typical curvature
        self._rho: Arrays = {}
        self._solvers: dict[int, Newton | svrg.Svrg] = {}

    def sizes(self) -> dict[str, int]:
        return {param: values.size for param, values in self._shared.items()}

    def initial_values(self) -> Arrays:
        return {}

    def sums_of_squares(self, least: int) -> Arrays:
        """Each shared input's sum of squares here. The totals over all parties give a weight's curvature, and rho.

        An input that fewer than `least` rows have gets a constant, which serves as well.
        """
        found = {param: np.zeros(len(values)) for param, values in self._shared.items()}
        for task, examples in self._examples.items():
            for block, inputs in examples.inputs.items():
                if (param := param_name(block, task, True)) in found:
                    served = examples.served[block].astype(float)
                    found[param] = np.where((inputs != 0).T @ served < least, least - 1, squares(inputs).T @ served)
        return found

    def begin(self, given: Arrays) -> None:
        """Take what the parties agreed on before the first round: the totals of `sums_of_squares`."""
        for param in self._shared:
            task = self._task_of[param]
            mean_square = given[param][:, None] / self._config.totals[task] + 1e-12
            self._curvature[param] = (0.12 if self._config.tasks[task].classes else 1) * mean_square
            share = np.where(mean_square > 0.95, _RHO_DENSE, _RHO_RARE)
            share[-1] = _RHO_RARE if mean_square.min() < 0.5 else _RHO_DENSE  # the intercept is collinear with them
            self._rho[param] = share * self._curvature[param] + self._config.l2[task]

    def set_shared(self, shared: Arrays) -> None:
        for param, values in shared.items():
            values = values.reshape(self._shared[param].shape).astype(np.float64)
            if self._consensus:  # the penalty is applied once, to the mean, so that all parties get the same zeros
                ridge, lasso = self._strengths(param)
                values = soft_threshold(values * self._rho[param], lasso) / (self._rho[param] + ridge)
            self._shared[param] = self._weights[param] = values

    def local_step(self, losses: Mapping[int, Loss], round_number: int, rounds: int) -> Arrays:
        """One step of local training. Returns this party's contribution to each shared parameter."""
        for task, loss in losses.items():
            params = [param_name(block, task, True) for block in self._examples[task].inputs]
            rows = [self._penalty_rows(param, round_number) for param in params]
            penalty = Penalty(*map(np.vstack, zip(*rows, strict=True)))
            start = np.vstack([self._weights[param] for param in params])
            reached = self._solver(task).local_step(start, loss, penalty)
            cuts = np.cumsum([len(self._weights[param]) for param in params])[:-1]
            self._weights |= zip(params, np.split(reached, cuts), strict=True)
        updates = {param: self._weights[param] - shared for param, shared in self._shared.items()}
        if self._consensus:
            updates = self._estimates = {param: self._estimate(param) + update for param, update in updates.items()}
        return {param: update.ravel() for param, update in updates.items()}

    def curvatures(self) -> Arrays:
        """The loss's curvature along each shared weight, up to a factor."""
        shared = self._shared
        return {param: np.broadcast_to(one, shared[param].shape).ravel() for param, one in self._curvature.items()}

    def fit(self, losses: Mapping[int, Loss], rounds: int) -> None:
        """Fit to convergence, for a party that trains alone."""
        for task in losses:
            self._solvers[task] = Newton(_side_by_side(self._examples[task]), self._config.totals[task], 50, 1e-6)
        self.local_step(losses, 0, rounds)

    def outputs(self, task: int, examples: Examples) -> Arrays:
        return {
            block: (inputs @ self._weights[param_name(block, task, True)]) * examples.served[block][:, None]
            for block, inputs in examples.inputs.items()
        }

    def penalty(self) -> float:
        total = 0.0
        for param, weights in (self._weights | self._shared).items():
            ridge, lasso = self._strengths(param)
            total += self._config.shares.get(param, 1) * Penalty(ridge, np.zeros(1), lasso).value(weights)
        return total

    def state(self) -> Arrays:
        """With the shared parameters as `set_shared` last set them."""
        return self._weights | self._shared | {f"dual/{param}": estimate for param, estimate in self._estimates.items()}

    def load(self, state: Arrays) -> None:
        self._weights = {param: state[param].reshape(values.shape) for param, values in self._weights.items()}
        self._shared = {param: self._weights[param] for param in self._shared}
        self._estimates = {param: state[f"dual/{param}"] for param in self._shared if f"dual/{param}" in state}

    def _strengths(self, param: str) -> tuple[Array, Array]:
        """The L2 and L1 strengths for each input. The last is the intercept, which is not penalised."""
        penalised = np.append(np.ones(len(self._weights[param]) - 1), 0)[:, None]
        return penalised * self._config.l2[self._task_of[param]], penalised * self._config.l1[self._task_of[param]]

    def _estimate(self, param: str) -> Array:
        return self._estimates.get(param, self._shared[param])

    def _penalty_rows(self, param: str, round_number: int) -> tuple[Array, Array, Array]:
        """This parameter's rows of the local step's `Penalty`: ridge, pull and lasso."""
        ridge, lasso = self._strengths(param)
        if param not in self._shared:
            return ridge, np.zeros_like(self._weights[param]), lasso
        share = self._config.shares[param] or 1
        if self._consensus:
            strength = share * self._rho[param]
            return strength, strength * (2 * self._shared[param] - self._estimate(param)), 0 * lasso
        # The pull towards the shared weights grows each round, which acts as a falling learning rate.
        strength = share * self._config.proximal * (1 + round_number) ** 1.75 * self._curvature[param]
        return share * ridge + strength, strength * self._shared[param], lasso

    def _solver(self, task: int) -> Newton | svrg.Svrg:
        if task not in self._solvers:
            examples, config = self._examples[task], self._config
            if config.algorithm == "admm":
                self._solvers[task] = Newton(_side_by_side(examples), config.totals[task])
            else:
                batches = examples.batches(max(svrg.SMALLEST_BATCH, -(-len(examples.rows) // svrg.STEPS)), config.seed)
                self._solvers[task] = svrg.Svrg(_side_by_side(examples), config.totals[task], batches, config.seed)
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
