"""`kiln serve` as a process: its ports, its token, TLS, and how it stops."""

import contextlib
import re
import signal
import socket
import ssl
import subprocess
import sys
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import trustme
from serving import GATE, GATE_CONFIG, PATIENCE, Client, eventually, on_loop, serving, write_model
from tritonclient.utils import InferenceServerException
from typer.testing import CliRunner

from tensorkiln import KilnError
from tensorkiln.cli.app import app
from tensorkiln.serve.endpoints import Endpoints, listening
from tensorkiln.serve.server import Server
from tensorkiln.serve.settings import Settings


@contextlib.contextmanager
def command(*arguments):
    ports = [f"--{name}-port=0" for name in ("http", "grpc", "metrics")]
    words = [sys.executable, "-m", "tensorkiln", "serve", *map(str, arguments), *ports]
    with subprocess.Popen(words, stderr=subprocess.PIPE, text=True) as process:
        try:
            line = next(line for line in process.stderr if "Serving" in line)
            yield process, *map(int, re.findall(r"127\.0\.0\.1:(\d+)", line))
        finally:
            process.kill()


def is_refused(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) != 0


def ask_gate(protocol, port, path):
    with contextlib.closing(Client(protocol, port)) as client:
        return client.run("gate", {"path": np.array([bytes(path)], object)}).as_numpy("same")[0]


def test_sigterm_lets_the_requests_finish(tmp_path):
    write_model(tmp_path, "gate", GATE, GATE_CONFIG + "instance_group { count: 2 }")
    paths = [tmp_path / "a", tmp_path / "b"]
    with (
        ThreadPoolExecutor() as pool,
        command(tmp_path, "--drain-timeout=600") as (process, http, grpc, _),
        contextlib.closing(Client("grpc", grpc)) as idle,
    ):
        idle.start_stream(lambda result, error: None)
        answers = pool.map(ask_gate, ["http", "grpc"], [http, grpc], paths)
        eventually(lambda: all(path.with_suffix(".waiting").exists() for path in paths))
        process.send_signal(signal.SIGTERM)
        eventually(lambda: is_refused(http))
        for path in paths:
            path.touch()
        assert list(answers) == list(map(bytes, paths))
        assert process.wait(PATIENCE) == 0
        assert "Traceback" not in process.stderr.read()


def test_a_request_that_outlasts_the_drain_gets_an_error(tmp_path):
    write_model(tmp_path, "gate", GATE, GATE_CONFIG)
    with ThreadPoolExecutor() as pool, serving(tmp_path, drain_timeout=0) as served:
        stuck = pool.submit(ask_gate, "http", served.endpoints.http_port, tmp_path / "never")
        eventually((tmp_path / "never.waiting").exists)
    assert stuck.exception().status() == "503"


def test_a_token_and_tls_guard_every_port(tmp_path):
    authority, trust = trustme.CA(), ssl.create_default_context()
    authority.configure_trust(trust)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    issued = authority.issue_cert("127.0.0.1")
    issued.cert_chain_pems[0].write_to_path(tmp_path / "cert.pem")
    issued.private_key_pem.write_to_path(tmp_path / "key.pem")
    opener = urllib.request.build_opener(
        urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=trust)
    )

    def status(port, path, token=None):
        headers = {"Authorization": f"Bearer {token}"} if token else {}
        request = urllib.request.Request(f"https://127.0.0.1:{port}{path}", headers=headers)
        try:
            return opener.open(request).status
        except urllib.error.HTTPError as error:
            return error.code

    tls = ["--tls-cert", tmp_path / "cert.pem", "--tls-key", tmp_path / "key.pem"]
    with command(tmp_path, "--token=secret", *tls) as (_, http, grpc, metrics):
        assert status(http, "/v2/health/ready") == 200
        for place in [(http, "/v2"), (metrics, "/metrics")]:
            assert [status(*place, x) for x in (None, "secre", "secret")] == [401, 401, 200]
        client = Client("grpc", grpc, ssl=True, root_certificates=str(tmp_path / "ca.pem"))
        with contextlib.closing(client):
            assert client.is_server_ready()
            assert client.get_server_metadata(headers={"authorization": "Bearer secret"})["name"]
            with pytest.raises(InferenceServerException, match="UNAUTHENTICATED"):
                client.get_server_metadata()
            errors = []
            client.start_stream(lambda result, error: errors.append(error.status()))
            client.stop_stream()
            assert errors == ["StatusCode.UNAUTHENTICATED"]


@pytest.mark.parametrize("position", range(3))
def test_a_port_that_is_taken_is_named(tmp_path, position):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        ports = [taken.getsockname()[1] * (n == position) for n in range(3)]
        context = listening(Server(tmp_path), Endpoints("127.0.0.1", *ports))
        with pytest.raises(KilnError, match=f"Can't listen on 127.0.0.1:{max(ports)}"):
            on_loop(context.__aenter__())


def test_grpc_has_the_limits_on_headers_and_connections_too(tmp_path):
    with serving(tmp_path, max_header=2000, max_connections=1) as served:
        client = served.client("grpc")
        assert client.is_server_live(headers={"cookie": "a" * 1000})
        with socket.create_connection(("127.0.0.1", served.endpoints.grpc_port), PATIENCE) as other:
            assert other.recv(1) == b""
        with pytest.raises(InferenceServerException, match="RESOURCE_EXHAUSTED"):
            client.is_server_live(headers={"cookie": "a" * 3000})


def test_every_flag_has_a_variable(tmp_path, monkeypatch):
    started = []
    monkeypatch.setattr("tensorkiln.serve.endpoints.run", lambda *given: started.extend(given))
    monkeypatch.setattr("tensorkiln.serve.logs.configure", lambda *_, **__: None)
    variables = {"HTTP_PORT": "9", "MAX_HEADER": "8K", "LOAD_MODEL": "a,b c", "POLL": "1"}
    variables |= {"STRICT_READINESS": "true", "EXIT_ON_ERROR": "0", "TOKEN": "t", "THREADS": "1"}
    environment = {f"KILN_{name}": value for name, value in variables.items()}
    environment["KILN_CACHE_BYTES"] = "0"  # which is for the compile cache, and for no flag
    environment["GRPC_ENABLE_FORK_SUPPORT"] = None  # which the command sets
    result = CliRunner().invoke(app, ["serve", str(tmp_path), "--poll=2"], env=environment)
    assert result.exit_code == 0, result.output
    server, endpoints = started
    expected = {"max_header": 8192, "load_model": ["a", "b", "c"], "poll": 2, "token": "t"}
    assert server.settings == Settings(**expected, strict_readiness=True, threads=1, cors_origin=[])
    assert endpoints.http_port == 9
