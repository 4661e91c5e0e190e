"""a9a split by samples among four parties, beside Flower: time and bytes to AUC 0.901.

    python -m venv flower && flower/bin/pip install flwr scikit-learn      # no simulation extra: that starts Ray
    python benchmarks/federation_flower.py flower/bin/python

Flower runs FedAvg on scikit-learn's logistic regression, through `start_server`, which needs no SuperLink, over
TLS. Its number of local iterations is tuned. Both clocks start at the parties' launch, with the server up.
"""

import os
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, suppress
from pathlib import Path
from statistics import median

import numpy as np
from federation_lab import ONE_THREAD, Meter, a9a, auc_curve, first_reached, scratch, shards, traced

TARGET, PARTIES, ROUNDS = 0.901, 4, 15
QUIET = {"FLWR_TELEMETRY_ENABLED": "0", "FLWR_DISABLE_UPDATE_CHECK": "1", "no_proxy": "*", "no_grpc_proxy": "127.0.0.1"}


def server(address, record, keys):
    import flwr

    seen, began = [], []
    strategy = flwr.server.strategy.FedAvg(
        fraction_evaluate=0,
        min_fit_clients=PARTIES,
        min_available_clients=PARTIES,
        initial_parameters=flwr.common.ndarrays_to_parameters([np.zeros(124, np.float32)]),
        evaluate_fn=lambda _, weights, config: seen.append([time.time(), *weights[0]]),
        fit_metrics_aggregation_fn=lambda reports: began.extend(one["began"] for _, one in reports) or {},
    )
    flwr.server.start_server(
        server_address=address,
        config=flwr.server.ServerConfig(ROUNDS),
        strategy=strategy,
        certificates=(both := Path(keys).read_bytes(), both, both),
    )
    np.savez(record, seen=seen, began=min(began))


def client(address, path, iterations, keys):
    import flwr
    from sklearn.datasets import load_svmlight_file
    from sklearn.linear_model import LogisticRegression

    x, y = load_svmlight_file(path, n_features=123)
    model = LogisticRegression(C=PARTIES, max_iter=int(iterations), warm_start=True)

    class Client(flwr.client.NumPyClient):
        def fit(self, parameters, config):
            began, weights = time.time(), parameters[0].astype(float)
            model.coef_, model.intercept_ = weights[None, :-1], weights[-1:]
            model.fit(x, y)
            return [np.append(model.coef_, model.intercept_).astype(np.float32)], len(y), {"began": began}

    flwr.client.start_client(
        server_address=address, client=Client().to_client(), root_certificates=Path(keys).read_bytes()
    )


def summary(reached, launched, began, meter):
    return (reached - launched, reached - began, meter.until(reached)) if reached else (np.inf,) * 3


def flower(python, folder, parties, iterations):
    from sklearn.metrics import roc_auc_score

    keys = folder / "keys.pem"
    signing = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=flower"
    signing += " -addext subjectAltName=IP:127.0.0.1"
    keys.write_bytes(
        subprocess.run(["openssl", *signing.split(), "-keyout", "-"], capture_output=True, check=True).stdout
    )
    environment = os.environ | ONE_THREAD | QUIET | {"FLWR_HOME": str(folder)}
    with Meter() as meter, ExitStack() as stack:

        def start(*words):
            command = [python, __file__, *map(str, words)]
            return stack.enter_context(subprocess.Popen(command, env=environment, stderr=subprocess.DEVNULL))

        serving = start("server", meter.back, folder / "record.npz", keys)
        while serving.poll() is None:
            with suppress(OSError), socket.create_connection(meter.back.split(":")):
                break
            time.sleep(0.05)
        launched = time.time()
        for party in parties.values():
            start("client", meter.front, party["data"], iterations, keys)
        serving.wait()
    (x, y), record = a9a("a9a.t"), np.load(folder / "record.npz")
    reached = first_reached(((row[0], roc_auc_score(y, x @ row[1:-1])) for row in record["seen"]), TARGET)
    return summary(reached, launched, record["began"], meter)


def ours(folder, parties, **settings):
    with Meter() as meter:
        launched = time.time()
        _, traces = traced(folder, parties, meter=meter, rounds=ROUNDS, **settings)
    reached = first_reached(auc_curve(parties, traces), TARGET)
    return summary(reached, launched, min(trace[0][0] for trace in traces.values()), meter)


def compare(python):
    found = {}
    for seed in range(3):
        with scratch() as folder:
            parties = shards(folder, PARTIES, seed)
            for algorithm in ("admm", "fedavg"):
                found.setdefault(f"oxteam, {algorithm}", []).append(
                    ours(folder / algorithm, parties, algorithm=algorithm)
                )
            for iterations in (10, 20, 50):
                found.setdefault(f"Flower, {iterations} iterations", []).append(
                    flower(python, folder, parties, iterations)
                )
    for name, runs in found.items():
        whole, training, size = map(median, zip(*runs, strict=True))
        print(f"{name}: {whole:.2f} s from launch, {training:.3f} s from the first round, {size / 1000:.1f} kB")


if __name__ == "__main__":
    {"server": server, "client": client}.get(sys.argv[1], lambda: compare(sys.argv[1]))(*sys.argv[2:])
