"""The ASGI application. No framework stands between it and the server: it would cost the most."""

from tensorkiln.serve.backend import ServeError, Status
from tensorkiln.serve.http import routes
from tensorkiln.serve.http.bodies import (
    Headers,
    Message,
    Receive,
    Reply,
    Send,
    json_reply,
    receive_body,
    send_reply,
)
from tensorkiln.serve.http.hang_ups import HangUps
from tensorkiln.serve.metrics import exposition
from tensorkiln.serve.model import as_serve_error
from tensorkiln.serve.server import Server

_OPEN_TO_ALL = (routes.live, routes.ready)  # for probes, which have no token


class App:
    """Under a host that sends no lifespan events, start and close the server yourself."""

    def __init__(self, server: Server) -> None:
        self.server = server
        self._hang_ups = HangUps()

    async def __call__(self, scope: Message, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            await self._live(receive, send)
        elif scope["type"] == "http":
            headers = dict(scope["headers"])
            try:
                reply = await self._answer(scope, headers, receive)
            except Exception as error:
                reply = routes.error_reply(as_serve_error(error))
            await send_reply(send, reply, headers.get(b"accept-encoding"))

    async def _answer(self, scope: Message, headers: Headers, receive: Receive) -> Reply:
        server = self.server
        path = scope["path"].removeprefix(scope.get("root_path", ""))
        method, handler, name, version = routes.route(path)
        if server.settings.token and handler not in _OPEN_TO_ALL:
            server.authorize(headers.get(b"authorization", b""))
        if scope["method"] != method and (scope["method"], method) != ("HEAD", "GET"):
            refusal = json_reply({"error": f"{path} takes {method}, not {scope['method']}."}, 405)
            refusal.headers = [(b"allow", method.encode())]
            return refusal
        body = await receive_body(receive, headers, server.settings.max_body)
        call = routes.Call(server, self._hang_ups, headers, body, receive, name, version)
        return await handler(call)

    async def _live(self, receive: Receive, send: Send) -> None:
        await receive()
        try:
            await self.server.start()
        except Exception as error:
            await send({"type": "lifespan.startup.failed", "message": str(error)})
            return
        await send({"type": "lifespan.startup.complete"})
        await receive()
        await self.server.close()
        await send({"type": "lifespan.shutdown.complete"})


class MetricsApp(App):
    """What the metrics port serves."""

    async def _answer(self, scope: Message, headers: Headers, receive: Receive) -> Reply:
        if self.server.settings.token:
            self.server.authorize(headers.get(b"authorization", b""))
        if scope["path"].removesuffix("/") != "/metrics":
            raise ServeError("This port only has /metrics.", Status.NOT_FOUND)
        return Reply([exposition(self.server.metrics)], b"text/plain; version=0.0.4; charset=utf-8")
