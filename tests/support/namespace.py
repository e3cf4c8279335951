"""Runs a command where there is no network but loopback, and where nothing outlives it."""

import fcntl
import os
import shutil
import socket
import struct
import subprocess
import sys
import tempfile
from pathlib import Path

_SET_FLAGS, _UP = 0x8914, 1
UNSHARE = ["unshare", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]
UNSHARE += ["--map-root-user"] * bool(os.geteuid())
PREFIX = [*UNSHARE, sys.executable, __file__]


def has_only_loopback():
    return [name for _, name in socket.if_nameindex()] == ["lo"]


def packets_for_elsewhere():
    """How often anything here has tried to reach an address that has no route."""
    names, values = Path("/proc/net/snmp").read_text().splitlines()[:2]
    return int(values.split()[names.split().index("OutNoRoutes")])


def run_tests(file, *options):
    """Run a file of tests in such a namespace."""
    import pytest

    if not shutil.which("unshare") or subprocess.run([*UNSHARE, "true"]).returncode:
        assert not os.environ.get("CI"), "cannot make a network namespace"
        pytest.skip("cannot make a network namespace")
    outside = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
    command = [*PREFIX, sys.executable, "-m", "pytest", "-x", file, *options]
    assert subprocess.run(command, env=outside, timeout=880).returncode == 0


if __name__ == "__main__":
    with socket.socket() as handle:
        fcntl.ioctl(handle, _SET_FLAGS, struct.pack("16sH22x", b"lo", _UP))
    with tempfile.NamedTemporaryFile("w") as hosts:
        # torch's store asks for the name of the address that it connects to, in this form.
        print(Path("/etc/hosts").read_text(), "::ffff:127.0.0.1 localhost", sep="\n", file=hosts)
        hosts.flush()
        subprocess.run(["mount", "--bind", hosts.name, "/etc/hosts"], check=True)
    os.environ["HF_HUB_OFFLINE"] = "1"
    command = os.spawnvp(os.P_NOWAIT, sys.argv[1], sys.argv[1:])
    while (ended := os.wait())[0] != command:  # As the first process, it reaps the orphans.
        pass
    sys.exit(os.waitstatus_to_exitcode(ended[1]))
