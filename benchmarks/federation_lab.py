"""What the federation benchmarks share: the census data cut up, and federations of one process a party.

Run as a script it is one party, which can be slowed and which keeps a copy of its weights at every step, so that
the time and the bytes to a given quality are found afterwards, without any traffic for evaluation.
"""

import json
import os
import socket
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import numpy as np

OXTEAM = [sys.executable, "-m", "oxteam", "federate"]
ONE_THREAD = dict.fromkeys(["OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"], "1")
CENSUS = "age workclass fnlwgt education education-num marital occupation relationship race sex gain loss hours country"


def adult(name):
    return Path(os.environ["OXTEAM_DATA"], "adult", name)


@contextmanager
def scratch():
    with tempfile.TemporaryDirectory() as folder:
        yield Path(folder)


def a9a(name):
    from sklearn.datasets import load_svmlight_file

    x, y = load_svmlight_file(adult(name), n_features=123)
    x.indices, x.indptr = x.indices.astype(np.int32), x.indptr.astype(np.int32)  # as its saga solver needs
    return x, (y > 0).astype(int)


def shards(folder, parties, seed=0, unlike=False):
    """a9a's rows dealt out at random, or sorted by age."""
    lines = adult("a9a").read_text().splitlines(keepends=True)
    order = np.random.default_rng(seed).permutation(len(lines))
    order = sorted(order, key=lambda row: lines[row].split()[1]) if unlike else order
    for at, rows in enumerate(np.array_split(order, parties)):
        (folder / f"clinic{at}").write_text("".join(lines[row] for row in rows))
    return {f"clinic{at}": {"data": str(folder / f"clinic{at}")} for at in range(parties)}


def census_shards(folder, parties, seed=0):
    """The raw census, standardised and one-hot, dealt out as LIBSVM files. Returns the parties and the test set."""
    import pandas as pd
    from scipy import sparse
    from sklearn.datasets import dump_svmlight_file

    training, test = census("adult.data"), census("adult.test")
    frame = pd.concat([training, test])
    numbers, text = (frame[CENSUS.split()].select_dtypes(**{side: "number"}) for side in ("include", "exclude"))
    x = sparse.csr_matrix(np.hstack([(numbers - numbers.mean()) / numbers.std(), pd.get_dummies(text)]).astype(float))
    y = (frame.income == ">50K").to_numpy(int)
    for at, rows in enumerate(np.array_split(np.random.default_rng(seed).permutation(len(training)), parties)):
        dump_svmlight_file(x[rows].toarray().round(4), y[rows], str(folder / f"clinic{at}"), zero_based=False)
    held = {f"clinic{at}": {"data": str(folder / f"clinic{at}"), "columns": f"1-{x.shape[1]}"} for at in range(parties)}
    return held, (x[len(training) :], y[len(training) :])


def column_ranges(path, *ranges):
    return {f"from{one.partition('-')[0]}": {"data": str(path), "columns": one} for one in ranges}


def census(name):
    import pandas as pd

    frame = pd.read_csv(adult(name), names=[*CENSUS.split(), "income"], skipinitialspace=True, comment="|")
    return frame.assign(income=frame.income.str.rstrip("."), id=[f"{name[-4:]}{row:07}" for row in range(len(frame))])


class Meter(ExitStack):
    """A TCP relay on loopback. It counts every byte of TLS, HTTP/2 and gRPC, in both directions, with its time."""

    def __init__(self):
        super().__init__()
        self._listener = self.enter_context(socket.create_server(("127.0.0.1", 0)))
        with socket.create_server(("127.0.0.1", 0)) as free:
            self._port = free.getsockname()[1]
        self.front, self.back = f"127.0.0.1:{self._listener.getsockname()[1]}", f"127.0.0.1:{self._port}"
        self._seen = []
        threading.Thread(target=self._accept, daemon=True).start()

    def until(self, moment=float("inf")):
        return sum(size for when, size in self._seen if when <= moment)

    def _accept(self):
        with suppress(OSError):
            while True:
                near = self.enter_context(self._listener.accept()[0])
                far = self.enter_context(socket.create_connection(("127.0.0.1", self._port)))
                for source, sink in ((near, far), (far, near)):
                    sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    threading.Thread(target=self._relay, args=(source, sink), daemon=True).start()

    def _relay(self, source, sink):
        with suppress(OSError):
            while part := source.recv(1 << 20):
                self._seen.append((time.time(), len(part)))
                sink.sendall(part)
        with suppress(OSError):
            sink.shutdown(socket.SHUT_RDWR)


