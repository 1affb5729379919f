"""Checking that a chat template writes every part of a chat.

Each part gets a unique mark, which the rendered text must then have. Looking for the part itself
would not do: a template may escape it, and a short one is found anywhere.
"""

from dataclasses import dataclass, replace
from typing import Any

from ...text import shorten
from .fields import BadRecord, how_to_ignore, is_blank, shown
from .messages import Chat, Message
from .tools import function_of

_EXTRA_KEYS = (
    "name",
    "tools",
    "functions",
    "function_calls",
    "tool_plan",
    "tool_responses",
    "documents",
)
"""The keys of a message, besides content, reasoning and calls, that the model is meant to read."""
_WHOLE_CHAT = -1


def left_out(what: str, advice: str = "") -> BadRecord:
    """Return the error for a record that the template doesn't write whole."""
    return BadRecord(
        f"the model's chat template leaves out {what}. "
        "Use a model or a solver.chat_template that writes it. "
        + (advice or "Or remove the record.")
    )


def _extra_keys(message: Message) -> list[str]:
    """Return the keys of a message, besides content and calls, that the template must write.

    A name says nothing new if it is the role, or that of the tool whose call a result answers.
    """
    keys = [key for key in _EXTRA_KEYS if key in message and not is_blank(message[key])]
    if "name" in keys and message["role"] in ("tool", str(message["name"]).lower()):
        keys.remove("name")
    return keys


def _has_unlisted_tools(chat: Chat) -> bool:
    """Whether some tool isn't listed in the system message, as all are in Hermes's data."""
    first = chat.messages[0]
    system = first["content"] if first["role"] == "system" else ""
    functions = map(function_of, chat.tools or ())
    return not all(
        f'"{function.get("name")}"' in system.replace("'", '"') for function in functions
    )


def shape_of(chat: Chat) -> str:
    """Return which parts a chat has. A template leaves the same out of all chats of one shape."""
    messages = [
        (
            message["role"],
            is_blank(message["content"]),
            len(message.get("tool_calls", ())),
            _extra_keys(message),
        )
        for message in chat.messages
    ]
    variables = {
        name: len(value) if isinstance(value, list) else value
        for name, value in chat.variables.items()
    }
    return repr((messages, len(chat.tools or ()), _has_unlisted_tools(chat), variables))


@dataclass
class _Part:
    """A marked part of a chat, with the error for a template that leaves it out."""

    mark: str
    index: int
    """The index of its message, or `_WHOLE_CHAT`."""
    refusal: BadRecord
    is_reasoning: bool = False
    """Whether a template may drop it once its turn is past."""


class MarkedChat:
    """A copy of a chat, in `chat`, with a mark at the end of each part."""

    def __init__(self, chat: Chat) -> None:
        self._parts: list[_Part] = []
        messages = [self._message(index, message) for index, message in enumerate(chat.messages)]
        self.chat = replace(chat, messages=messages)
        if _has_unlisted_tools(chat):
            refusal = left_out("its 'tools'", how_to_ignore("tools"))
            self.chat.tools = self._marked(chat.tools, _WHOLE_CHAT, refusal)
        if "documents" in chat.variables:
            refusal = left_out("its 'documents'", how_to_ignore("documents"))
            documents = self._marked(chat.variables["documents"], _WHOLE_CHAT, refusal)
            self.chat.variables = {**chat.variables, "documents": documents}

    def require_prompt(self, text: str, index: int) -> None:
        """Refuse the chat unless `text` has all that comes before message `index`."""
        for part in self._parts:
            if part.index < index and not part.is_reasoning and part.mark not in text:
                raise part.refusal

    def require_turn(self, text: str, index: int) -> None:
        """Refuse the chat unless `text` has all of message `index`."""
        for part in self._parts:
            if part.index == index and part.mark not in text:
                raise part.refusal

    def _marked(
        self, value: Any, index: int, refusal: BadRecord, is_reasoning: bool = False
    ) -> Any:
        """Return the value with a mark on its text, its members, or its name or text key."""
        if isinstance(value, list):
            return [self._marked(member, index, refusal) for member in value]
        if isinstance(value, dict):
            for key in ("function", "name", "text", "content", *value):
                if value.get(key):
                    return {**value, key: self._marked(value[key], index, refusal)}
            return value
        mark = f"orch{len(self._parts)}mark"
        self._parts.append(_Part(mark, index, refusal, is_reasoning))
        return f"{value}{mark}"

    def _message(self, index: int, message: Message) -> Message:
        marked = dict(message)
        if not is_blank(message["content"]):
            refusal = left_out(f"the {message['role']}'s message {shown(message['content'])}")
            # gpt-oss takes the words before a call for reasoning.
            is_reasoning = "tool_calls" in message
            marked["content"] = self._marked(message["content"], index, refusal, is_reasoning)
        if "tool_calls" in message:
            marked["tool_calls"] = []
            for call in message["tool_calls"]:
                refusal = left_out(f"the call of the tool {shorten(call['function']['name'])}")
                marked["tool_calls"].append(self._marked(call, index, refusal))
        for key in _extra_keys(message):
            refusal = left_out(
                f"the {key!r} of a message, {shown(message[key])}", how_to_ignore(key)
            )
            marked[key] = self._marked(message[key], index, refusal)
        return marked
