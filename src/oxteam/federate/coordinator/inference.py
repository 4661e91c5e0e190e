"""After training without a penalty, in a split by samples: the exact fit, from which standard errors follow."""

from functools import partial

import numpy as np

from oxteam.errors import some
from oxteam.federate.coordinator.aggregation import add_up
from oxteam.federate.coordinator.plan import FederationPlan
from oxteam.federate.job import FederationJob
from oxteam.federate.learn import likelihood
from oxteam.federate.net import printable
from oxteam.federate.net.server import FederationServer, validating
from oxteam.federate.net.wire import Array, Arrays, Message


def exact_fits(
    server: FederationServer, job: FederationJob, plan: FederationPlan, shared: Arrays
) -> tuple[Arrays, str]:
    """By parameter, what `likelihood.maximise` gives; and why there are no standard errors, if there are none."""
    if plan.linked:
        return {}, "in a split by features they need products of different parties' columns, which nobody may see"
    if job.l2 != 0 or any(job.strengths(1, 1)) or job.epsilon:
        return {}, "the weights are penalised or noisy. For them, give --l2 0, and no --l1 or --epsilon"
    if len(plan.blocks) > 1 or not plan.method.convex:
        return {}, "they need a linear model, and the same columns at every party"
    if absent := [name for name in job.parties if name not in server.connections]:
        return {}, f"{some(absent)} was absent at the end"
    if any(param.size > likelihood.MOST_WEIGHTS for param in plan.params.values()):
        return {}, f"the model has over {likelihood.MOST_WEIGHTS:,} weights"
    for name, reply in server.gather_all(dict.fromkeys(job.parties, Message("may_derive"))).items():
        with validating(name):
            if objection := reply.get("objection", str):
                return {}, f"{name} {printable(objection[:500])}"

    def summed(param: str, weights: Array) -> Array:
        request, size = Message("derivatives", {"param": param}, {"weights": weights}), len(weights)
        holders = {param: list(plan.params[param].shares)}
        return add_up(server, request, holders, {param: 1 + size + size**2}, job.secure_aggregation)[param]

    fits = {param: likelihood.maximise(partial(summed, param), np.array(shared[param])) for param in plan.params}
    if any(fit is None for fit in fits.values()):
        return {}, likelihood.SEPARATED
    return fits, ""
