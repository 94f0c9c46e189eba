"""The ASGI application. No framework stands between it and the server: it would cost the most."""

from collections.abc import Callable

from tensorkiln.serve.backend import Request, ServeError
from tensorkiln.serve.http import bodies, routes
from tensorkiln.serve.http.bodies import Headers, Message, Receive, Reply, Send
from tensorkiln.serve.http.routes import Route
from tensorkiln.serve.server import Server

_OPEN_TO_ALL = (routes.live, routes.ready)  # for probes, which have no token
_NEEDS_ASGI = frozenset({b"content-encoding", b"expect"})


class App:
    """Under a host that sends no lifespan events, start and close the server yourself."""

    def __init__(self, server: Server, router: Callable[[str], Route] = routes.find_route) -> None:
        self.server, self._router = server, router

    async def __call__(self, scope: Message, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            await self._lifespan(receive, send)
        elif scope["type"] == "http":
            headers = dict(scope["headers"])
            try:
                reply = await self._answer(scope, headers, receive)
            except Exception as error:
                reply = routes.error_reply(error)
            await bodies.send_reply(send, reply, headers.get(b"accept-encoding"))

    def _authorized_route(self, path: str, headers: Headers) -> Route:
        route = self._router(path)
        if route.handler not in _OPEN_TO_ALL:
            self.server.authorize(headers.get(b"authorization", b""))
        return route

    async def _answer(self, scope: Message, headers: Headers, receive: Receive) -> Reply:
        path, given = scope["path"].removeprefix(scope.get("root_path", "")), scope["method"]
        method, handler, name, version = self._authorized_route(path, headers)
        if method and given != method and (given, method) != ("HEAD", "GET"):
            refusal = bodies.json_reply({"error": f"{path} takes {method}, not {given}."}, 405)
            refusal.headers = [(b"allow", method.encode())]
            return refusal
        body = await bodies.receive_body(receive, headers, self.server.settings.max_body)
        return await handler(routes.Call(self.server, headers, body, receive, name, version))

    def fast_route(self, method: str, path: str, headers: Headers, max_size: int) -> Route | None:
        """The route of an authorized inference that is small, and neither chunked nor compressed.

        `start_inference` can answer those. All others, and so every refusal, go through ASGI.
        """
        if method != "POST" or not _NEEDS_ASGI.isdisjoint(headers):
            return None
        if (accepted := headers.get(b"accept-encoding")) and bodies.preferred_encoding(accepted):
            return None
        try:
            size = bodies.header_number(headers, b"content-length")
            route = self._authorized_route(path, headers)
        except ServeError:
            return None
        is_small = size is not None and size <= min(max_size, self.server.settings.max_body)
        return route if is_small and route.handler is routes.infer else None

    def start_inference(
        self, route: Route, headers: Headers, body: bytes, send: Callable[[Reply], None]
    ) -> Request | None:
        """`send` is given the reply, perhaps before this returns."""
        try:
            model = self.server.model(route.name, route.version)
            decoded = routes.decode_inference(self.server, model, headers, body)
        except Exception as error:
            send(routes.error_reply(error))
            return None
        model.submit(decoded.request, lambda got: send(routes.inference_reply(model, decoded, got)))
        return decoded.request

    async def _lifespan(self, receive: Receive, send: Send) -> None:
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
