"""A two-node Ray cluster, in namespaces of its own: it can reach nothing but its loopback, and leaves no process."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.commands import ACTSERVE, ROOT, actserve_process, environment
from tests.programs import isolated
from tests.servers import wait_until
from tests.trainer.sweeps.projects import SWEEP, outcome, write_project


def sweep_on_two_nodes(folder):
    """Runs inside the namespaces. Both nodes are held at the gate, and the second is killed with its trial there."""
    from ray.cluster_utils import Cluster

    gate = folder / "gate"
    project = folder / "project"
    gate.touch()
    cluster = Cluster()
    nodes = {}
    for name in ("head", "second"):
        os.environ.update(LAKE_GATE=str(gate), LAKE_NODE=name)
        nodes[name] = cluster.add_node(num_cpus=1, object_store_memory=100 * 2**20, include_dashboard=False)
    with subprocess.Popen([*ACTSERVE, "sweep", "sweep.toml", "--ray", cluster.address], cwd=project) as process:
        wait_until(lambda: process.poll() is not None or gate.with_suffix(".second").exists(), 200)
        assert process.poll() is None
        cluster.remove_node(nodes["second"], allow_graceful=False)
        gate.unlink()
    assert process.returncode == 0

    (project / "gpu.toml").write_text(SWEEP.replace("[settings]", '[settings]\ndevice = "cuda"'))
    assert "has no GPU" in actserve_process("sweep", "gpu.toml", "--ray", cluster.address, cwd=project, status=2).stderr


@pytest.mark.slow
def test_a_cluster_that_loses_a_node_gives_the_same_results_as_local_cores(tmp_path):
    local = write_project(tmp_path / "local")
    project = write_project(tmp_path / "project")
    actserve_process("sweep", "sweep.toml", "--workers=1", cwd=local)

    # Without this file Ray asks the clouds' metadata services where it runs, even with usage statistics off.
    (tmp_path / "ray_bootstrap_config.yaml").write_text("provider: {type: local}")
    env = environment(
        HOME=str(tmp_path),
        PYTHONPATH=str(ROOT),
        RAY_USAGE_STATS_ENABLED="0",
        RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",  # has the nodes use the loopback's address
    )
    command = [*isolated(), sys.executable, __file__, tmp_path]
    done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert outcome(project) == outcome(local)


if __name__ == "__main__":
    sweep_on_two_nodes(Path(sys.argv[1]))
