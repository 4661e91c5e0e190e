"""A file with which the system starts `oxteam join` by itself, as the user and with no administrator."""

import os
import plistlib
import subprocess
from collections.abc import Mapping, Sequence
from xml.sax.saxutils import escape

from oxteam.team.net.addresses import LOCAL_NETWORK_ON_A_MAC

_NORMAL_PRIORITY = 5  # of a Windows task; the daemon lowers its own unless it is dedicated
_PASSED_ON = ("OXTEAM_HOME", "OXTEAM_CACHE_GB", "CUDA_VISIBLE_DEVICES")
_RETRY_SECONDS = 30  # at boot, the network or the leader may not be up yet


def service_file(system: str, command: Sequence[str]) -> tuple[str, str]:
    """Its text, and what to do with it. `system` is as `sys.platform`."""
    variables = {name: os.environ[name] for name in _PASSED_ON if name in os.environ}
    if system == "darwin":
        job = {"Label": "oxteam", "ProgramArguments": [*command], "EnvironmentVariables": variables}
        job |= {"RunAtLoad": True, "KeepAlive": True, "ThrottleInterval": _RETRY_SECONDS}  # type: ignore[dict-item]
        job["ProcessType"] = "Interactive" if "--dedicated" in command else "Standard"  # any other is throttled
        place = "~/Library/LaunchAgents/oxteam.plist"
        advice = f"Save this as {place}. It starts when you log in, or now with:\n  launchctl load {place}"
        return plistlib.dumps(job).decode(), f"{advice}\n{LOCAL_NETWORK_ON_A_MAC}"
    if system == "win32":
        register = "schtasks /create /tn oxteam /xml oxteam.xml"
        advice = f"Save this as oxteam.xml. It starts when you log in, once you have run:\n  {register}"
        return _scheduled_task(_with_variables(command, variables)), advice
    lines = [
        "[Unit]",
        "Description=oxteam worker",
        "",
        "[Service]",
        f"ExecStart={' '.join(_for_systemd(word).replace('$', '$$') for word in command)}",
        *(f"Environment={_for_systemd(f'{name}={value}')}" for name, value in variables.items()),
        *([] if "--dedicated" in command else ["CPUWeight=1"]),
        "KillMode=mixed",  # so that its jobs count as lost with the machine, not as failing by themselves
        "Restart=always",
        f"RestartSec={_RETRY_SECONDS}",
        "",
        "[Install]",
        "WantedBy=default.target\n",
    ]
    return "\n".join(lines), (
        "Save this as ~/.config/systemd/user/oxteam.service. To start it now and at every boot:\n"
        "  systemctl --user enable --now oxteam && loginctl enable-linger"
    )


def _for_systemd(word: str) -> str:
    return '"' + word.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n").replace("%", "%%") + '"'


def _with_variables(command: Sequence[str], variables: Mapping[str, str]) -> Sequence[str]:
    """A task has no environment of its own. `command` is Python's, with `-m oxteam` after it."""
    if not variables:
        return command
    # Task Scheduler expands %NAME%, even between quotes.
    values = ascii(variables).replace("%", "\\x25")
    program = f"import os; os.environ.update({values}); import oxteam.cli; oxteam.cli.main()"
    return [command[0], "-c", program, *command[3:]]


def _scheduled_task(command: Sequence[str]) -> str:
    user = escape(os.environ.get("USERNAME", ""))
    return f"""<Task version="1.2" xmlns="http://schemas.microsoft.com/windows/2004/02/mit/task">
  <Triggers>
    <LogonTrigger><Repetition><Interval>PT1M</Interval></Repetition><UserId>{user}</UserId></LogonTrigger>
  </Triggers>
  <Settings>
    <MultipleInstancesPolicy>IgnoreNew</MultipleInstancesPolicy>
    <DisallowStartIfOnBatteries>false</DisallowStartIfOnBatteries>
    <StopIfGoingOnBatteries>false</StopIfGoingOnBatteries>
    <ExecutionTimeLimit>PT0S</ExecutionTimeLimit>
    <Priority>{_NORMAL_PRIORITY}</Priority>
  </Settings>
  <Actions>
    <Exec>
      <Command>{escape(command[0])}</Command>
      <Arguments>{escape(subprocess.list2cmdline(command[1:]))}</Arguments>
    </Exec>
  </Actions>
</Task>
"""
