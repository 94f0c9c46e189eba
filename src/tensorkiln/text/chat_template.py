"""Turns a conversation into a prompt, with the model's own template."""

import json
import re
import secrets
from collections.abc import Mapping
from datetime import datetime
from functools import cached_property
from typing import Annotated, Any, Literal, NoReturn

import jinja2
import jinja2.ext
import jinja2.nodes
import jinja2.parser
import jinja2.sandbox
import msgspec

from tensorkiln.errors import ModelError
from tensorkiln.text.options import ParameterError, converted
from tensorkiln.text.tokenizer import Tokenizer

# It goes inside each control token that a caller spells, so no caller may know it.
_MARK = secrets.token_hex(12)


class _TextPart(msgspec.Struct):
    type: Literal["text"]
    text: str


class _Call(msgspec.Struct):
    name: str
    arguments: str | dict[str, Any] = {}


class _ToolCall(msgspec.Struct):
    function: _Call


class _Message(msgspec.Struct):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[_TextPart] | None = None
    tool_calls: list[_ToolCall] | None = None


class ChatTemplate:
    """A control token's spelling in a message stays text.

    The template sees each such spelling with a mark inside it, so those that it puts out whole are
    its own. They get secret spellings, which a second tokenizer knows, and the marks are removed.
    """

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer, folder = tokenizer, tokenizer.folder
        settings = folder.settings("tokenizer_config.json")
        named = folder.settings("special_tokens_map.json") | settings
        spellings = {x: y.get("content") if isinstance(y, dict) else y for x, y in named.items()}
        self.named_tokens = {
            x: y for x, y in spellings.items() if x.endswith("_token") and isinstance(y, str)
        }
        sources = settings.get("chat_template") or ""
        if folder.find("chat_template.jinja"):
            sources = folder.text("chat_template.jinja")
        if isinstance(sources, list):
            self._sources = {x.get("name"): x.get("template") for x in sources}
        else:
            self._sources = {"default": sources}
        self._compiled: dict[str, jinja2.Template] = {}
        # Some, such as <tool_call> and <think>, aren't special, so that decoding keeps them.
        markup = {x for x in tokenizer.added if x[0] in "<[" and x in self.source(has_tools=True)}
        self._controls = {x for x in tokenizer.special | markup if len(x) > 1}
        self._in_replies = _pattern(self._controls & tokenizer.special)
        self._anywhere = _pattern(self._controls)

    def source(self, has_tools: bool) -> str:
        return (has_tools and self._sources.get("tool_use")) or self._sources.get("default") or ""

    def render(
        self, messages: object, tools: list[dict[str, Any]], variables: Mapping[str, Any]
    ) -> str:
        """The result is for `encode`."""
        conversation = [
            _marked(x, self._in_replies if x["role"] == "assistant" else self._anywhere)
            for x in _plain_messages(messages)
        ]
        given = {
            **_marked(dict(variables), self._anywhere),
            **self.named_tokens,
            "messages": conversation,
            "tools": _marked(tools, self._anywhere) or None,
        }
        template = self._template(self.source(bool(tools)))
        try:
            return template.render({"add_generation_prompt": True, **given})
        except jinja2.exceptions.SecurityError as error:
            raise ModelError(f"the model's chat template is unsafe: {error}") from None
        except Exception as error:  # a template is a program, and may fail in any way
            raise ParameterError("messages", f"the chat template refuses them: {error}") from None

    def encode(self, rendered: str) -> list[int]:
        if _MARK not in rendered:
            return self._tokenizer.encode(rendered, add_special_tokens=False)
        tokenizer, respelled, ids = self._literal
        pieces = self._anywhere.split(rendered)  # text and control tokens, by turns
        text = "".join(
            respelled[x] if n % 2 else x.replace(_MARK, "") for n, x in enumerate(pieces)
        )
        return [ids.get(x, x) for x in tokenizer.encode(text, add_special_tokens=False)]

    @cached_property
    def _literal(self) -> tuple[Tokenizer, dict[str, str], dict[int, int]]:
        """The second tokenizer, its spellings, and the true id for each of its added tokens."""
        respelled = {x: f"<{_MARK}{n}>" for n, x in enumerate(self._controls)}
        tokenizer = Tokenizer(self._tokenizer.folder, respelled=respelled)
        return (
            tokenizer,
            respelled,
            {tokenizer.added[x]: n for x, n in self._tokenizer.added.items()},
        )

    def _template(self, source: str) -> jinja2.Template:
        if not source:
            raise ParameterError("messages", "this model has no chat template. Give it a prompt.")
        if source not in self._compiled:
            try:
                self._compiled[source] = _environment().from_string(source)
            except jinja2.TemplateSyntaxError as error:
                raise ModelError(f"the model's chat template is not valid: {error}") from None
        return self._compiled[source]


def _plain_messages(messages: object) -> list[dict[str, Any]]:
    """Templates expect content as one text, and a call's arguments as an object."""
    plain = converted(
        "messages", messages, Annotated[list[dict[str, Any]], msgspec.Meta(min_length=1)]
    )
    for number, message in enumerate(converted("messages", plain, list[_Message])):
        fields, content = plain[number], message.content
        if content is None and not message.tool_calls:
            raise ParameterError("messages", f"message {number} has no content.")
        if isinstance(content, list):
            content = "\n".join(part.text for part in content)
        for call, given in zip(
            message.tool_calls or (), fields.get("tool_calls") or (), strict=True
        ):
            if isinstance(arguments := call.function.arguments, str):
                try:
                    value = json.loads(arguments or "{}")
                except (ValueError, RecursionError):
                    reason = f"the arguments of a call in message {number} are not JSON."
                    raise ParameterError("messages", reason) from None
                given["function"]["arguments"] = converted("messages", value, Any)
        role = "system" if message.role == "developer" else message.role
        plain[number] = {name: x for name, x in fields.items() if x not in (None, [])}
        plain[number] |= {"role": role, "content": content or ""}
    return list(plain)


def _pattern(spellings: set[str]) -> re.Pattern[str]:
    longest_first = sorted(spellings, key=len, reverse=True)
    return re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")


def _marked(value: Any, controls: re.Pattern[str]) -> Any:
    if isinstance(value, str):
        # A mark after every character also breaks any spelling that overlaps this one.
        return controls.sub(lambda match: _MARK.join(match[0]), value)
    if isinstance(value, dict):
        return {_marked(name, controls): _marked(x, controls) for name, x in value.items()}
    return [_marked(x, controls) for x in value] if isinstance(value, list | tuple) else value


class _GenerationTag(jinja2.ext.Extension):
    """`{% generation %}` marks what a model is trained on, and means nothing here."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _environment() -> jinja2.Environment:
    """With the settings and the names that templates are written for."""

    def raise_exception(message: str) -> NoReturn:
        raise jinja2.TemplateError(message)

    environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[jinja2.ext.loopcontrols, _GenerationTag]
    )
    environment.filters["tojson"] = lambda x, **how: json.dumps(x, **{"ensure_ascii": False, **how})
    environment.globals["raise_exception"] = raise_exception
    environment.globals["strftime_now"] = lambda form: datetime.now().strftime(form)
    return environment
