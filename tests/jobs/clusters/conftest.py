"""One local Ray and one local Spark. They stay on loopback, and call no other host."""

import os
import sys
import tempfile
from pathlib import Path

import pytest

_FOLDER = str(Path(__file__).resolve().parent)


@pytest.fixture(scope="module")
def private():
    """A folder with a path short enough for Ray's sockets, and the environment of a cluster."""
    with (
        tempfile.TemporaryDirectory(prefix="cl", ignore_cleanup_errors=True) as folder,
        pytest.MonkeyPatch.context() as patch,
    ):
        patch.setenv("PYTHONPATH", _FOLDER, prepend=os.pathsep)
        for name in [name for name in os.environ if name.startswith("RONDEL_")]:
            patch.delenv(name)
        yield Path(folder), patch


@pytest.fixture(scope="module")
def ray(private):
    """Two nodes on this host, each with three CPUs and two GPUs that are only numbers."""
    folder, patch = private
    # Unless it finds this file in the home folder, Ray asks the clouds' metadata services where it
    # runs, even with usage statistics and the dashboard off.
    (folder / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    patch.setenv("HOME", str(folder))
    patch.setenv("RAY_TMPDIR", str(folder))
    patch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    # Ray would otherwise replace loopback with its address on the route to a public host.
    patch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
    # These would only start more processes.
    patch.setenv("RAY_TRAIN_ENABLE_PREEMPTION_WATCHER", "0")
    patch.setenv("RAY_TRAIN_METRICS_ENABLED", "0")
    patch.setenv("RAY_enable_worker_prestart", "0")
    patch.setenv("RAY_prestart_worker_first_driver", "0")
    patch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    import ray
    from ray._private import ray_constants
    from ray.cluster_utils import Cluster

    assert not ray_constants.ENABLE_RAY_CLUSTER, "Ray was imported before its switches were set"
    node = {
        "node_ip_address": "127.0.0.1",
        "num_cpus": 3,
        "num_gpus": 2,
        "resources": {"TPU": 0},  # On a TPU, Ray would ask Google's metadata service for its type.
        "object_store_memory": 100 << 20,
        "include_dashboard": False,
    }
    cluster = Cluster()
    try:
        cluster.add_node(**node)
        cluster.add_node(**node)
        patch.setenv("RAY_ADDRESS", cluster.address)
        ray.init(_node_ip_address="127.0.0.1")
        yield ray
    finally:
        ray.shutdown()
        cluster.shutdown()


@pytest.fixture(scope="module")
def spark_settings(private):
    """Any Spark that starts from here on reads these settings."""
    folder, patch = private
    (folder / "spark-defaults.conf").write_text(
        "spark.ui.enabled false\n"
        "spark.ui.showConsoleProgress false\n"
        "spark.driver.host 127.0.0.1\n"
        "spark.driver.bindAddress 127.0.0.1\n"
        "spark.driver.extraJavaOptions -XX:TieredStopAtLevel=1\n"
        f"spark.local.dir {folder}\n"
    )
    patch.setenv("SPARK_CONF_DIR", str(folder))
    patch.setenv("SPARK_LOCAL_IP", "127.0.0.1")
    patch.setenv("SPARK_LOCAL_HOSTNAME", "localhost")
    patch.setenv("PYSPARK_PYTHON", sys.executable)


@pytest.fixture(scope="module")
def spark(spark_settings):
    """Room for three tasks at once."""
    import pyspark

    context = pyspark.SparkContext("local[3]", "rondel-tests")
    gateway = pyspark.SparkContext._gateway
    try:
        yield context
    finally:
        context.stop()
        gateway.shutdown()
        gateway.proc.stdin.close()  # Java exits at the end of its input.
        gateway.proc.wait(60)
        pyspark.SparkContext._gateway = pyspark.SparkContext._jvm = None
