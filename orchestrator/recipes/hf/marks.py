"""Whether a template writes every part of a chat. Each part gets a mark of its own, which the text must then have.

Looking for the part itself would not do: a template may escape it, and a short one is found anywhere.
"""

from dataclasses import dataclass, replace
from typing import Any

from ...text import shorten
from .fields import BadRecord, how_to_ignore, is_blank, shown
from .messages import Chat, Message
from .tools import function_of

_SAID_KEYS = (
    "name",
    "tools",
    "functions",
    "function_calls",
    "tool_plan",
    "tool_responses",
    "documents",
)
"""The keys of a message, besides its content, reasoning and calls, that hold something for the model to read."""


def left_out(what: str, advice: str = "") -> BadRecord:
    """The refusal of a record that the template doesn't write whole."""
    return BadRecord(
        f"the model's chat template leaves out {what}. Use a model or a solver.chat_template that writes it. "
        + (advice or "Or remove the record.")
    )


def _said_keys(message: Message) -> list[str]:
    """A name says nothing new if it is the role, or that of the tool whose call a result answers."""
    keys = [key for key in _SAID_KEYS if key in message and not is_blank(message[key])]
    if "name" in keys and message["role"] in ("tool", str(message["name"]).lower()):
        keys.remove("name")
    return keys


def _unsaid_tools(chat: Chat) -> bool:
    """Whether there are tools that the system message doesn't list itself, as it does in Hermes's data."""
    first = chat.messages[0]
    system = first["content"] if first["role"] == "system" else ""
    functions = map(function_of, chat.tools or ())
    return not all(
        f'"{function.get("name")}"' in system.replace("'", '"') for function in functions
    )


def shape_of(chat: Chat) -> str:
    """Which parts a chat has, without what they say. Templates leave the same parts out of chats of one shape."""
    messages = [
        (
            message["role"],
            is_blank(message["content"]),
            len(message.get("tool_calls", ())),
            _said_keys(message),
        )
        for message in chat.messages
    ]
    variables = {
        name: len(value) if isinstance(value, list) else value
        for name, value in chat.variables.items()
    }
    return repr((messages, len(chat.tools or ()), _unsaid_tools(chat), variables))


@dataclass
class _Part:
    mark: str
    index: int
    """Of its message, or -1 for what belongs to the whole chat."""
    refusal: BadRecord
    is_reasoning: bool = False
    """Whether a template may drop it once its turn is past."""


class MarkedChat:
    """A copy of a chat, in `chat`, with a mark at the end of each part."""

    def __init__(self, chat: Chat) -> None:
        self._parts: list[_Part] = []
        self.chat = replace(
            chat, messages=[self._message(*entry) for entry in enumerate(chat.messages)]
        )
        if _unsaid_tools(chat):
            self.chat.tools = self._marked(
                chat.tools, -1, left_out("its 'tools'", how_to_ignore("tools"))
            )
        if "documents" in chat.variables:
            refusal = left_out("its 'documents'", how_to_ignore("documents"))
            documents = self._marked(chat.variables["documents"], -1, refusal)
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
        """The value with a new mark: on a text, on each member of a list, and on a mapping's name or text."""
        if isinstance(value, list):
            return [self._marked(member, index, refusal) for member in value]
        if isinstance(value, dict):
            keys = [
                key for key in ("function", "name", "text", "content", *value) if value.get(key)
            ]
            return (
                {**value, keys[0]: self._marked(value[keys[0]], index, refusal)} if keys else value
            )
        mark = f"orch{len(self._parts)}mark"
        self._parts.append(_Part(mark, index, refusal, is_reasoning))
        return f"{value}{mark}"

    def _message(self, index: int, message: Message) -> Message:
        marked, role = dict(message), message["role"]
        if not is_blank(message["content"]):
            refusal = left_out(f"the {role}'s message {shown(message['content'])}")
            # gpt-oss takes the words before a call for reasoning.
            marked["content"] = self._marked(
                message["content"], index, refusal, "tool_calls" in message
            )
        if "tool_calls" in message:
            marked["tool_calls"] = [
                self._marked(
                    call,
                    index,
                    left_out(f"the call of the tool {shorten(call['function']['name'])}"),
                )
                for call in message["tool_calls"]
            ]
        for key in _said_keys(message):
            refusal = left_out(
                f"the {key!r} of a message, {shown(message[key])}", how_to_ignore(key)
            )
            marked[key] = self._marked(message[key], index, refusal)
        return marked
