"""Federated training on the census data, one process a party: python benchmarks/federation.py PART...

features    a9a split 66 + 57 by each optimiser, beside scikit-learn's pooled fit
layouts     the other layouts against pooled
census      the raw columns split three ways, with shuffled ids that partly overlap
straggler   one party at a fifth of the speed, synchronous against asynchronous
scale       time and memory at one and ten times the rows
labels      labels recovered from the residuals, and AUC, at several --label-epsilon
trees       boosted trees by samples and by features, beside scikit-learn's pooled ones
private     AUC under --epsilon, and the cost of --secure-aggregation
"""

import base64
import json
import subprocess
import sys
import time
from statistics import median

import numpy as np
import pandas as pd
from federation_lab import (
    CENSUS,
    OXTEAM,
    a9a,
    adult,
    auc_curve,
    census,
    column_ranges,
    first_reached,
    scratch,
    shards,
    traced,
)
from sklearn.compose import make_column_transformer
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss, roc_auc_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

POOLED_FIT = """import sys
from sklearn.datasets import load_svmlight_file
from sklearn.linear_model import LogisticRegression
LogisticRegression(max_iter=1000).fit(*load_svmlight_file(sys.argv[1]))"""
POOLED_TREES = """import sys
import pandas as pd
from sklearn.ensemble import HistGradientBoostingClassifier
table, *new = (pd.read_csv(file).drop(columns="id") for file in sys.argv[1:])
kinds = {name: table[name].astype("category").dtype for name in table.select_dtypes(exclude="number")}
model = HistGradientBoostingClassifier(categorical_features="from_dtype", random_state=0)
model.fit(table.astype(kinds).drop(columns="income"), table.income)
for rows in new:
    print(model.predict_proba(rows.astype(kinds).drop(columns="income"))[:, 1].tolist())"""
HALVES = ["--columns", "a=1-66", "--columns", "b=67-123"]
OWNERS = {
    "bank": "age workclass fnlwgt gain loss income",
    "employer": "education education-num occupation hours",
    "registry": "marital relationship race sex country",
}


def timed(*command):
    began = time.perf_counter()
    printed = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    assert printed.returncode == 0, printed.stderr
    return time.perf_counter() - began, printed.stdout


def train(out, files, *flags, epsilon="off"):
    seconds, printed = timed(
        *OXTEAM, "run", *files, "--out", out, "--holdout", 0, "--label-epsilon", epsilon, "--json", *flags
    )
    return seconds, json.loads(printed)


def scores(out, files):
    timed(*OXTEAM, "predict", out, *files, "--out", out / "scores.csv")
    return pd.read_csv(out / "scores.csv", index_col="id")


def both(name):
    return [f"{party}={adult(name)}" for party in "ab"]


def quality(y, chances):
    return f"AUC {roc_auc_score(y, chances):.4f}, log loss {log_loss(y, chances):.4f}"


def least_objective(l1):
    x, y = a9a("a9a")
    options = {"solver": "saga", "l1_ratio": 0.5, "tol": 1e-5} if l1 else {"solver": "newton-cholesky", "tol": 1e-9}
    model = LogisticRegression(C=0.5 if l1 else 1, max_iter=300, random_state=0, **options).fit(
        x.toarray() if not l1 else x, y
    )
    penalty = np.square(model.coef_).sum() / 2 + l1 * np.abs(model.coef_).sum()
    return log_loss(y, model.predict_proba(x)) + penalty / len(y)


def features(folder):
    y, least = a9a("a9a.t")[1], {False: least_objective(False), True: least_objective(True)}
    methods = {name: ["--algorithm", name] for name in ("admm", "sgd", "prox")} | {"mlp": ["--model", "mlp"]}
    seconds, results = {name: [] for name in ["pooled", *methods]}, {}
    for repeat in range(3):
        seconds["pooled"].append(timed(sys.executable, "-c", POOLED_FIT, adult("a9a"))[0])
        for name, flags in methods.items():
            took, results[name] = train(folder / f"{name}{repeat}", both("a9a"), *HALVES, *flags)
            seconds[name].append(took)
    print(f"scikit-learn, pooled: {median(seconds['pooled']):.2f} s")
    for name, result in results.items():
        gap = "" if name == "mlp" else f", objective {result['objective'] - least[name == 'prox']:+.1e} from central"
        print(
            f"{name}: {quality(y, scores(folder / f'{name}2', both('a9a.t')).p_1)}{gap}, {result['rounds']} rounds, "
            f"{median(seconds[name]):.2f} s = {median(seconds[name]) / median(seconds['pooled']):.2f} x"
        )


