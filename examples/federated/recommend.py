"""Two film services with different catalogues learn about the users they share. Ratings and film factors stay home.

python examples/federated/recommend.py DATA/ml-latest-small
"""

import tempfile

import numpy as np
import pandas as pd
import torch
from comparing import arguments, batches, compare, fit, grid
from torch import nn
from torch.utils.data import TensorDataset

from oxteam import federate

FEW, BATCH, STEPS_A_ROUND = 10, 1024, 4  # FEW: training ratings of comedies
LENIENCY_DECAY = 15
TASTE, HABIT = 8, 16  # a user is a bias, factors for ratings, and factors for what they watch at all


class Service:
    """One catalogue's ratings. Only the target's are split into training, validation and test."""

    def __init__(self, ratings, seed, shares):
        users, self.users = pd.factorize(ratings.userId)
        films, self.films = pd.factorize(ratings.movieId)
        columns = [torch.tensor(one) for one in (users, films, ratings.rating.to_numpy(np.float32))]
        part = torch.tensor(np.random.default_rng(seed).choice(3, len(ratings), p=shares))
        self.train, self.validation, self.test = (
            TensorDataset(*(one[part == at] for one in columns)) for at in range(3)
        )
        self.mean = self.train.tensors[2].mean()


class Factors(nn.Module):
    def __init__(self, service, decay, services, users=None, rows=None):
        """Pooled, both services' modules have one table of `users`, in which their own are at `rows`."""
        super().__init__()
        self.users = table(len(service.users), 0) if users is None else users
        self.films = table(len(service.films), 1)
        self.leniency = nn.Parameter(torch.zeros(len(service.users)))  # towards this catalogue
        self.rows = torch.arange(len(service.users)) if rows is None else torch.tensor(rows)
        self.mean, self.decay, self.user_share = service.mean, torch.tensor([4.0] + [decay] * TASTE), 1 / services
        self.times = [torch.bincount(one) for one in service.train.tensors[:2]]

    def rating(self, who, users, films):
        return (
            self.mean
            + self.leniency[who]
            + users[:, 0]
            + films[:, 0]
            + (users[:, 1 : 1 + TASTE] * films[:, 1 : 1 + TASTE]).sum(1)
        )

    def forward(self, batch):
        """Squared error, plus BPR's loss for ranking a watched film over a random one."""
        users, films = self.users.index_select(0, self.rows[batch[0]]), self.films.index_select(0, batch[1])
        others = self.films.index_select(0, torch.randint(len(self.films), (len(films),)))[:, -HABIT - 1 :]
        lead = films[:, -HABIT - 1 :] - others
        ranking = -nn.functional.logsigmoid((users[:, -HABIT:] * lead[:, 1:]).sum(1) + lead[:, 0]).sum()
        # Each user and film is penalised once a pass, however many ratings it has.
        sizes = [
            (one[:, : 1 + TASTE].square() @ self.decay) / times[at]
            for one, times, at in zip((users, films), self.times, batch, strict=False)
        ]
        penalty = (
            self.user_share * sizes[0].sum()
            + sizes[1].sum()
            + 0.1 * (users[:, -HABIT:].square().sum() + films[:, -HABIT:].square().sum())
        )
        penalty += (LENIENCY_DECAY * self.leniency[batch[0]].square() / self.times[0][batch[0]]).sum()
        return ((self.rating(batch[0], users, films) - batch[2]).square().sum() + penalty) / 2 + 4 * ranking


def table(rows, extra):
    return nn.Parameter(0.05 * torch.randn(rows, 1 + TASTE + extra + HABIT))


@torch.no_grad()
def figures(module, service, held_out):
    users, (user, film, rating) = module.users[module.rows], held_out.tensors
    errors = (module.rating(user, users[user], module.films[film]).clamp(0.5, 5) - rating).square()
    scores = users[:, -HABIT:] @ module.films[:, -HABIT:].T + module.films[:, -HABIT - 1]
    scores[service.train.tensors[:2]] = -torch.inf
    watched = torch.zeros_like(scores).index_put_((user, film), torch.tensor(1.0))
    discounts, wanted = 1 / torch.log2(torch.arange(2, 12)), watched.sum(1).long()
    ndcg = watched.gather(1, scores.topk(10).indices) @ discounts / discounts.cumsum(0)[wanted.clamp(1, 10) - 1]
    few = torch.bincount(service.train.tensors[0], minlength=len(users)) <= FEW
    groups = {"all users": torch.ones_like(few), "users with few": few}
    found = {f"RMSE, {name}": errors[among[user]].mean().sqrt().item() for name, among in groups.items()}
    return found | {f"NDCG@10, {name}": ndcg[among & (wanted > 0)].mean().item() for name, among in groups.items()}


def main(options):
    ratings = pd.read_csv(options.data / "ratings.csv").merge(pd.read_csv(options.data / "movies.csv"))
    comedy, drama = (ratings.genres.str.contains(genre) for genre in ("Comedy", "Drama"))
    rounds = 3 if options.quick else 200

    def method(train):
        def run(seed, lr, decay):
            torch.manual_seed(seed)
            target, source = (
                Service(ratings[comedy & ~drama], seed, [0.6, 0.15, 0.25]),
                Service(ratings[drama & ~comedy], seed, [1, 0, 0]),
            )
            module = train({"comedies": target, "dramas": source}, seed, lr, decay)
            return figures(module, target, target.validation), figures(module, target, target.test)

        return run

    def centrally(services, seed, lr, decay):
        everyone = pd.Index(np.unique(np.concatenate([one.users for one in services.values()])))
        users = table(len(everyone), 0)
        modules = nn.ModuleList(
            Factors(one, decay, len(services), users, everyone.get_indexer(one.users)) for one in services.values()
        )
        sources = [batches(one.train, BATCH) for one in services.values()]

        def loss():
            return sum(module(next(source)) for module, source in zip(modules, sources, strict=True))

        return fit(modules, torch.optim.SGD(modules.parameters(), lr), loss, rounds * STEPS_A_ROUND)[0]

    def alone(services, *settings):
        return centrally({"comedies": services["comedies"]}, *settings)

    def joint(services, seed, lr, decay):
        parties = {}
        for name, service in services.items():
            module = Factors(service, decay, len(services))
            # Moves are averaged by each service's share of the ratings, where pooling adds them, so users move faster.
            share = len(service.train) / sum(len(one.train) for one in services.values())
            groups = [{"params": module.users, "lr": lr / share}, {"params": [module.films, module.leniency]}]
            parties[name] = federate.OwnModel(
                module,
                service.train,
                step=lambda module, batch: module(batch),
                optimizer=torch.optim.SGD(groups, lr),
                personal=["films", "leniency"],
                ids=service.users,
                by_id="users",
                batch_size=BATCH,
                steps=STEPS_A_ROUND,
            )
        with tempfile.TemporaryDirectory() as out:
            federate.run(parties, out=out, rounds=rounds, seed=seed, progress=False)
        return parties["comedies"].module

    methods = {"alone": method(alone), "joint": method(joint), "pooled": method(centrally)}
    settings = grid(lr=[0.01], decay=[10.0]) if options.quick else grid(lr=[0.007, 0.014], decay=[8.0, 14.0])
    compare(methods, settings, lambda found: found["NDCG@10, all users"] - found["RMSE, all users"], options.seeds)


if __name__ == "__main__":
    torch.set_num_threads(1)
    main(arguments(__doc__).parse_args())
