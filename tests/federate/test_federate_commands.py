"""The commands, with one process a party."""

import json
import sys
from contextlib import ExitStack

import namespaces
import numpy as np
import pandas as pd
import pytest
from commands import OXTEAM, refusal, run, started, succeed, wait_until
from federations import by_features, central_objective, cut, people, read_csv, standardised, write_csv
from labs import hiding

TABLE = people(400)
CHANCES = central_objective(standardised(TABLE), TABLE["y"])[1].predict_proba(standardised(TABLE))[:, 1]


@pytest.mark.slow
def test_run_and_predict_on_files_of_different_kinds(tmp_path):
    bank, shop = by_features(TABLE | {"id": np.char.add("=", TABLE["id"])}).values()
    write_csv(tmp_path / "my bank.csv", bank, delimiter=";")
    pd.DataFrame(shop).to_parquet(tmp_path / "table")
    files = [tmp_path / "my bank.csv", f"shop={tmp_path / 'table'}"]
    words = ["federate", "run", *files, "--label-column", "Y", "--out", tmp_path / "run", "--holdout", 0]
    assert "my_bank: Its residuals" in refusal(*words, in_process=True)
    assert json.loads(succeed(*words, "--label-epsilon", "off", "--json").stdout)["matches"][0]["rows"] == 400
    scored = succeed("federate", "predict", tmp_path / "run", *files, "--out", tmp_path / "p.csv", in_process=True)
    assert scored.stdout.endswith("400 complete\n")
    rows = read_csv(tmp_path / "p.csv")
    assert rows[0]["id"] == "'=p0"
    np.testing.assert_allclose([float(row["p_1"]) for row in rows], CHANCES, atol=3e-3)


def test_a_missing_extra_is_named_and_no_part_of_a_linear_run_imports_torch(tmp_path):
    script = """import sys, oxteam, oxteam.cli
oxteam.federate.run, oxteam.federate.join
assert not {"torch", "pandas", "sklearn", "numba", "distributed"} & sys.modules.keys()
oxteam.federate.run({"a": {"x": [1, 2, 3, 4], "label": [0, 1, 0, 1]}}, out="linear", holdout=0, rounds=1)
assert "torch" not in sys.modules
sys.modules["grpc"] = None
sys.argv[1:] = "federate run a.csv --out run".split()
oxteam.cli.main()"""
    done = run([sys.executable, "-c", script], cwd=tmp_path)
    assert (done.returncode, "[federate]" in done.stderr) == (2, True), done.stderr


def test_a_party_joins_a_served_federation_with_the_hash_of_its_dry_run(tmp_path):
    table = write_csv(tmp_path / "farm.csv", cut(TABLE, "x0 y") | {"łan": TABLE["x1"]}, encoding="cp1250")
    serve = ["serve", "farm", "--out", tmp_path / "run", "--label-column", "y", "--listen", "127.0.0.1:0"]
    with started([*OXTEAM, "federate", *serve]) as coordinator:
        join = ["federate", "join", coordinator.stdout.readline().split()[-2], table, "--encoding", "cp1250"]
        disclosed = json.loads(succeed(*join, "--dry-run", "--json", in_process=True).stdout)
        assert "Columns used: x0, łan." in disclosed["statement"]
        joined = succeed(*join, "--approve", disclosed["hash"], "--run", tmp_path / "farm", in_process=True)
        assert coordinator.communicate()[0] == joined.stdout
        assert (coordinator.returncode, "auc" in joined.stdout) == (0, True)


@pytest.mark.slow
def test_training_a_restart_and_scoring_across_machines_with_no_shared_disk(tmp_path):
    if reason := namespaces.unavailable():
        pytest.skip(reason)
    homes = {name: tmp_path / name for name in ("server", "bank", "shop")}
    for home in homes.values():
        home.mkdir()
    for name, table in by_features(TABLE).items():
        write_csv(homes[name] / "data.csv", table)
        write_csv(homes[name] / "new.csv", cut(TABLE, " ".join(list(table)[1:4]), slice(30)))
    with namespaces.Switch() as switch, ExitStack() as stack:
        machines = {name: switch.add_machine(name) for name in homes}

        def start(name, *words):
            blind = [word for other, home in homes.items() if other != name for word in hiding(home)]
            return stack.enter_context(
                started([*machines[name].prefix, *blind, *OXTEAM, "federate", *words], cwd=homes[name])
            )

        def invites(coordinator):
            return {line.split(":")[0]: line.split()[-2] for line in (coordinator.stdout.readline() for _ in range(2))}

        def finish(*processes):
            for process in processes:
                assert process.wait() == 0, process.communicate()

        serve = ["serve", "bank", "shop", "--out", "run", "--label-column", "y", "--holdout", 0]
        serve += ["--listen", machines["server"].address]
        machines["shop"].run(
            "tc", "qdisc", "add", "dev", "eth0", "root", "tbf", "rate", "200kbit", "burst", "2kb", "latency", "1s"
        )
        coordinator = start("server", *serve)
        joins = {
            name: ["join", one, "data.csv", "--yes", "--label-epsilon", "off"]
            for name, one in invites(coordinator).items()
        }
        bank, shop = (start(name, *words) for name, words in joins.items())
        round_log = homes["server"] / "run/rounds.jsonl"
        wait_until(lambda: round_log.exists() and round_log.read_text().count("\n") > 2, coordinator)
        for process in (coordinator, shop):
            process.kill()
            process.wait()
        assert not (homes["server"] / "run/result.json").exists()
        machines["shop"].run("tc", "qdisc", "delete", "dev", "eth0", "root")
        finish(start("server", *serve, "--resume"), shop := start("shop", *joins["shop"]), bank)
        assert "Resuming from" in shop.stderr.read()
        coordinator = start(
            "server", "serve", "--predict", "run", "--to", "bank", "--listen", machines["server"].address
        )
        finish(
            *[start(name, "join", one, "new.csv", "--yes") for name, one in invites(coordinator).items()], coordinator
        )
    rows = read_csv(homes["bank"] / "bank-federated/predictions.csv")
    np.testing.assert_allclose([float(row["p_1"]) for row in rows], CHANCES[:30], atol=3e-3)
    assert not (homes["shop"] / "shop-federated/predictions.csv").exists()
