"""A second host, as a network namespace with a virtual cable to this one."""

import os
import subprocess
import time
from contextlib import contextmanager

HERE, THERE = "10.77.0.1", "10.77.0.2"


@contextmanager
def other_host():
    """Gives the words that run a command there. The caller must be in a namespace of its own."""
    with subprocess.Popen(["unshare", "--net", "sleep", "infinity"]) as holder:
        try:
            while os.readlink(f"/proc/{holder.pid}/ns/net") == os.readlink("/proc/self/ns/net"):
                time.sleep(0.01)
            there = ["nsenter", f"--net=/proc/{holder.pid}/ns/net"]
            ip([], f"link add here type veth peer name there netns {holder.pid}")
            for prefix, name, address in (([], "here", HERE), (there, "there", THERE)):
                ip(prefix, f"address add {address}/24 dev {name}")
                ip(prefix, f"link set {name} up")
            ip(there, "link set lo up")
            yield there
        finally:
            subprocess.run(["ip", "link", "delete", "here"])
            holder.kill()


def ip(prefix, words):
    subprocess.run([*prefix, "ip", *words.split()], check=True)
