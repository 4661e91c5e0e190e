"""Two film services with different catalogues learn about the users they share. Ratings and film factors stay home.

python examples/federated/recommend.py DATA/ml-latest-small
"""

import math
import tempfile

import numpy as np
import pandas as pd
import torch
from comparing import arguments, compare, fit, grid
from torch import nn
from torch.utils.data import TensorDataset

from oxteam import federate

FEW = 10  # training ratings of comedies
RATE, MOMENTUM, BIAS_DECAY, LENIENCY_DECAY, UNWATCHED = 0.001, 0.9, 4, 15, 0.2
TASTE, HABIT = 8, 16  # a user or a film is a bias, factors for ratings, and factors for watching at all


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
    def __init__(self, service, everyone, services, taste_decay, habit_decay):
        """`everyone` is all users' first factors. Pooled, it is one parameter of both services' modules."""
        super().__init__()
        pooled, rows = isinstance(everyone, nn.Parameter), torch.tensor(service.users)
        self.users, self.rows = (everyone, rows) if pooled else (nn.Parameter(everyone[rows]), slice(None))
        self.films = nn.Parameter(first_factors(len(service.films)))
        self.leniency = nn.Parameter(torch.zeros(len(service.users)))  # towards this catalogue
        self.mean, self.user_share = service.mean, 1 / services
        self.decay = torch.tensor([BIAS_DECAY] + [taste_decay] * TASTE + [habit_decay] * HABIT)

    def predict(self, user, film):
        """The ratings, and how likely the films are to be watched."""
        users, films = self.users[self.rows].index_select(0, user), self.films.index_select(0, film)
        tastes, habits = (users * films)[:, 1:].split([TASTE, HABIT], 1)
        return self.mean + self.leniency[user] + users[:, 0] + films[:, 0] + tastes.sum(1), habits.sum(1)

    def forward(self, batch):
        """Squared errors: of the ratings, of watching against 1, and of every user and film against 0 (as in iALS)."""
        users, (ratings, watching) = self.users[self.rows], self.predict(*batch[:2])
        every_pair = math.prod(one[:, -HABIT:].T @ one[:, -HABIT:] for one in (users, self.films)).sum()
        errors = (ratings - batch[2]).square().sum() + (watching - 1).square().sum() + UNWATCHED * every_pair
        sizes = self.user_share * users.square().sum(0) + self.films.square().sum(0)
        return (errors + sizes @ self.decay + LENIENCY_DECAY * self.leniency.square().sum()) / 2


def first_factors(rows):
    return 0.05 * torch.randn(rows, 1 + TASTE + HABIT)


@torch.no_grad()
def figures(module, service, held_out):
    users, (user, film, rating) = module.users[module.rows], held_out.tensors
    errors = (module.predict(user, film)[0].clamp(0.5, 5) - rating).square()
    scores = users[:, -HABIT:] @ module.films[:, -HABIT:].T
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
    rounds = 60 if options.quick else 400

    def method(train):
        def run(seed, **decays):
            torch.manual_seed(seed)
            target = Service(ratings[comedy & ~drama], seed, [0.6, 0.15, 0.25])
            source = Service(ratings[drama & ~comedy], seed, [1, 0, 0])
            module = train({"comedies": target, "dramas": source}, first_factors(ratings.userId.max() + 1), decays)
            return figures(module, target, target.validation), figures(module, target, target.test)

        return run

    def centrally(services, everyone, decays):
        users = nn.Parameter(everyone)
        modules = nn.ModuleList(Factors(one, users, len(services), **decays) for one in services.values())

        def loss():
            return sum(module(one.train.tensors) for module, one in zip(modules, services.values(), strict=True))

        return fit(modules, torch.optim.SGD(modules.parameters(), RATE, MOMENTUM), loss, rounds)[0]

    def alone(services, *settings):
        return centrally({"comedies": services["comedies"]}, *settings)

    def joint(services, everyone, decays):
        parties = {}
        for name, service in services.items():
            module = Factors(service, everyone, len(services), **decays)
            # The federation weights each service's update by its share of the ratings, whereas pooling adds the
            # updates. Dividing the users' learning rate by that share makes the two alike.
            share = len(service.train) / sum(len(one.train) for one in services.values())
            groups = [{"params": module.users, "lr": RATE / share}, {"params": [module.films, module.leniency]}]
            parties[name] = federate.OwnModel(
                module,
                service.train,
                step=lambda module, batch: module(batch),
                optimizer=torch.optim.SGD(groups, RATE, MOMENTUM),
                personal=["films", "leniency"],
                ids=service.users,
                by_id="users",
                batch_size=len(service.train),
            )
        with tempfile.TemporaryDirectory() as out:
            federate.run(parties, out=out, rounds=rounds, proximal=0, progress=False)
        return parties["comedies"].module

    methods = {"alone": method(alone), "joint": method(joint), "pooled": method(centrally)}
    settings = grid(taste_decay=[8.0, 12.0, 18.0], habit_decay=[2.0, 4.0, 8.0])
    settings = settings[:1] if options.quick else settings
    compare(methods, settings, lambda found: found["NDCG@10, all users"] - found["RMSE, all users"], options.seeds)


if __name__ == "__main__":
    torch.set_num_threads(1)
    main(arguments(__doc__).parse_args())
