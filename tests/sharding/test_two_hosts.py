"""A job across two hosts, which are network namespaces joined by a virtual cable. It needs root, iproute2 and MPICH."""

import json
import os
import subprocess
import time
from contextlib import ExitStack
from pathlib import Path

import pytest

from tests.sharding.launching import mpiexec

ADDRESSES = ["192.0.2.1", "192.0.2.2"]
CHECKS = [
    "data_parallel_training",
    "tensor_parallel_training",
    "every_move_keeps_every_bit",
    "long_messages_go_in_pieces",
    "ranks_that_disagree_all_raise_and_can_go_on",
]
# Takes the place of `ssh -x HOST COMMAND`.
REMOTE_SHELL = """#!/bin/sh
host=$2; shift 2
exec ip netns exec "{prefix}$host" unshare --uts sh -c "hostname $host; exec $*"
"""

pytestmark = [pytest.mark.slow, pytest.mark.skipif(os.geteuid() != 0, reason="making a namespace needs root")]


def ip(line):
    return subprocess.run(["ip", *line.split()], check=True, capture_output=True, text=True).stdout


@pytest.fixture
def prefix():
    """Each host's namespace is called this, and then its address."""
    prefix = f"pirkit-{os.getpid()}-"
    first, second = (prefix + address for address in ADDRESSES)
    with ExitStack() as made:
        for host in (first, second):
            ip(f"netns add {host}")
            made.callback(ip, f"netns delete {host}")
        ip(f"link add cable netns {first} type veth peer name cable netns {second}")
        for address in ADDRESSES:
            for command in (f"address add {address}/24 dev cable", "link set cable up", "link set lo up"):
                ip(f"-n {prefix}{address} {command}")
        while not all("state UP" in ip(f"-n {host} link show cable") for host in (first, second)):
            time.sleep(0.1)  # MPI passes over a link that has no carrier yet
        yield prefix


def test_ranks_on_two_hosts(prefix, tmp_path, monkeypatch):
    shell = tmp_path / "ssh"
    shell.write_text(REMOTE_SHELL.format(prefix=prefix))
    shell.chmod(0o700)
    settings = {
        "HYDRA_LAUNCHER": "ssh",
        "HYDRA_LAUNCHER_EXEC": str(shell),
        "HYDRA_IFACE": "cable",
        "HYDRA_HOST_FILE": str(tmp_path / "hosts"),
        "UCX_TLS": "tcp,self",  # the hosts do have memory in common
        "UCX_NET_DEVICES": "cable",
    }
    (tmp_path / "hosts").write_text("\n".join(ADDRESSES))
    for name, value in settings.items():
        monkeypatch.setenv(name, value)
    first = prefix + ADDRESSES[0]
    script = Path(__file__).with_name("on_ranks.py")
    status, output = mpiexec(2, script, tmp_path, *CHECKS, inside=["ip", "netns", "exec", first])
    assert status == 0 and all(output.count(f"passed {check}\n") == 2 for check in CHECKS), output
    (cable,) = json.loads(ip(f"-n {first} -json -stats link show cable"))
    print(cable["stats64"])
    assert cable["stats64"]["rx"]["bytes"] > 100_000  # starting a job takes far less