def layouts(folder):
    y, least = a9a("a9a.t")[1], least_objective(False)
    for unlike in (False, True):
        files = [one["data"] for one in shards(folder, 4, unlike=unlike).values()]
        for name in ("admm", "sgd", "fedavg"):
            took, result = train(out := folder / f"{name}{unlike}", files, "--algorithm", name)
            found = quality(y, scores(out, [f"clinic0={adult('a9a.t')}"]).p_1)
            print(f"samples{', by age' * unlike}, {name}: {found}, {result['objective'] - least:+.1e}, {took:.1f} s")
    frames = [pd.DataFrame(x.toarray().astype(int)).assign(label=y) for x, y in map(a9a, ("a9a", "a9a.t"))]
    rows, left, right = np.arange(len(frames[0])), list(range(66)), list(range(66, 123))
    cuts = {
        "labels": {
            "a": (rows, left, rows % 2 == 0),
            "b": (rows, right, rows % 2 == 1),
        },
        "all three": {
            "a": (rows[::2], left, rows >= 0),
            "b": (rows[1::2], left, rows % 4 == 1),
            "c": (rows[:20_000], right, rows % 4 == 3),
            "d": (rows[15_000:], right, rows % 4 == 3),
        },
    }
    for layout, parties in cuts.items():
        for name, (kept, columns, labelled) in parties.items():
            own = frames[0][columns].assign(label=frames[0].label.where(labelled)).iloc[kept]
            own.to_csv(folder / f"{name}.csv", index_label="id")
            frames[1][columns].to_csv(folder / f"{name}.new", index_label="id")
        took, result = train(out := folder / layout, [folder / f"{name}.csv" for name in parties])
        found = scores(out, [folder / f"{name}.new" for name in ("ab" if layout == "labels" else "ac")])
        print(f"{layout}: {quality(y, found.p_1)}, {took:.1f} s, of which matching {result['seconds']['matching']:.1f}")


def census_files(folder, frame, suffix, kept=0.85):
    held = {name: frame.sample(frac=kept, random_state=at) for at, name in enumerate(OWNERS)}
    for name, rows in held.items():
        rows[["id", *OWNERS[name].split()]].to_csv(folder / f"{name}.{suffix}", index=False)
    return [folder / f"{name}.{suffix}" for name in OWNERS], held


def pooled_census(training, test):
    numeric = list(training[CENSUS.split()].select_dtypes("number"))
    text = [name for name in CENSUS.split() if name not in numeric]
    prepare = make_column_transformer((StandardScaler(), numeric), (OneHotEncoder(handle_unknown="ignore"), text))
    model = make_pipeline(prepare, LogisticRegression(max_iter=1000)).fit(training, training.income)
    return model.predict_proba(test)[:, 1]


def census_split(folder):
    training, test = census("adult.data"), census("adult.test")
    (files, _), (new, _) = census_files(folder, training, "csv"), census_files(folder, test, "new", 1)
    print(f"pooled, every row whole: {quality(test.income, pooled_census(training, test))}")
    for at, flags in enumerate([[], ["--complete-rows"], ["--model", "mlp"]]):
        took, result = train(folder / str(at), files, "--label-column", "income", *flags)
        found = quality(test.income, scores(folder / str(at), new).loc[test.id, "p_>50K"])
        matched = [one["rows"] for one in result["matches"]]
        print(f"{' '.join(flags) or 'defaults'}: {found}, {took:.1f} s, {result['seconds']}, matched {matched}")


def straggler(folder):
    (folder / "thrice").write_text(adult("a9a").read_text() * 3)
    by_features = column_ranges(folder / "thrice", "1-40", "41-82", "83-123")
    cases = {
        "samples, admm": (shards(folder, 4), "clinic3", {"algorithm": "admm", "rounds": 12}),
        "samples, sgd": (shards(folder, 4), "clinic3", {"algorithm": "sgd", "rounds": 12}),
        "features, sgd, the third slow": (by_features, "from83", {"algorithm": "sgd", "rounds": 12}),
        "features, sgd, the second slow": (by_features, "from41", {"algorithm": "sgd", "rounds": 12}),
    }
    for case, (parties, slow, settings) in cases.items():
        seconds = {0: [], 4: []}
        for seed in range(3):
            for staleness, found in seconds.items():
                _, traces = traced(
                    folder / f"{case}{seed}{staleness}", parties, slow, staleness=staleness, seed=seed, **settings
                )
                reached = first_reached(auc_curve(parties, traces), 0.901) or np.inf
                found.append(reached - min(trace[0][0] for trace in traces.values()))
        print(f"{case}: to AUC 0.901 in {median(seconds[0]):.3f} s in step, {median(seconds[4]):.3f} s asynchronously")


