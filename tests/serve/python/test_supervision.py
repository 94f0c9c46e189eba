import asyncio
import contextlib
import logging
import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest
from serve.python.hosting import ADD_ONE, DECOUPLED, PORTS

from tensorkiln.serve.protocol import Status
from tensorkiln.serve.settings import Settings

FRAGILE = """
    def execute(self, requests):
        match x_of(requests[0])[0]:
            case -1:
                touch("begun")
                time.sleep(999)
            case -2:
                import ctypes, resource
                resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
                ctypes.string_at(8)
            case -3:
                import ctypes
                if ctypes.CDLL(None).fork() == 0:  # it keeps the worker's pipes open
                    time.sleep(999)
                os._exit(5)
            case -4:
                self.kept = requests[0]
                return None
        return [answer(os.getpid())]
"""


def pools():
    links = []
    for descriptor in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(OSError):
            links.append(os.readlink(descriptor))
    return [link for link in links if "kiln-pool" in link]


def is_running(pid):
    with contextlib.suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return False


def test_a_killed_worker_fails_its_requests_and_is_replaced(host):
    model = host.add(FRAGILE)
    (pid,) = host.send(0).y()
    pending = [host.send(-1), *(host.send(0) for _ in range(30))]
    host.wait_until(host.file("begun").exists)
    host.file("model.py").rename(host.file("hidden"))  # so that it stays down for now
    os.kill(pid, signal.SIGKILL)
    for error in (p.error() for p in pending):
        assert error.status == Status.UNAVAILABLE
        assert str(error) == "The worker of 'model_0_0' was killed by SIGKILL."
    assert not model.is_ready
    assert "is restarting" in str(host.send(0).error())
    host.file("hidden").rename(host.file("model.py"))
    host.wait_until(lambda: model.is_ready)
    assert host.send(0).y() != [pid]


def test_crashes_are_named(host):
    model = host.add(FRAGILE)
    assert "was killed by SIGSEGV" in str(host.send(-2).error())
    host.wait_until(lambda: model.is_ready)
    assert "exited with status 5" in str(host.send(-3).error())


def test_another_instance_serves_on(host):
    model = host.add(FRAGILE, PORTS + "instance_group { count: 2 }")
    doomed = host.send(-1)
    (survivor,) = host.send(0).y()
    (pid,) = {instance.process.pid for instance in model.instances} - {survivor}
    os.kill(pid, signal.SIGKILL)
    others = [host.send(0) for _ in range(20)]
    assert doomed.error().status == Status.UNAVAILABLE
    assert model.is_ready
    assert all(p.error() is None for p in others)


def test_restarts_back_off(host, caplog):
    caplog.set_level(logging.ERROR)
    model = host.add(FRAGILE)
    host.file("model.py").write_text("raise ValueError('broken')")
    os.kill(model.instances[0].process.pid, signal.SIGKILL)

    def waits():
        return [text.split()[-2] for text in caplog.messages if "Starting another" in text]

    host.wait_until(lambda: len(waits()) == 3)
    assert waits() == ["0.1", "0.2", "0.4"]
    assert "ValueError: broken" in str(host.send(0).error())


@pytest.mark.parametrize("x", [-1, -4], ids=["in execute", "holding a request"])
def test_a_hung_worker_is_replaced(host, x):
    host.settings = Settings(worker_timeout=0.2)
    model = host.add(FRAGILE)
    pid = model.instances[0].process.pid
    assert "stuck for 0.2 s" in str(host.send(x).error())
    host.wait_until(lambda: model.is_ready)
    assert not is_running(pid)


def test_a_quiet_stream_lasts_until_its_worker_stops_listening(host):
    host.settings = Settings(worker_timeout=1)
    model = host.add("def execute(self, requests): self.kept = requests", DECOUPLED)
    stream = host.send(0)
    host.run(asyncio.sleep(1.6))
    assert not stream.is_done
    os.kill(model.instances[0].process.pid, signal.SIGSTOP)
    assert "stuck" in str(stream.error())


def test_outputs_outlive_their_worker_and_then_nothing_is_left(host):
    before = pools()
    model = host.add(ADD_ONE)
    y = host.send(np.arange(1000)).result().outputs["y"]
    os.kill(model.instances[0].process.pid, signal.SIGKILL)
    host.wait_until(lambda: not model.is_ready)
    host.remove()
    assert y.tolist() == list(range(1, 1001))
    del y
    assert pools() == before


def test_unloading_does_not_wait_for_a_stuck_model(host):
    host.add(FRAGILE)
    pending = [host.send(-1) for _ in range(20)]
    host.wait_until(host.file("begun").exists)
    host.remove()
    assert {str(p.error()) for p in pending} == {"The model was unloaded."}


SERVER = '''
import pathlib, sys
from serve.python.hosting import Host
host = Host(pathlib.Path(sys.argv[1]))
host.add("""
    def execute(self, requests):
        import ctypes, subprocess
        print(os.getpid(), subprocess.Popen(["sleep", "999"]).pid)
        ctypes.PyDLL(None).sleep(999)  # it holds the interpreter's lock
""")
host.send(0).result()
'''


def test_workers_and_their_children_die_with_the_server(host):
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])}
    command = [sys.executable, "-c", SERVER, host.folder]
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=environment) as server:
        pids = [int(word) for word in server.stdout.readline().split()]
        server.kill()
    assert len(pids) == 2
    host.wait_until(lambda: not any(map(is_running, pids)))
