"""Running oxteam as a user does, and seeing that it leaves nothing running."""

import io
import os
import subprocess
import sys
import time
import uuid
from contextlib import contextmanager, nullcontext, redirect_stderr, redirect_stdout, suppress
from unittest import mock

import psutil
import pytest
from typer.testing import CliRunner

from oxteam import cli

OXTEAM = [sys.executable, "-m", "oxteam"]


def marked_processes(mark):
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if process.environ().get("OXTEAM_TEST_MARK") == mark:
                found.append(process)
    return found


@contextmanager
def started(command, grace=0, env=None, **options):
    """A process whose descendants must all have ended, `grace` seconds after it has."""
    mark = uuid.uuid4().hex
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True} | options
    environment = os.environ | {"OXTEAM_TEST_MARK": mark} | (env or {})
    with subprocess.Popen([str(word) for word in command], env=environment, **options) as process:
        try:
            yield process
        finally:
            process.kill()
            process.wait()
            psutil.wait_procs(marked_processes(mark), timeout=grace)
            strays = marked_processes(mark)
            described = [stray.cmdline() for stray in strays]
            for stray in strays:
                stray.kill()
    assert not described


def run(command, **options):
    with started(command, **options) as process:
        out, err = process.communicate()
    return subprocess.CompletedProcess(command, process.returncode, out, err)


def oxteam(*words, in_process=False, prefix=(), **options):
    """`in_process` saves the seconds that a command takes to import torch. Its one option is `invoke`'s `team`."""
    return _run_in_process(words, **options) if in_process else run([*prefix, *OXTEAM, *words], **options)


def _run_in_process(words, team=None):
    command, out, err = ["oxteam", *map(str, words)], io.TextIOWrapper(io.BytesIO(), "utf-8"), io.StringIO()
    with (
        _using(team),
        mock.patch.object(sys, "argv", command),
        redirect_stdout(out),
        redirect_stderr(err),
        pytest.raises(SystemExit) as ended,
    ):
        cli.main()
    out.seek(0)
    return subprocess.CompletedProcess(command, ended.value.code, out.read(), err.getvalue())


@contextmanager
def _using(team):
    with pytest.MonkeyPatch.context() as patch:
        for module in vars(cli).values() if team else ():
            if hasattr(module, "open_team"):
                patch.setattr(module, "open_team", lambda *_, **__: nullcontext(team))
        yield


def succeed(*words, **options):
    done = oxteam(*words, **options)
    assert done.returncode == 0, done.stderr
    return done


def refusal(*words, **options):
    """The message of a command that must end as a user's mistake does."""
    done = oxteam(*words, **options)
    assert (done.returncode, done.stdout) == (2, ""), done.stderr
    assert "Traceback" not in done.stderr
    return done.stderr


def invoke(*words, team=None):
    """The standard output of a command run in this process, which saves its imports. A UserError is raised as it is.

    `team` stands in for the one that the command would start or connect to.
    """
    with _using(team):
        done = CliRunner().invoke(cli.app, [str(word) for word in words], catch_exceptions=False)
    assert done.exit_code == 0, done.output
    return done.stdout


def wait_until(condition, process=None):
    """For events that nothing announces, such as a file's growth. The test's timeout bounds it."""
    while not (value := condition()):
        assert process is None or process.poll() is None, process.communicate()
        time.sleep(0.02)
    return value
