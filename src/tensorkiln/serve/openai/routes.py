"""The paths under /v1, and the shape of their errors."""

import contextlib
import json
from typing import Any

from tensorkiln.errors import KilnError
from tensorkiln.serve.http.call import Call, Handler
from tensorkiln.serve.http.json_codec import Reply, json_reply
from tensorkiln.serve.openai import completions, embeddings
from tensorkiln.serve.openai.backend import TextBackend
from tensorkiln.serve.openai.exchange import error_object, named_model, shaped_error, text_models
from tensorkiln.text import Generator

_EVERY_CARD = {"object": "model", "owned_by": "tensorkiln"}


def _card(backend: TextBackend) -> dict[str, Any]:
    model = backend.model
    return {
        "id": backend.config.name,
        "created": backend.created,
        **_EVERY_CARD,
        "max_model_len": model.context_length if isinstance(model, Generator) else model.max_length,
    }


async def models(call: Call) -> Reply:
    server = call.server
    cards = {x.name: _card(backend) for x, backend in text_models(server)}
    for name in server.repository.names() if server.settings.load_on_demand else ():
        with contextlib.suppress(KilnError, OSError):
            if server.repository.read(name, is_quiet=True).config.backend == "text":
                cards.setdefault(name, {"id": name, "created": 0, **_EVERY_CARD})
    return json_reply({"object": "list", "data": [cards[name] for name in sorted(cards)]})


async def model(call: Call) -> Reply:
    return json_reply(_card((await named_model(call.server, call.name))[1]))


def _explaining(handler: Handler) -> Handler:
    """Its errors also say which parameter was at fault."""

    async def explained(call: Call) -> Reply:
        try:
            return await handler(call)
        except Exception as error:
            return json_reply(*error_object(error))

    return explained


ROUTES = [
    (method, f"/v1/{pattern}", _explaining(handler))
    for method, pattern, handler in (
        ("POST", "chat/completions", completions.chat),
        ("POST", "completions", completions.completions),
        ("POST", "embeddings", embeddings.embeddings),
        ("POST", "rerank", embeddings.rerank),
        ("GET", "models", models),
        ("GET", "models/(?P<name>.+)", model),
    )
]


def reshape_refusal(reply: Reply) -> None:
    """Gives OpenAI's shape to an error that the server made before any of these routes ran."""
    message = json.loads(b"".join(reply.parts))["error"]
    if isinstance(message, str):
        reply.parts = json_reply(shaped_error(message, reply.status)).parts
