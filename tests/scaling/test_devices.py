"""Several devices and hosts give the update that one device gives."""

import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.helpers import BACKEND, ROOT, close, in_new_process

# The main paths through the step. Run alone, the script takes every balancer.
SETTINGS = ["embedding", "grad_norm", "upgrad", "wide", "scores", "representation", "wpl"]


def run_file(path, *arguments):
    return in_new_process(
        f"import runpy; runpy.run_path({str(ROOT / path)!r}, run_name='__main__')", *arguments
    )


@pytest.mark.slow
@pytest.mark.skipif(BACKEND == "torch", reason="PyTorch trains on one device")
def test_two_devices_with_missing_labels_spread_unevenly():
    gaps = run_file("tests/scaling/devices_script.py", *SETTINGS)
    assert gaps == pytest.approx(dict.fromkeys(SETTINGS, 0), abs=1e-5)


@pytest.mark.skipif(BACKEND != "jax", reason="several hosts need JAX")
def test_two_hosts():
    def train(hosts):
        with socket.create_server(("localhost", 0)) as probe:
            address = f"localhost:{probe.getsockname()[1]}"
        with ThreadPoolExecutor() as pool:
            return list(
                pool.map(
                    lambda host: run_file("examples/several_hosts.py", address, hosts, host),
                    range(hosts),
                )
            )

    (alone,), together = train(1), train(2)
    for history in together:
        close([history[key] for key in alone], list(alone.values()), 1e-4)