def traced(folder, parties, slow=None, meter=None, **settings):
    """Train, and return the result and each party's list of (time, state). `slow` works at a fifth of the speed."""
    from oxteam import federate, storage
    from oxteam.federate.net.wire import under

    where = {"listen": meter.back, "advertise": meter.front} if meter else {"listen": "127.0.0.1:0"}
    with (
        federate.serve(list(parties), out=folder, progress=False, holdout=0, timeout=60, **where, **settings) as server,
        ExitStack() as stack,
    ):
        for name, choices in parties.items():
            words = [server.invites[name], folder / name, json.dumps(choices), 5 if name == slow else 1]
            stack.enter_context(
                subprocess.Popen([sys.executable, __file__, *map(str, words)], env=os.environ | ONE_THREAD)
            )
        result = server.wait()
    traces = {}
    for name in parties:
        arrays, described = storage.read_tensors(folder / name / "trace", 1, "numpy")
        traces[name] = [(when, under(f"{at}/", arrays)) for at, when in enumerate(described["times"])]
    return result, traces


def outputs_of(state, x):
    """Of one block on LIBSVM's features, computed here and not by the library."""
    from scipy import sparse

    x = sparse.hstack([x, np.ones((x.shape[0], 1))], format="csr")
    layers = {name.rpartition("/")[2]: values for name, values in state.items() if name.startswith("block")}
    if "0" in layers:
        return (x @ layers["0"])[:, 0]
    return (x @ layers["linear"] + np.maximum(x @ layers["hidden"], 0) @ layers["output"])[:, 0]


def auc_curve(parties, traces, test=None):
    """Yields (time, AUC on `test` or a9a.t) at each party's steps. By samples, of the shared model that it was sent."""
    from sklearn.metrics import roc_auc_score

    x, y = test or a9a("a9a.t")
    latest = {}
    steps = [(when, name, state) for name in traces for when, state in traces[name]]
    for when, name, state in sorted(steps, key=lambda step: step[0]):
        first, last = map(int, parties[name].get("columns", f"1-{x.shape[1]}").split("-"))
        latest[first] = outputs_of(state, x[:, first - 1 : last])
        yield when, roc_auc_score(y, sum(latest.values()))


def first_reached(curve, target):
    return next((when for when, quality in curve if quality >= target), None)


def _party(invite, run, choices, slowness):
    from oxteam import federate, storage
    from oxteam.federate.party.participant import Participant

    step, trace = Participant._step, []

    def traced_step(participant, request):
        began, worked = time.time(), time.thread_time()
        reply = step(participant, request)
        time.sleep((int(slowness) - 1) * (time.thread_time() - worked))
        learner = participant._trainer.learner
        trace.append((began if learner.sizes() or not trace else time.time(), learner.state()))
        return reply

    Participant._step = traced_step
    federate.join(
        invite, federate.Party(label_epsilon="off", **json.loads(choices)), approve=True, run=run, progress=False
    )
    arrays = {f"{at}/{name}": values for at, (_, state) in enumerate(trace) for name, values in state.items()}
    storage.write_tensors(Path(run, "trace"), arrays, {"version": 1, "times": [when for when, _ in trace]}, "numpy")


if __name__ == "__main__":
    _party(*sys.argv[1:])
