"""The keywords of generation: their names, ranges and defaults."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

import msgspec
import numpy as np
from msgspec import Meta

from tensorkiln.errors import InputError, ModelError
from tensorkiln.runtime.arguments import unknown_name
from tensorkiln.text.folder import ModelFolder

MAX_STOPS, MAX_STOP_LENGTH, MAX_TOP_LOGPROBS, MAX_TOOLS = 16, 256, 20, 128
MAX_NESTING = 64  # of messages, tools and schemas

Share = Annotated[float, Meta(ge=0, le=1)]
Penalty = Annotated[float, Meta(ge=-2, le=2)]
Stop = Annotated[str, Meta(min_length=1, max_length=MAX_STOP_LENGTH)]


class ParameterError(InputError):
    """Its `parameter` is the name of the argument at fault."""

    def __init__(self, parameter: str, message: str) -> None:
        super().__init__(parameter, message)
        self.parameter = parameter

    def __str__(self) -> str:
        return f"Invalid '{self.parameter}': {self.args[1]}"


class ContextLengthError(ParameterError):
    """A prompt leaves no room for a reply."""


class JsonSchema(msgspec.Struct):
    schema: dict[str, Any]


class ResponseFormat(msgspec.Struct):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None


class Function(msgspec.Struct):
    name: Annotated[str, Meta(min_length=1)]
    parameters: dict[str, Any] | None = None


class Tool(msgspec.Struct):
    type: Literal["function"]
    function: Function


class Options(msgspec.Struct, frozen=True):
    max_tokens: Annotated[int, Meta(ge=1)] | None = None
    temperature: Annotated[float, Meta(ge=0, le=100)] = 1.0
    top_k: Annotated[int, Meta(ge=-1)] = 0
    top_p: Share = 1.0
    min_p: Share = 0.0
    seed: int | None = None
    repetition_penalty: Annotated[float, Meta(ge=0.01, le=100)] = 1.0
    presence_penalty: Penalty = 0.0
    frequency_penalty: Penalty = 0.0
    logit_bias: dict[int, Annotated[float, Meta(ge=-100, le=100)]] = {}
    logprobs: bool = False
    top_logprobs: Annotated[int, Meta(ge=0, le=MAX_TOP_LOGPROBS)] = 0
    stop: Stop | Annotated[list[Stop], Meta(max_length=MAX_STOPS)] = []
    ignore_eos: bool = False
    response_format: ResponseFormat = msgspec.field(default_factory=lambda: ResponseFormat("text"))
    tools: Annotated[list[dict[str, Any]], Meta(max_length=MAX_TOOLS)] = []
    tool_choice: Literal["none", "auto", "required"] | Tool = "auto"
    parallel_tool_calls: bool = True
    chat_template_kwargs: dict[str, Any] = {}

    def updated(self, given: Mapping[str, Any]) -> "Options":
        """None leaves an option as it is."""
        changes = {}
        for name, value in given.items():
            field = "max_tokens" if name == "max_completion_tokens" else name
            if field not in KINDS:
                raise ParameterError(name, unknown_name("option", name, list(KINDS)))
            if value is not None:
                changes[field] = converted(name, value, KINDS[field])
        return msgspec.structs.replace(self, **changes)

    @property
    def stops(self) -> list[str]:
        return [self.stop] if isinstance(self.stop, str) else self.stop


KINDS = {field.name: field.type for field in msgspec.structs.fields(Options)}


def converted(name: str, value: object, kind: Any) -> Any:
    """Python's and NumPy's values are read as their JSON would be."""
    try:
        plain = msgspec.to_builtins(value, str_keys=True, enc_hook=_from_numpy)
        result = msgspec.convert(plain, kind, str_keys=True)
    except (msgspec.ValidationError, TypeError, RecursionError) as error:
        raise ParameterError(name, f"{error}.") from None
    level = [plain]
    for _ in range(MAX_NESTING + 1):
        containers = [x for x in level if isinstance(x, dict | list | tuple)]
        if not containers:
            return result
        level = [y for x in containers for y in (x.values() if isinstance(x, dict) else x)]
    raise ParameterError(name, f"it nests more than {MAX_NESTING} deep.")


def _from_numpy(value: object) -> object:
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    raise TypeError(f"a {type(value).__name__} has no meaning here")


def generation_settings(folder: ModelFolder) -> dict[str, Any]:
    genai = folder.settings("genai_config.json")
    return folder.settings("generation_config.json") or genai.get("model", {}) | genai.get(
        "search", {}
    )


def model_defaults(settings: Mapping[str, Any]) -> Options:
    names = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")
    given = {name: settings.get(name) for name in names}
    given["max_tokens"] = settings.get("max_new_tokens")
    if settings.get("do_sample") is False:
        given["temperature"] = 0
    try:
        return Options().updated(given)
    except ParameterError as error:
        raise ModelError(f"The model's generation defaults can't be used. {error}") from None
