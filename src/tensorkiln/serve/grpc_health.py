"""`grpc.health.v1`, which Kubernetes' gRPC probes and most load balancers call."""

import asyncio
from collections.abc import AsyncIterator
from typing import Any

import grpc
from grpc_health.v1 import health_pb2
from grpc_health.v1.health_pb2 import HealthCheckResponse

from tensorkiln.serve.server import Server

WATCH_INTERVAL = 0.25  # seconds

_READINESS = ("", "readiness", "inference.GRPCInferenceService")


class Health:
    """It needs no token. The library's own servicer must be told of each change; this one asks."""

    def __init__(self, server: Server) -> None:
        self._server = server

    def _status(self, service: str) -> Any:
        if service != "liveness" and service not in _READINESS:
            return HealthCheckResponse.SERVICE_UNKNOWN
        is_well = service == "liveness" or self._server.is_serving
        return HealthCheckResponse.SERVING if is_well else HealthCheckResponse.NOT_SERVING

    async def Check(self, request: Any, context: Any) -> Any:
        status = self._status(request.service)
        if status == HealthCheckResponse.SERVICE_UNKNOWN:
            await context.abort(grpc.StatusCode.NOT_FOUND, "Ask for liveness or readiness.")
        return HealthCheckResponse(status=status)

    async def List(self, request: Any, context: Any) -> Any:
        statuses = {x: {"status": self._status(x)} for x in ("liveness", *_READINESS)}
        return health_pb2.HealthListResponse(statuses=statuses)

    async def Watch(self, request: Any, context: Any) -> AsyncIterator[Any]:
        """It ends when the server stops, or else draining would wait for it."""
        reported, is_last = None, False
        while not is_last:
            is_last = self._server.stopping.is_set()
            if (status := self._status(request.service)) != reported:
                yield HealthCheckResponse(status=(reported := status))
            await asyncio.sleep(0 if is_last else WATCH_INTERVAL)
