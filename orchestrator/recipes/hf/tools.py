"""Reading a record's tools, and the tool calls in its messages."""

from typing import Any

from ...util.datafiles import Struct
from .fields import BadRecord, RecordFields, as_written, decoded, is_blank, shown


def function_of(tool: dict[str, Any]) -> dict[str, Any]:
    """Return a tool's name and parameters, which OpenAI nests and ShareGPT doesn't."""
    return tool["function"] if isinstance(tool.get("function"), dict) else tool


def read_tools(fields: RecordFields) -> list[dict[str, Any]] | None:
    """Return the record's tools. An empty list stays one, since templates tell it from None."""
    tools = fields.mappings("tools")
    for function in map(function_of, tools or ()):
        # They may be text, which keeps Parquet from mixing the tools' schemas.
        if not is_blank(function.get("parameters")):
            function["parameters"] = decoded(function["parameters"], "a tool's 'parameters'")
    return [] if fields.get("tools") == [] else tools


def _call(given: Any, where: str) -> dict[str, Any]:
    """Return a tool call in OpenAI's form. Its arguments stay text or a mapping, as given."""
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
    """Return the tool calls of the message `where`: one or a list, as JSON or its text."""
    if is_blank(given):
        return []
    calls = decoded(given, f"the tool call of {where}")
    return [_call(call, where) for call in (calls if isinstance(calls, list) else [calls])]


def _typed(value: Any, schema: Any) -> Any:
    """Return the value with integers where its JSON schema has them."""
    if not isinstance(schema, dict):
        return value
    if isinstance(value, dict) and isinstance(schema.get("properties"), dict):
        return {key: _typed(part, schema["properties"].get(key)) for key, part in value.items()}
    if isinstance(value, list):
        return [_typed(member, schema.get("items")) for member in value]
    is_whole = isinstance(value, float) and value.is_integer()
    return int(value) if is_whole and schema.get("type") == "integer" else value


def restore_integers(messages: list[dict[str, Any]], tools: list[dict[str, Any]] | None) -> None:
    """Turn 3.0 back into 3, where Parquet widened it for the sake of another row."""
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
