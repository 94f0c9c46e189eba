"""`kiln serve`."""

import logging
import os
import re
from pathlib import Path
from typing import Annotated, Any

import typer

import tensorkiln as kiln
from tensorkiln.cli.options import Threads
from tensorkiln.serve.settings import Settings

_UNITS = {"": 1, "k": 1 << 10, "m": 1 << 20, "g": 1 << 30}
_DEFAULTS = Settings()


def _port(what: str) -> Any:
    return typer.Option(metavar="N", min=0, max=65535, help=f"The port for {what}; 0 for any.")


def _file(help: str) -> Any:
    return typer.Option(metavar="FILE", exists=True, dir_okay=False, help=help)


def _count(help: str) -> Any:
    return typer.Option(metavar="N", min=1, help=help)


def _seconds(help: str) -> Any:
    return typer.Option(metavar="SECONDS", min=0, help=help)


def serve(
    path: Annotated[
        str,
        typer.Argument(
            metavar="PATH", help="A Triton model repository, a model's file, or an hf:// name."
        ),
    ],
    name: Annotated[
        str | None, typer.Option("--name", metavar="NAME", help="What to call a single model.")
    ] = None,
    host: Annotated[
        str, typer.Option("--host", metavar="HOST", help="The address to listen on.")
    ] = "127.0.0.1",
    http_port: Annotated[int, _port("HTTP")] = 8000,
    grpc_port: Annotated[int, _port("gRPC")] = 8001,
    metrics_port: Annotated[int, _port("Prometheus")] = 8002,
    allow_client_shm: Annotated[
        bool, typer.Option("--allow-client-shm", help="Let clients register shared memory.")
    ] = False,
    allow_model_control: Annotated[
        bool, typer.Option("--allow-model-control", help="Let clients load and unload models.")
    ] = False,
    token: Annotated[
        str | None,
        typer.Option(
            "--token", metavar="TOKEN", envvar="KILN_TOKEN", help="Require this bearer token."
        ),
    ] = None,
    tls_cert: Annotated[Path | None, _file("Use TLS, with this certificate chain in PEM.")] = None,
    tls_key: Annotated[Path | None, _file("The certificate's private key.")] = None,
    max_body: Annotated[
        str, typer.Option(metavar="BYTES", help="The largest request, as in 65536 or 1G.")
    ] = f"{_DEFAULTS.max_body >> 20}M",
    max_nesting: Annotated[int, _count("How deep JSON data may nest.")] = _DEFAULTS.max_nesting,
    max_queue: Annotated[int, _count("How many may wait for a model.")] = _DEFAULTS.max_queue,
    worker_timeout: Annotated[
        float, _seconds("Replace a Python worker that is stuck this long.")
    ] = _DEFAULTS.worker_timeout,
    drain_timeout: Annotated[
        float, _seconds("How long requests may take to finish after SIGTERM.")
    ] = _DEFAULTS.drain_timeout,
    threads: Threads = None,
) -> None:
    """Serve models over HTTP and gRPC, to Triton's clients."""
    if tls_key and not tls_cert:
        raise typer.BadParameter("it needs --tls-cert too.", param_hint="--tls-key")
    if token is not None and not re.fullmatch(r"[!-~]+", token):
        raise typer.BadParameter(
            "it must be printable ASCII, without spaces.", param_hint="--token"
        )
    settings = Settings(
        max_body=_byte_count(max_body),
        max_nesting=max_nesting,
        max_queue=max_queue,
        worker_timeout=worker_timeout,
        drain_timeout=drain_timeout,
        threads=threads,
        allow_client_shm=allow_client_shm,
        allow_model_control=allow_model_control,
        token=token,
    )
    # Workers are new programs, so gRPC needn't pause its threads when one is started.
    os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
    try:
        from tensorkiln.serve.endpoints import Endpoints, run
        from tensorkiln.serve.server import Server
    except ModuleNotFoundError as error:
        raise kiln.KilnError(
            f"Serving needs {error.name}, which isn't installed.\n"
            "  Install tensorkiln's `serve` extra."
        ) from None
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    logging.getLogger("tensorkiln.serve").setLevel(logging.INFO)
    endpoints = Endpoints(host, http_port, grpc_port, metrics_port, tls_cert, tls_key)
    run(Server(path, settings, name=name), endpoints)


def _byte_count(text: str) -> int:
    match = re.fullmatch(r"([1-9]\d*) ?(?:([kmg])i?)?b?", text.lower())
    if not match:
        message = f"{text!r} is not a size. Write it like 65536, 64K, 256M or 1G."
        raise typer.BadParameter(message, param_hint="--max-body")
    return int(match[1]) * _UNITS[match[2] or ""]
