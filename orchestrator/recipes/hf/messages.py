"""Reading conversations, from the many ways in which files spell them into one form.

In that form a message has a `role` and a text as its `content`. It may have `reasoning_content`,
`tool_calls` as OpenAI nests them, and `weight: 0` if it is not to be learned. Any other key is
passed on to the chat template.
"""

import json
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

from ...errors import did_you_mean
from ...text import shorten
from .fields import (
    MEDIA,
    REASONING,
    BadRecord,
    RecordFields,
    as_written,
    decoded,
    how_to_ignore,
    is_blank,
    shown,
)
from .tools import read_calls, read_tools

Message = dict[str, Any]

THINKING_SWITCHES = ("enable_thinking", "reasoning_effort")
"""Template variables that only say how an answer was made, so a template need not read them."""

_KNOWN_ROLES = ("system", "developer", "user", "assistant", "tool")
_CALL_ROLES = ("function_call", "tool_call")
_RESULT_ROLES = ("observation", "function", "function_response", "tool_response", "ipython")
_ROLES = {
    "human": "user",
    **dict.fromkeys(("gpt", "chatgpt", "bot", "model", *_CALL_ROLES), "assistant"),
    **dict.fromkeys(_RESULT_ROLES, "tool"),
}
_LEARNED_IF = {
    **dict.fromkeys(("weight", "train", "training", "loss", "loss_mask", "loss_scale"), True),
    **dict.fromkeys(("mask", "masked"), False),
}
"""Other trainers' keys for whether a message is learned, each with the value that means it is."""
_UNSUPPORTED = {
    **dict.fromkeys(MEDIA, "only text can be learned"),
    "train_detail": "a turn is learned whole or not at all",
    "refusal": "only its content, reasoning and tool calls are learned",
}
_TEXT_PARTS = ("text", "input_text", "output_text")


@dataclass
class Chat:
    """All that a chat template is given."""

    messages: list[Message]
    tools: list[dict[str, Any]] | None = None
    variables: dict[str, Any] = field(default_factory=dict)
    """`documents`, and what a record has as `chat_template_kwargs`."""


def is_learned(message: Message) -> bool:
    """Whether the loss counts this message."""
    return message["role"] == "assistant" and message.get("weight") != 0


def is_empty(message: Message) -> bool:
    """Whether the message has no content, no reasoning and no tool call."""
    return all(is_blank(message.get(key)) for key in ("content", "reasoning_content", "tool_calls"))


def _role(name: str, where: str) -> str:
    role = _ROLES.get(name, name)
    if role not in _KNOWN_ROLES:
        raise BadRecord(
            f"{where} has the role {shorten(name)!r}.{did_you_mean(role, _KNOWN_ROLES)} "
            f"Use one of: {', '.join(_KNOWN_ROLES)}."
        )
    return role


def _from_parts(parts: list[Any], where: str) -> tuple[str, str]:
    """Return the text and the reasoning of a content that is a list of parts."""
    text = reasoning = ""
    for part in parts:
        part = part if isinstance(part, dict) else {"text": part}
        kind = next((key for key in MEDIA if not is_blank(part.get(key))), part.get("type"))
        thought = part.get("thinking") or part.get("text")
        if kind in (None, *_TEXT_PARTS) and isinstance(part.get("text"), str):
            text += part["text"]
        elif kind in REASONING and isinstance(thought, str):
            reasoning += thought
        else:
            what = f"of the type {shown(kind)}" if kind else shown(part)
            raise BadRecord(
                f"{where} has a part {what}, and only text and thinking can be learned. "
                "Remove the part or the record, or write tool calls as 'tool_calls'."
            )
    return text, reasoning


def _is_part(value: Any) -> bool:
    if not isinstance(value, dict):
        return False
    return value.get("type") in (*_TEXT_PARTS, *MEDIA) or value.keys() == {"text"}


def _is_tool_data(content: Any) -> bool:
    """Whether a tool's result is a JSON value of its own, and not text or parts."""
    if isinstance(content, list):
        return not any(map(_is_part, content))
    return content is not None and not isinstance(content, str)


def _take_weight(message: Message, role: str, where: str) -> None:
    """Replace other trainers' keys by `weight: 0` on a turn that is not to be learned."""
    for key in [key for key in message if key in _LEARNED_IF]:
        value = message.pop(key)
        if value not in (0, 1, "0", "1"):
            raise BadRecord(
                f"{where} has {key}={shown(value)}, but a turn is learned whole or not at all. "
                "Use 0 or 1. " + how_to_ignore(key)
            )
        is_wanted = bool(int(value)) == _LEARNED_IF[key]
        if is_wanted and role != "assistant":
            raise BadRecord(
                f"{where} has {key}={value}, but only the assistant's turns are learned. "
                f"{how_to_ignore(key)}"
            )
        if not is_wanted and role == "assistant":
            message["weight"] = 0


