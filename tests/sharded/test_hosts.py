"""Real processes, which talk over loopback."""

import concurrent.futures
import re
import signal
import socket

import dlrm
import jax
import pytest
from flax.serialization import msgpack_restore

import jtbe
from support import one_host
from support.cases import assert_close
from support.processes import python


def on_two_hosts(*args):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        return list(pool.map(lambda host: python(one_host.__file__, host, address, *args), "01"))


@pytest.mark.slow
def test_hosts_that_are_killed_while_saving_resume_on_another_mesh(tmp_path):
    first = on_two_hosts(tmp_path, "first")
    assert -signal.SIGKILL in [run.returncode for run in first], first[0].stderr
    assert all("outside the main thread" in run.stderr for run in first)
    assert list(tmp_path.glob("3?*/0/weight/c/*")), "they died before they wrote anything"
    assert not (tmp_path / "3").exists()

    for run in on_two_hosts(tmp_path, "resume"):
        assert run.returncode == 0, run.stderr
        assert "Table 'b' differs between hosts" in run.stderr
        assert "Table 'a' differs" not in run.stderr
    assert not [*tmp_path.glob("3?*"), *tmp_path.glob("failed*")]
    expected = one_host.train(one_host.make(), range(3))
    for name in ["3", "link", "manager/3/tables", "manager/4/tables", "v1/tables"]:
        saved = jtbe.checkpoint.restore(tmp_path / name, expected)
        jax.tree.map(assert_close, saved.state_dict(), expected.state_dict())
    assert not jtbe.checkpoint.restore(tmp_path / "own", expected).weight("b").any()
    expected = one_host.last_state(expected)
    for host in "01":
        jax.tree.map(
            assert_close, msgpack_restore((tmp_path / f"host{host}").read_bytes()), expected
        )


@pytest.mark.slow
def test_the_dlrm_example_learns_and_resumes_on_one_host(tmp_path):
    def losses(*args):
        # Optax's Adam does not run under strict promotion.
        run = python(dlrm.__file__, *args, JAX_NUMPY_DTYPE_PROMOTION="standard")
        assert run.returncode == 0, run.stderr
        return {int(n): float(x) for n, x in re.findall(r"step (\d+): loss (\S+)", run.stdout)}

    first = losses("--steps", "30", "--checkpoints", tmp_path)
    resumed = losses("--steps", "1", "--hosts", "1", "--devices", "3", "--checkpoints", tmp_path)
    assert first[30] < first[1] / 2
    assert resumed == pytest.approx({31: first[30]}, abs=0.1)
