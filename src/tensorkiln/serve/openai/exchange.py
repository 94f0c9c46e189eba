"""What the routes share: reading a body, finding its model, and writing an error."""

from collections.abc import Iterator
from typing import Any, TypeVar

import msgspec

from tensorkiln.api.hub import SCHEME, repo_name
from tensorkiln.serve.http.call import Call
from tensorkiln.serve.http.json_codec import decode_json
from tensorkiln.serve.openai.backend import TextBackend, serve_error
from tensorkiln.serve.protocol import ServeError, Status
from tensorkiln.serve.served_model import Model
from tensorkiln.serve.server import Server
from tensorkiln.text.options import ContextLengthError, ParameterError, converted

T = TypeVar("T")

_OBJECT = msgspec.json.Decoder(dict[str, Any])
_ERROR_TYPES = {401: "authentication_error", 403: "permission_error"}


class UnknownModelError(ServeError):
    def __init__(self, message: str) -> None:
        super().__init__(message, Status.NOT_FOUND)


class Body:
    """A request's fields. Null is the same as leaving one out."""

    def __init__(self, call: Call) -> None:
        self.fields = {x: y for x, y in decode_json(call.body, _OBJECT).items() if y is not None}

    def take(self, name: str, kind: Any, default: Any = None) -> Any:
        return converted(name, self.fields.pop(name), kind) if name in self.fields else default

    def require(self, name: str) -> Any:
        if name not in self.fields:
            raise ParameterError(name, "it is missing.")
        return self.fields.pop(name)


def text_models(server: Server) -> Iterator[tuple[Model, TextBackend]]:
    return ((x, x.backend) for x in server.models() if isinstance(x.backend, TextBackend))


async def named_model(server: Server, name: str) -> tuple[Model, TextBackend]:
    """A model from the hub also answers to OWNER/REPO and hf://OWNER/REPO."""
    try:
        repo = repo_name(SCHEME + name.removeprefix(SCHEME))
        model = await server.demand(repo.partition("/")[2] if repo else name)
    except ServeError as error:
        if error.status not in (Status.NOT_FOUND, Status.INVALID):
            raise
        known = ", ".join(model.name for model, _ in text_models(server)) or "none"
        raise UnknownModelError(f"{error!s:.500} The text models are: {known}.") from None
    if not isinstance(model.backend, TextBackend):
        raise ServeError(f"'{model.name}' is not a text model. It answers at /v2/models.")
    return model, model.backend


async def model_for(call: Call, body: Body, kind: type[T]) -> tuple[Model, T]:
    """A request needn't name the only model of that kind."""
    if not (name := body.take("model", str)):
        suited = [x.name for x, y in text_models(call.server) if isinstance(y.model, kind)]
        if len(suited) != 1:
            raise ParameterError("model", f"it is missing, and {len(suited)} suit this route.")
        (name,) = suited
    model, backend = await named_model(call.server, name)
    if not isinstance(backend.model, kind):
        raise backend.wrong_route()
    return model, backend.model


def error_object(cause: Exception) -> tuple[dict[str, Any], int]:
    """OpenAI's shape for an error, and its status."""
    error = serve_error(cause)
    described = shaped_error(str(error), error.status.http)
    if isinstance(cause, ParameterError):
        described["error"]["param"] = cause.parameter
    if isinstance(cause, ContextLengthError):
        described["error"]["code"] = "context_length_exceeded"
    if isinstance(cause, UnknownModelError):
        described["error"] |= {"param": "model", "code": "model_not_found"}
    return described, error.status.http


def shaped_error(message: str, status: int) -> dict[str, Any]:
    kind = _ERROR_TYPES.get(status, "server_error" if status >= 500 else "invalid_request_error")
    code = "invalid_api_key" if status == 401 else None
    return {"error": {"message": message, "type": kind, "param": None, "code": code}}
