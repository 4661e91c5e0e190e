"""Who gets into a team, and what its ports give to anyone else. All of it is aimed at the tests' own teams."""

import os
import random
import socket
import ssl
import stat
import sys
from contextlib import suppress
from dataclasses import replace

import psutil
import pytest
import torch.nn.functional as F
from commands import refusal, run
from toys import adamw, assert_same, mlp, plain_loop, points
from workloads import Heavy

import oxteam
from oxteam import tls
from oxteam.team.auth import credentials, versions
from oxteam.team.install.line import FOR_INSTALLER
from oxteam.team.net.routing import FOR_RELAY, FOR_SCHEDULER


def listening(lab):
    """The ports of the lab's own processes."""
    roots = [psutil.Process(process.pid) for process in lab.processes.values() if process.poll() is None]
    found = set()
    for process in [*roots, *(child for root in roots for child in root.children(recursive=True))]:
        with suppress(psutil.NoSuchProcess):
            found |= {each.laddr for each in process.net_connections() if each.status == psutil.CONN_LISTEN}
    assert {address.ip for address in found} == {"127.0.0.1"}
    return sorted(address.port for address in found)


def answer_of(port, context=None, message=b"", first=b""):
    """What a port says, after TLS's own handshake."""
    with suppress(OSError), socket.create_connection(("127.0.0.1", port), 2) as plain:
        plain.sendall(first)
        connection = context.wrap_socket(plain) if context else plain
        with connection:
            connection.sendall(message)
            return connection.recv(4096)
    return b""


def trusting(identity):
    context = identity.context(server=False) if identity else ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    return context


