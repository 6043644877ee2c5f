import subprocess
import sys

import pytest

PROGRAM = """
import ipaddress, os, sys
import psutil
from doomcut.rollout.runtime.cluster import connected

if sys.argv[1] == "ray first":
    import ray
before, tokens = dict(os.environ), set()
for _ in range(2):
    with connected(None) as private:
        import ray

        assert private and ray.get(ray.remote(lambda: os.environ["HOME"]).remote()) == before["HOME"]
        assert ray._raylet.get_authentication_mode() == ray._raylet.AuthenticationMode.TOKEN
        tokens.add(ray._raylet.AuthenticationTokenLoader.instance().get_raw_token())
        processes = [psutil.Process(), *psutil.Process().children(recursive=True)]
        ids = {process.pid for process in processes}
        ends = [end.ip for c in psutil.net_connections() if c.pid in ids for end in (c.laddr, c.raddr) if end]
        assert len(ends) > 5
        assert all(ipaddress.ip_address(ip.removeprefix("::ffff:")).is_loopback for ip in ends), ends
        with connected(None):
            pass
        assert ray.is_initialized()
    assert not ray.is_initialized()
    left = psutil.wait_procs(processes[1:], timeout=20)[1]
    assert all(process.status() == psutil.STATUS_ZOMBIE for process in left), left
assert len(tokens) == 2
assert all(os.environ.get(name) == before.get(name) for name in ("HOME", "RAY_AUTH_TOKEN"))
"""


@pytest.mark.slow
@pytest.mark.parametrize("order", ["doomcut first", "ray first"])
def test_the_private_cluster_is_on_loopback_and_leaves_nothing_behind(order):
    result = subprocess.run(
        [sys.executable, "-c", PROGRAM, order], capture_output=True, text=True, timeout=300
    )
    assert result.returncode == 0, result.stderr