def scale(folder):
    measure = "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True)\n"
    measure += "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss // 1024)"
    sample = census("adult.data").head(10_000)
    for times in (1, 3, 10):
        (folder / "rows").write_text(adult("a9a").read_text() * times)
        frame = pd.concat([sample.assign(id=sample.id + f"-{copy}") for copy in range(times)])
        cases = {
            f"a9a, {32_561 * times:,} rows": [f"a={folder / 'rows'}", f"b={folder / 'rows'}", *HALVES],
            f"census, {len(frame):,} rows": [*census_files(folder, frame, "csv")[0], "--label-column", "income"],
        }
        for case, words in cases.items():
            flags = ["--out", folder / case, "--label-epsilon", "off", "--json"]
            took, printed = timed(sys.executable, "-c", measure, *OXTEAM, "run", *words, *flags)
            result, peak = map(json.loads, printed.splitlines())
            print(f"{case}: {took:.1f} s, {result['seconds']}, {result['rounds']} rounds, largest process {peak} MB")


def labels(folder):
    y, test = a9a("a9a")[1], a9a("a9a.t")[1]
    print(f"guessing the commoner class recovers {1 - y.mean():.3f}")
    for epsilon in ("off", 4, 2, 1, 0.5):
        train(out := folder / str(epsilon), both("a9a"), *HALVES, "--log", epsilon=epsilon)
        sent = map(json.loads, (out / "parties/a/sent.jsonl").read_text().splitlines())
        arrays = [array for entry in sent if entry["kind"] == "judge" for array in entry["arrays"].values()]
        residuals = np.frombuffer(base64.b64decode(arrays[0]["base64"]), np.float32)
        found = quality(test, scores(out, both("a9a.t")).p_1)
        print(
            f"epsilon {epsilon}: the first residuals' signs give {np.mean((residuals < 0) == y):.3f} of labels; {found}"
        )


def trees(folder):
    training, test = census("adult.data"), census("adult.test")
    training.to_csv(folder / "pooled.csv", index=False)
    test.to_csv(folder / "new.csv", index=False)
    by_age = training.sort_values("age", kind="stable")
    for at, rows in enumerate(np.array_split(np.arange(len(by_age)), 4)):
        by_age.iloc[rows].to_csv(folder / f"site{at}.csv", index=False)
    (folder / "new").mkdir()
    for at, (name, columns) in enumerate(OWNERS.items()):
        training.sample(frac=1, random_state=at)[["id", *columns.split()]].to_csv(folder / f"{name}.csv", index=False)
        test[["id", *columns.split()]].to_csv(folder / "new" / f"{name}.csv", index=False)
    sites, parties = sorted(folder.glob("site*")), [folder / f"{name}.csv" for name in OWNERS]
    cases = {
        "by samples": (sites, [folder / "new.csv"], []),
        "by samples, secure": (sites, [folder / "new.csv"], ["--secure-aggregation"]),
        "by features": (parties, [folder / "new" / party.name for party in parties], []),
    }
    seconds, results = {name: [] for name in ["pooled", *cases]}, {}
    for repeat in range(3):
        seconds["pooled"].append(timed(sys.executable, "-c", POOLED_TREES, folder / "pooled.csv")[0])
        for name, (files, _, flags) in cases.items():
            took, results[name] = train(
                folder / f"{name}{repeat}", files, "--label-column", "income", "--model", "trees", *flags
            )
            seconds[name].append(took)
    pooled = timed(sys.executable, "-c", POOLED_TREES, folder / "pooled.csv", folder / "new.csv")[1]
    print(f"scikit-learn, pooled: {quality(test.income, json.loads(pooled))}, {median(seconds['pooled']):.1f} s")
    for name, (_, new, _) in cases.items():
        chances, moved = scores(folder / f"{name}2", new)["p_>50K"][test.id], results[name]["bytes"].values()
        print(
            f"{name}: {quality(test.income, chances)}, {median(seconds[name]):.1f} s = "
            f"{median(seconds[name]) / median(seconds['pooled']):.1f} x, "
            f"{sum(sum(one.values()) for one in moved) / 1e6:.0f} MB"
        )


def private(folder):
    training, test = census("adult.data"), census("adult.test")
    for at in range(4):
        training.iloc[at::4].to_csv(folder / f"clinic{at}.csv", index=False)
    test.to_csv(folder / "new.csv", index=False)
    cases = [["--staleness", 0], ["--secure-aggregation"], *(["--epsilon", epsilon] for epsilon in (8, 2, 0.5))]
    for at, flags in enumerate(cases):
        took, result = train(folder / str(at), sorted(folder.glob("clinic*")), "--label-column", "income", *flags)
        found = quality(test.income, scores(folder / str(at), [folder / "new.csv"])["p_>50K"])
        print(
            f"{flags}: {found}, {took:.1f} s, {1000 * result['seconds']['training'] / result['rounds']:.0f} ms a round"
        )


if __name__ == "__main__":
    parts = {
        one.__name__.removesuffix("_split"): one
        for one in (features, layouts, census_split, straggler, scale, labels, trees, private)
    }
    for part in sys.argv[1:] or parts:
        with scratch() as place:
            parts[part](place)