def identity_of(lab, name, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("OXTEAM_HOME", lab.home(name)["OXTEAM_HOME"])
        return credentials.stored()[0].identity


def train_while(lab, midway):
    model, reference = mlp(), mlp()
    with oxteam.Team.connect(lab.invite) as team:
        settings = {"loss": F.cross_entropy, "epochs": 2, "batch_size": 48}
        hooks = [lambda run: run.step == 2 and midway()]
        result = oxteam.fit(
            model,
            Heavy(96),
            optimizer=adamw(model),
            slice_size=8,
            shuffle=False,
            team=team,
            callbacks=hooks,
            **settings,
        )
    plain_loop(reference, points(96), adamw(reference), **settings)
    assert_same(model, reference)
    return result


@pytest.mark.slow
def test_no_port_gives_a_stranger_anything_while_training_goes_on(lab, monkeypatch):
    strangers = [trusting(None), trusting(tls.Authority.create().new_identity())]
    member, garbage = trusting(identity_of(lab, "ann", monkeypatch)), random.Random(0).randbytes(50_000) + b"\n"

    def midway():
        fixed = [lab.port, *(port for port in listening(lab) if answer_of(port, member))]  # so silence is refusal
        assert len(fixed) == 6  # the leader's, the scheduler's own, two workers and two executors
        assert answer_of(lab.port, member, first=FOR_SCHEDULER)
        doors = [(lab.port, first) for first in (FOR_SCHEDULER, FOR_RELAY, FOR_INSTALLER)]
        for port, first in [*doors, *((port, b"") for port in fixed)]:
            assert not any(answer_of(port, context, garbage, first) for context in strangers)
            assert len(answer_of(port, None, garbage, first)) <= 7  # at most TLS's alert
        for_browsers, request = lab.port + 30, b"GET /0123/work HTTP/1.1\r\nHost: x\r\n\r\n"
        assert answer_of(for_browsers, strangers[0], request).startswith(b"HTTP/1.1 403")
        assert len(answer_of(for_browsers, None, request)) <= 7
        for port in set(listening(lab)) - {*fixed, for_browsers}:  # Dask's listeners and the status page
            for page in ("", "info/main/logs.html", "metrics", "health"):
                assert answer_of(port, None, f"GET /{page} HTTP/1.1\r\nHost: x\r\n\r\n".encode()).startswith(
                    b"HTTP/1.1 403" if port == lab.port + 31 else b"HTTP/1.1 404"
                )

    assert set(train_while(lab, midway).samples) == {"ann", "boss"}


@pytest.mark.slow
def test_revoke_cuts_a_machine_off_on_every_port_while_training_goes_on(lab, monkeypatch):
    (hers := lab.folder / "for-eve").write_text(lab.invoke("boss", "invite"))
    with monkeypatch.context() as patch:
        patch.setattr(lab, "invite", hers)
        lab.join("eve")
    eve = trusting(identity_of(lab, "eve", monkeypatch))
    assert answer_of(lab.port, eve, first=FOR_SCHEDULER)

    def midway():
        assert lab.on("boss", "revoke", "eve").returncode == 0
        assert lab.processes["eve"].wait() == 2
        ports = [port for port in listening(lab) if lab.port < port < lab.port + 30]
        assert len(ports) == 4 and not any(answer_of(port, eve) for port in ports)
        assert not answer_of(lab.port, eve, first=FOR_SCHEDULER)

    assert train_while(lab, midway).samples["eve"]
    assert "eve was revoked" in lab.log("eve") and lab.workers() == ["ann", "boss"]
    assert "revoked" in refusal("join", hers, "--name", "eve", env=lab.home("eve"))
    assert "revoked" in refusal("join", hers, "--name", "mallory", env=lab.home("mallory"))
    assert "revoked" in refusal("status", env=lab.home("eve"))


def test_bad_invites_are_refused_with_the_reason(lab):
    good = tls.Invite.find(str(lab.invite))
    with socket.create_server(("127.0.0.1", 0)) as silent:
        for token, message in [
            (replace(good, secret=os.urandom(16)).token(), "invite is wrong"),
            (replace(good, pin=os.urandom(20)).token(), "is not the leader that gave this invite"),
            (lab.invoke("boss", "invite", "--hours", 1e-9).strip(), "has expired"),
            (good.token()[:-9], "damaged or cut short"),
            ("nonsense", "is not an invite"),
        ]:
            assert message in refusal("join", token, env=lab.home("stranger"))
        token, impatient = replace(good, port=silent.getsockname()[1]).token(), {"OXTEAM_TIMEOUTS": "enrolment=0.2"}
        assert "Check that `oxteam lead` is running" in refusal("join", token, env=lab.home("stranger") | impatient)
    assert "already in the team" in refusal("join", lab.invite, "--name", "ann", env=lab.home("stranger"))
    assert "already at work" in refusal("join", lab.invite, "--name", "ann", env=lab.home("ann"))
    assert "leads no team" in refusal("invite", env=lab.home("ann"))
    assert "already leads" in refusal("lead", "--host", "127.0.0.1", env=lab.home("boss"))
    assert "is not a member" in refusal("revoke", "nobody", env=lab.home("boss"))


def test_an_invite_survives_mail_and_windows(lab, tmp_path):
    token = lab.invite.read_text().strip()
    (tmp_path / "f").write_text(f"oxteam join {token[:40]}\r\n{token[40:].upper()}\r\n", "utf-16")
    assert tls.Invite.find(str(tmp_path / "f")) == tls.Invite.find(token)


def test_keys_are_readable_by_their_owner_only(lab):
    secrets = [path for path in lab.folder.rglob("*.json") if b"PRIVATE KEY" in path.read_bytes()]
    assert len(secrets) >= 3
    assert {stat.S_IMODE(path.stat().st_mode) for path in [*secrets, lab.invite]} == {0o600}


def test_a_real_version_mismatch_is_refused_and_a_patch_level_is_not(lab, monkeypatch, tmp_path):
    ours = versions.installed()
    release = ".".join(ours["torch"].split(".")[:2])
    monkeypatch.setenv("OXTEAM_HOME", str(tmp_path))
    monkeypatch.setattr(versions, "installed", lambda: ours | {"torch": "1.13.1"})
    with pytest.raises(
        oxteam.UserError, match=rf'old has torch 1.13.1 .* On old, run: pip install "torch=={release}.\*"'
    ):
        oxteam.join(lab.invite, name="old")
    python = ".".join([*ours["python"].split(".")[:2], "99"])
    monkeypatch.setattr(versions, "installed", lambda: ours | {"torch": f"{release}.99+cpu", "python": python})
    oxteam.Team.connect(lab.invite).close()


def test_a_machine_with_another_oxteam_is_told_to_install_from_its_folder():
    ours = versions.installed() | {"oxteam": "0.2.1"}
    assert versions.mismatch("old", ours | {"oxteam": "0.1.0"}, ours) == (
        "old has oxteam 0.1.0 where the leader has 0.2.1. "
        "On old, update oxteam's folder to version 0.2, and there run: pip install ."
    )


def test_a_local_team_dials_only_loopback_and_imports_no_torch(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        "import sys\n"
        "def note(event, args):\n"
        "    if event in ('socket.connect', 'socket.bind', 'socket.sendto') and isinstance(args[1], tuple):\n"
        f"        print(args[1][0], file=open({str(tmp_path / 'hosts')!r}, 'a'))\n"
        "sys.addaudithook(note)\n"
    )
    code = (
        "import sys, oxteam\n"
        "with oxteam.Team.local(2) as team:\n"
        "    print(team.map(lambda _: 'torch' in sys.modules, [0]), 'torch' in sys.modules)"
    )
    assert run([sys.executable, "-c", code], env={"PYTHONPATH": str(tmp_path)}).stdout == "[False] False\n"
    assert set((tmp_path / "hosts").read_text().split()) == {"127.0.0.1"}
