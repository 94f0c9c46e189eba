"""How each family of models writes a call to a tool, and reading such calls back."""

import json
import secrets
from dataclasses import dataclass
from typing import Any

from tensorkiln.text.options import Options, ParameterError, Tool, converted

ID_LENGTH = 9  # Mistral's templates accept no other


@dataclass(frozen=True)
class ToolCall:
    """`arguments` is a JSON object, as text."""

    id: str
    name: str
    arguments: str


@dataclass(frozen=True)
class CallFormat:
    """A call is a JSON object with a name and arguments, or one of a list of those."""

    sign: str  # what a template that uses it contains
    opening: str
    closing: str = ""
    arguments: str = "arguments"
    is_list: bool = False
    is_bare: bool = False  # the opening is optional, and calls are then the whole reply


FORMATS = (
    CallFormat("<tool_call>", "<tool_call>", "</tool_call>"),  # Qwen and Hermes
    CallFormat("[TOOL_CALLS]", "[TOOL_CALLS]", is_list=True),  # Mistral
    CallFormat('"parameters": ', "<|python_tag|>", arguments="parameters", is_bare=True),  # Llama 3
)
# Later templates reuse those openings around calls that aren't JSON.
_OTHER_SYNTAX = ("<function=", "<arg_key>", "[ARGS]")


class ToolUse:
    """The calls that one request may make."""

    def __init__(self, template: str, options: Options) -> None:
        known = (x for x in FORMATS if x.sign in template and "tools" in template)
        found = next(known, None)
        if found is None or any(sign in template for sign in _OTHER_SYNTAX):
            raise ParameterError("tools", "the model's chat template has no known way to call one.")
        self.format, choice = found, options.tool_choice
        tools: list[Tool] = converted("tools", options.tools, list[Tool])
        self._functions = {tool.function.name: tool.function for tool in tools}
        self._max_calls = None if options.parallel_tool_calls else 1
        self.is_forced = choice != "auto"
        if isinstance(choice, Tool):
            if (name := choice.function.name) not in self._functions:
                raise ParameterError("tool_choice", f"there is no tool {name!r:.80}.")
            self._functions = {name: self._functions[name]}

    @property
    def prefill(self) -> str:
        """What the prompt ends with, so that a call must follow."""
        if not self.is_forced or self.format.is_bare:
            return ""
        return self.format.opening + ("\n" if self.format.closing else "")

    def schema(self) -> dict[str, Any]:
        """That of one call."""
        calls = []
        for number, (name, function) in enumerate(self._functions.items()):
            # With an id of its own, a schema's references still lead to its own definitions.
            given = function.parameters or {"additionalProperties": False}
            arguments = {"$id": f"urn:tool:{number}", "type": "object", **given}
            fields = {"name": {"const": name}, self.format.arguments: arguments}
            closed = {"required": list(fields), "additionalProperties": False}
            calls.append({"type": "object", "properties": fields, **closed})
        call = {"anyOf": calls}
        as_list = {"type": "array", "items": call, "minItems": 1, "maxItems": 1}
        return as_list if self.format.is_list else call

    def parse(self, text: str) -> list[ToolCall]:
        """The calls that make up the text, or none if it has anything else."""
        found: list[Any] = []
        decoder, text = json.JSONDecoder(), text.strip()
        while text:
            try:
                text = text.removeprefix(self.format.opening).lstrip()
                value, end = decoder.raw_decode(text)
            except (ValueError, RecursionError):
                return []
            found += value if isinstance(value, list) else [value]
            text = text[end:].lstrip().removeprefix(self.format.closing or ";").lstrip()
        calls = []
        for call in found:
            if not isinstance(call, dict) or call.get("name") not in list(self._functions):
                return []
            arguments = call.get("arguments", call.get("parameters", {}))
            if not isinstance(arguments, dict):
                return []
            try:  # Python reads NaN and half a surrogate pair, but no reply can carry them
                spelled = json.dumps(arguments, ensure_ascii=False, allow_nan=False).encode()
            except ValueError:
                return []
            identity = secrets.token_hex(ID_LENGTH)[:ID_LENGTH]
            calls.append(ToolCall(identity, call["name"], spelled.decode()))
        return calls[: self._max_calls]
