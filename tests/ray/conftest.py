"""`make test-ray` runs these, in a network namespace that has only loopback."""

import os
import secrets
import socket
import tempfile

import pytest

os.environ |= {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_DATA_DISABLE_PROGRESS_BARS": "1",
    "RAY_worker_niceness": "0",  # or they starve on a busy machine
    "RAY_AUTH_TOKEN": secrets.token_hex(),  # or Ray saves one in the home folder
}


@pytest.fixture(scope="module")
def cluster():
    """Two nodes, on this machine."""
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        pytest.exit("Ray looks for cloud services on any network. Run `make test-ray`.", 1)
    import ray
    from ray.cluster_utils import Cluster

    # pytest's own folders are too deep for the names of Ray's sockets.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        os.environ["RAY_TMPDIR"] = folder
        node = {"num_cpus": 3, "object_store_memory": 200 << 20, "node_ip_address": "127.0.0.1"}
        cluster = Cluster()
        try:
            cluster.add_node(include_dashboard=False, **node)
            cluster.second = cluster.add_node(**node)
            ray.init(cluster.address, include_dashboard=False, log_to_driver=False)
            cluster.wait_for_nodes()
            yield cluster
        finally:
            ray.shutdown()
            cluster.shutdown()
