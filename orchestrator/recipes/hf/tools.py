"""A record's tools, and the calls of them in its messages."""

from typing import Any

from ...util.datafiles import Struct
from .fields import BadRecord, Fields, as_written, decoded, is_blank, shown


def function_of(tool: dict[str, Any]) -> dict[str, Any]:
    """A tool's name and parameters, which OpenAI nests under `function` and ShareGPT doesn't."""
    return tool["function"] if isinstance(tool.get("function"), dict) else tool


def read_tools(fields: Fields) -> list[dict[str, Any]] | None:
    tools = fields.mappings("tools")
    for function in map(function_of, tools or ()):
        if not is_blank(
            function.get("parameters")
        ):  # As text, it keeps Parquet from mixing the tools' schemas.
            function["parameters"] = decoded(function["parameters"], "a tool's 'parameters'")
    return [] if fields.get("tools") == [] else tools


def _call(given: Any, where: str) -> dict[str, Any]:
    """One tool call. Its arguments stay text or a mapping, since templates differ in which they take."""
    call = as_written(decoded(given, f"a tool call of {where}"), f"a tool call of {where}")
    if isinstance(call, dict) and not isinstance(call.get("function"), dict):
        outer = {key: call.pop(key) for key in ("id", "type") if key in call}
        call = {**outer, "function": call}
    name = call["function"].get("name") if isinstance(call, dict) else None
    if not isinstance(name, str) or is_blank(name):
        raise BadRecord(
            f"{where} has the tool call {shown(given)}, which must have a 'name' and 'arguments'."
        )
    function = call["function"]
    if function.get("arguments") is None:
        other_keys = [
            key for key in ("parameters", "args", "input") if function.get(key) is not None
        ]
        function["arguments"] = function.pop(other_keys[0]) if other_keys else {}
    call.setdefault("type", "function")
    return call


def read_calls(given: Any, where: str) -> list[dict[str, Any]]:
    """A message's tool calls: one or a list, as JSON or its text. `where` names the message."""
    if is_blank(given):
        return []
    calls = decoded(given, f"the tool call of {where}")
    return [_call(call, where) for call in (calls if isinstance(calls, list) else [calls])]


def _typed(value: Any, schema: Any) -> Any:
    """The value, with integers where its JSON schema has them."""
    if not isinstance(schema, dict):
        return value
    if isinstance(value, dict) and isinstance(schema.get("properties"), dict):
        return {key: _typed(part, schema["properties"].get(key)) for key, part in value.items()}
    if isinstance(value, list):
        return [_typed(member, schema.get("items")) for member in value]
    is_whole = isinstance(value, float) and value.is_integer()
    return int(value) if is_whole and schema.get("type") == "integer" else value


def restore_integers(messages: list[dict[str, Any]], tools: list[dict[str, Any]] | None) -> None:
    """Undo that Parquet stores 3 as 3.0 when an argument of the same name has a fraction in another row."""
    if not tools:
        return
    schemas = {
        str(function.get("name")): function.get("parameters")
        for function in map(function_of, tools)
    }
    for message in messages:
        for function in map(function_of, message.get("tool_calls", ())):
            if isinstance(function["arguments"], Struct):
                function["arguments"] = _typed(function["arguments"], schemas.get(function["name"]))