def _take_reasoning(message: Message, in_parts: str, where: str) -> None:
    """Move the reasoning to `reasoning_content`, whatever its key was."""
    given = [message.pop(key) for key in REASONING if key in message]
    if in_parts:
        given.append(in_parts)
    if not given:
        return
    thoughts = [thought for thought in given if not is_blank(thought)]
    if not all(isinstance(thought, str) and thought == thoughts[0] for thought in thoughts):
        raise BadRecord(f"the reasoning of {where} is {shown(thoughts)}, but must be one text.")
    message["reasoning_content"] = thoughts[0] if thoughts else ""


def _message(given: Any, where: str, ignored: Collection[str]) -> tuple[str, Message]:
    """Return the role as the file spells it, and the message in the common form."""
    if not isinstance(given, dict):
        raise BadRecord(f"{where} is {shown(given)}, but must have a 'role' and a 'content'.")
    message = {
        key: value
        for key, value in given.items()
        if value is not None and key.lower() not in ignored
    }
    name = str(message.pop("role", message.pop("from", None))).strip().lower()
    content = message.pop("content", message.pop("value", None))
    role = _role(name, where)
    calls = read_calls(message.pop("tool_calls", None), where)
    calls += read_calls(message.pop("function_call", None), where)
    if name in _CALL_ROLES:
        calls += read_calls(content, where)
        content = None
    if calls and role != "assistant":
        raise BadRecord(
            f"{where} has tool calls and the role {name!r}. Only the assistant calls tools."
        )
    reasoning = ""
    if role == "tool" and _is_tool_data(content):
        content = json.dumps(as_written(content, where), ensure_ascii=False)
    elif isinstance(content, list):
        content, reasoning = _from_parts(content, where)
        reasoning = "" if "thinking" in ignored else reasoning
    for key in message:
        if key in _UNSUPPORTED and not is_blank(message[key]):
            raise BadRecord(f"{where} has {key!r}, and {_UNSUPPORTED[key]}. {how_to_ignore(key)}")
    _take_weight(message, role, where)
    _take_reasoning(message, reasoning, where)
    if content is None and calls:
        content = ""
    if not isinstance(content, str):
        raise BadRecord(f"the content of {where} is {shown(content)}, but must be text.")
    if calls:
        message["tool_calls"] = calls
    return name, {"role": role, "content": content, **message}


def read_messages(given: Any, key: str, ignored: Collection[str] = ()) -> list[Message]:
    """Return the messages in a record's field `key`, without the `ignored` keys."""
    listed = None if is_blank(given) else decoded(given, f"its {key!r}")
    if not isinstance(listed, list) or not listed:
        raise BadRecord(f"its {key!r} is {shown(given)}, but must be a list of messages.")
    messages: list[Message] = []
    for number, entry in enumerate(listed, 1):
        name, message = _message(entry, f"message {number}", ignored)
        last = messages[-1] if messages else {}
        calls = last.get("tool_calls", [])
        if name in _RESULT_ROLES and len(calls) == 1:
            message.setdefault("name", calls[0]["function"]["name"])
        # ShareGPT gives each call a message of its own. They join the turn before them, so that
        # the model doesn't learn to stop between its words and its calls.
        is_rest_of_turn = name in _CALL_ROLES and last.get("role") == "assistant"
        if (
            is_rest_of_turn
            and is_learned(message) == is_learned(last)
            and "reasoning_content" not in message
        ):
            last["tool_calls"] = calls + message["tool_calls"]
        else:
            messages.append(message)
    return messages


def read_history(fields: RecordFields) -> list[Message]:
    """Return the turns in `history`: Alpaca's pairs of request and answer, or messages."""
    history = fields.structured("history")
    if not history:
        return []
    if isinstance(history, list) and all(isinstance(entry, dict) for entry in history):
        return read_messages(history, "history", fields.ignored)
    is_pairs = isinstance(history, list) and all(
        isinstance(pair, list | tuple) and len(pair) == 2 for pair in history
    )
    if not is_pairs:
        raise BadRecord(
            f"its 'history' is {shown(history)}, but must be a list of [request, answer] pairs, or "
            "of messages. " + how_to_ignore("history")
        )
    messages = []
    for request, answer in history:
        messages += [{"role": "user", "content": request}, {"role": "assistant", "content": answer}]
    return read_messages(messages, "history")


def _variables(fields: RecordFields) -> dict[str, Any]:
    """Return the record's variables for the chat template."""
    given = fields.structured("chat_template_kwargs") or {}
    given = as_written(given, "its 'chat_template_kwargs'")
    if not isinstance(given, dict):
        raise BadRecord(f"its 'chat_template_kwargs' is {shown(given)}, but must be an object.")
    variables = {name: fields.get(name) for name in THINKING_SWITCHES} | given
    if isinstance(variables["enable_thinking"], str):  # As in CSV, where "false" would be true.
        text = variables["enable_thinking"].lower()
        variables["enable_thinking"] = decoded(text or None, "its 'enable_thinking'")
    variables["documents"] = fields.mappings("documents") or variables.get("documents")
    wanted = [name for name in variables if name.lower() not in fields.ignored]
    return {name: variables[name] for name in wanted if not is_blank(variables[name])}


def read_chat(messages: list[Message], fields: RecordFields) -> Chat:
    """Return a chat of these messages, with the record's tools and template variables."""
    return Chat(messages, read_tools(fields), _variables(fields))
