"""Small tables, federations whose parties are threads on real sockets, and central references."""

import base64
import csv
import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np

from oxteam import federate, storage
from oxteam.federate.party.participant import Participant

HERE = {"listen": "127.0.0.1:0", "progress": False}


def people(rows=600, kind="two", seed=0):
    """Six correlated numeric columns, of which x2 and x5 do not matter, and a label y."""
    random = np.random.default_rng(seed)
    x = random.normal(size=(rows, 6)) + 0.6 * random.normal(size=(rows, 1))
    score = x @ [1.0, -0.8, 0, 1.2, -0.7, 0] + 0.4
    y = {
        "two": (score + random.logistic(size=rows) > 0).astype(int),
        "many": (np.column_stack([score, x[:, 1] - x[:, 3], 0 * score]) + random.gumbel(size=(rows, 3))).argmax(axis=1),
        "number": 50 + 10 * (score + random.normal(size=rows)),
    }[kind]
    columns = {f"x{at}": x[:, at] * 10.0**at + at for at in range(6)}
    return {"id": np.array([f"p{row}" for row in range(rows)]), **columns, "y": y}


def cut(table, columns, rows=slice(None)):
    return {name: np.asarray(table[name])[rows] for name in ["id", *columns.split()]}


def by_features(table):
    shuffled = np.random.default_rng(1).permutation(len(table["id"]))
    return {"bank": cut(table, "x0 x1 x2 y"), "shop": cut(table, "x3 x4 x5", shuffled)}


def by_samples(table, parties=3):
    """Sorted by a column, so that the parties' rows are unlike."""
    shards = np.array_split(np.argsort(table["x0"]), parties)
    return {f"clinic{at}": cut(table, " ".join(list(table)[1:]), rows) for at, rows in enumerate(shards)}


def train(data, out, **settings):
    return federate.run(data, out=out, **{"label_column": "y", "label_epsilon": "off", "progress": False} | settings)


def score(run, data, **choices):
    federate.predict(run, data, out=run / "scores.csv", progress=False, **choices)
    return read_csv(run / "scores.csv")


def read_csv(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def write_csv(path, table, encoding="utf-8", **dialect):
    with path.open("w", newline="", encoding=encoding) as file:
        csv.writer(file, **dialect).writerows([list(table), *zip(*table.values(), strict=True)])
    return path


def weights_of(run, party):
    state = storage.read_tensors(run / "parties" / party / "model.safetensors", 1, "numpy")[0]
    return {name: values for name, values in state.items() if name.startswith("block")}


def sent_by(run, party):
    return [json.loads(line) for line in (run / "parties" / party / "sent.jsonl").read_text().splitlines()]


def array_of(entry):
    return np.frombuffer(base64.b64decode(entry["base64"]), entry["dtype"]).reshape(entry["shape"])


def standardised(table, columns="x0 x1 x2 x3 x4 x5"):
    x = np.column_stack([table[name] for name in columns.split()])
    return (x - x.mean(axis=0)) / x.std(axis=0)


def central_objective(x, y, l1=0.0, l2=None):
    """The least mean loss + l1 |w| + l2/2 |w|^2, and the weights there, by scikit-learn."""
    from sklearn.linear_model import ElasticNet, LogisticRegression, Ridge
    from sklearn.metrics import log_loss

    l2 = 1 / len(y) if l2 is None else l2
    if y.dtype.kind == "f":
        model = (ElasticNet(l1 + l2, l1_ratio=l1 / (l1 + l2), tol=1e-10) if l1 else Ridge(l2 * len(y))).fit(x, y)
        loss, unit = np.mean((model.predict(x) - y) ** 2) / 2, y.var()
    else:
        options = {"l1_ratio": l1 / (l1 + l2), "solver": "saga" if l1 else "newton-cg", "max_iter": 5000}
        if l1 and LogisticRegression().get_params().get("penalty") == "l2":  # before 1.8, l1_ratio alone is ignored
            options["penalty"] = "elasticnet"
        model = LogisticRegression(C=1 / (len(y) * (l1 + l2)), tol=1e-8, **options).fit(x, y)
        loss, unit = log_loss(y, model.predict_proba(x)), 1
    return (loss + l1 * np.abs(model.coef_).sum() + l2 / 2 * np.square(model.coef_).sum()) / unit, model


@contextmanager
def serving(out, parties, **settings):
    """A coordinator at work in a thread, and a function that starts a party in another. Both give futures."""
    options = HERE | {"label_column": "y", "timeout": 60} | settings
    with ThreadPoolExecutor(12) as pool, federate.serve(list(parties), out=out, **options) as coordinator:

        def join(name, data, **choices):
            party = (
                data
                if isinstance(data, federate.Party | federate.OwnModel)
                else federate.Party(data, label_epsilon="off")
            )
            choices = {"approve": True, "run": out / "parties" / name, "timeout": 0, "progress": False} | choices
            return pool.submit(federate.join, coordinator.invites[name], party, **choices)

        coordinator.outcome, coordinator.join = pool.submit(coordinator.wait), join
        yield coordinator


def at_step(monkeypatch, name, number, action):
    """Call `action(reply)` once, in place of sending that party's reply to that step. It may return another."""
    step, seen = Participant._step, []

    def interfering(participant, request):
        reply = step(participant, request)
        if participant._terms.name == name:
            seen.append(request)
            return action(reply) if len(seen) == number else reply
        return reply

    monkeypatch.setattr(Participant, "_step", interfering)


class PowerCut(Exception):
    pass


def cut_power(_):
    raise PowerCut
