"""Cross-origin resource sharing: lets the scripts of chosen web pages call the server."""

from collections.abc import Sequence

from tensorkiln.serve.http.call import Headers
from tensorkiln.serve.http.json_codec import HEADER_LENGTH, Reply

PREFLIGHT_SECONDS = 600  # for which a browser may remember the answer


class Cors:
    def __init__(self, origins: Sequence[str]) -> None:
        # An origin has no path, though it is often copied with a slash.
        self._origins = {origin.lower().removesuffix("/").encode() for origin in origins}

    def preflight(self, method: str, headers: Headers) -> Reply | None:
        """The answer, if this is a browser's question before a call. That never has a token."""
        if method != "OPTIONS" or not self._allowed_origin(headers):
            return None
        allowed = [
            (b"access-control-allow-methods", b"GET, POST"),
            (b"access-control-allow-headers", headers.get(b"access-control-request-headers", b"")),
            (b"access-control-max-age", b"%d" % PREFLIGHT_SECONDS),
        ]
        return Reply(headers=allowed)

    def permit(self, headers: Headers, reply: Reply) -> None:
        """Errors get the headers too, or a script couldn't read them."""
        added = [(b"vary", b"origin")]
        if origin := self._allowed_origin(headers):
            added.append((b"access-control-allow-origin", origin))
            added.append((b"access-control-expose-headers", HEADER_LENGTH))
        reply.headers = [*reply.headers, *added]

    def _allowed_origin(self, headers: Headers) -> bytes | None:
        if b"*" in self._origins:
            return b"*"
        origin = headers.get(b"origin")
        return origin if origin in self._origins else None
