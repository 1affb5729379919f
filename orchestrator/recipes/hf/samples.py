"""From a record to text, in pieces that the loss counts or doesn't."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from ...errors import did_you_mean
from ...text import shorten, some

Message = dict[str, Any]
Template = Callable[[list[Message], bool, Any], str]
"""Renders messages, with or without the opening of an answer after them, and with the record's tools."""

_SYNONYMS = {
    "completion": ("response", "answer"),
    "output": ("response",),
    "input": ("context",),
    "messages": ("conversations",),
}
_ROLES = {"human": "user", "gpt": "assistant"}
_KNOWN_ROLES = ("system", "developer", "user", "assistant", "tool")
_TYPES = {dict: "a mapping", list: "a list", bool: "true or false", type(None): "null", str: "text"}


class BadRecord(Exception):
    """What is wrong with one record. Whoever reads the file adds where it is."""


class Piece(NamedTuple):
    text: str
    counts: bool


@dataclass
class Sample:
    format: str
    pieces: list[Piece]
    is_templated: bool = False
    """A chat template has written its special tokens. Otherwise the tokenizer's own go before and after it."""


class Fields:
    """A record's values, under the recipe's names for them, in any case."""

    def __init__(self, record: Any, renamed: Mapping[str, str | None]) -> None:
        if not isinstance(record, dict):
            raise BadRecord(f"it is {_TYPES.get(type(record), 'a number')}, but must be an object with fields.")
        self._record, self._renamed = record, renamed
        self._keys = {key.strip().lower(): key for key in record}

    def _key(self, name: str) -> str | None:
        names = [given] if (given := self._renamed.get(name)) else [name, *_SYNONYMS.get(name, ())]
        keys = (one if one in self._record else self._keys.get(one.lower()) for one in names)
        return next((key for key in keys if key is not None and self._record[key] is not None), None)

    def get(self, name: str) -> Any:
        return None if (key := self._key(name)) is None else self._record[key]

    def is_renamed(self, name: str) -> bool:
        return bool(self._renamed.get(name))

    def listed(self) -> str:
        return shorten(some(key for key, value in self._record.items() if value is not None), 200) or "nothing"

    def require(self, name: str) -> Any:
        if (value := self.get(name)) is None:
            wanted = self._renamed.get(name) or name
            raise BadRecord(
                f"it has no {wanted!r}, only: {self.listed()}. Add it, or set solver.fields.{name} to its name here."
            )
        return value

    def text(self, name: str, may_be_empty: bool = False) -> str:
        value = self.require(name)
        if isinstance(value, int | float) and not isinstance(value, bool) and value == value:
            return str(value)
        if not isinstance(value, str):
            raise BadRecord(f"its {self._key(name)!r} is {shorten(repr(value), 60)}, but must be text.")
        if not (may_be_empty or value.strip()):
            raise BadRecord(f"its {self._key(name)!r} is empty. Fill it in, or remove the record.")
        return value


def _message(given: Any, number: int) -> Message:
    if not isinstance(given, dict):
        raise BadRecord(f"message {number} is {shorten(repr(given), 60)}, but must have a 'role' and a 'content'.")
    message = {key: value for key, value in given.items() if value is not None}
    role, content = message.pop("role", message.pop("from", None)), message.pop("content", message.pop("value", None))
    role = _ROLES.get(name := str(role).strip().lower(), name)
    if role not in _KNOWN_ROLES:
        raise BadRecord(
            f"message {number} has the role {shorten(name)!r}.{did_you_mean(role, _KNOWN_ROLES)} "
            f"Use one of: {', '.join(_KNOWN_ROLES)}."
        )
    if isinstance(content, list) and all(isinstance(one, dict) and isinstance(one.get("text"), str) for one in content):
        content = "".join(part["text"] for part in content)
    content = "" if content is None and "tool_calls" in message else content
    if not isinstance(content, str):
        raise BadRecord(f"the content of message {number} is {shorten(repr(content), 60)}, but must be text.")
    return {"role": role, "content": content, **message}


def _messages(given: Any, name: str) -> list[Message]:
    if not isinstance(given, list) or not given:
        raise BadRecord(
            f"its {name!r} is {shorten(repr(given), 60)}, but must be a list of messages. Chats need JSONL, JSON or "
            "Parquet."
        )
    return [_message(one, number) for number, one in enumerate(given, 1)]


@dataclass
class Layouts:
    """The four formats. Without a `template`, instructions have a plain layout, and chats are refused."""

    format: str
    renamed: Mapping[str, str | None]
    template: Template | None

    def format_of(self, fields: Fields) -> str | None:
        """Fields that the config has named are looked for first."""
        if self.format != "auto":
            return self.format
        marks = {"messages": "chat", "instruction": "instruction", "prompt": "completion", "text": "text"}
        if named := [name for name in marks if fields.is_renamed(name)]:
            return marks[named[0]]
        marks |= {"output": "instruction", "completion": "completion"}  # For a record that lacks its other half.
        return next((marks[name] for name in marks if fields.get(name) is not None), None)

    def _render(self, messages: list[Message], opens_answer: bool, fields: Fields) -> str:
        if self.template is None:
            raise BadRecord("it is a chat, and the model has no chat template. Set solver.chat_template.")
        return self.template(messages, opens_answer, fields.get("tools"))

    def _context(self, fields: Fields, format: str) -> list[Message] | str:
        """What comes before the answer."""
        system = [{"role": "system", "content": fields.text("system")}] if fields.get("system") else []
        opening = "".join(f"{message['content']}\n\n" for message in system)
        if format == "chat" and (fields.get("messages") is not None or fields.get("prompt") is None):
            return [*system, *_messages(fields.require("messages"), "messages")]
        if format == "instruction":
            request = fields.text("instruction" if fields.get("instruction") is not None else _prompt_name(fields))
            extra = fields.text("input", may_be_empty=True) if fields.get("input") is not None else ""
            if self.template:
                return [*system, {"role": "user", "content": f"{request}\n\n{extra}" if extra.strip() else request}]
            middle = f"### Input:\n{extra}\n\n" if extra.strip() else ""
            return f"{opening}### Instruction:\n{request}\n\n{middle}### Response:\n"
        if isinstance(fields.require("prompt"), list):
            return [*system, *_messages(fields.get("prompt"), "prompt")]
        if format == "chat":
            return [*system, {"role": "user", "content": fields.text("prompt")}]
        return opening + fields.text("prompt")

    def _chat(self, messages: list[Message], first: int, fields: Fields) -> list[Sample]:
        """The assistant's turns count from message `first` on.

        Some templates rewrite earlier turns, as by dropping their reasoning. Each such turn gets a sample of its own.
        """
        samples: list[Sample] = []
        so_far = None
        for index in (i for i in range(first, len(messages)) if messages[i]["role"] == "assistant"):
            if index == 0:
                continue  # A greeting that nothing asks for.
            whole = self._render(messages[: index + 1], False, fields)
            before = os.path.commonprefix([self._render(messages[:index], True, fields), whole])  # noqa: RUF071
            if so_far is None or not before.startswith(so_far):
                samples.append(Sample("chat", [], is_templated=True))
                so_far = ""
            answer = whole[len(before) :]
            # Generation stops at the token that closes a turn, so the line break after that is not the model's.
            answer = answer.rstrip() if answer.rstrip().endswith(">") else answer
            samples[-1].pieces += [Piece(before[len(so_far) :], False), Piece(answer, True)]
            so_far = before + answer
        if not samples:
            raise BadRecord("it has no answer of the assistant to learn from. Add one, or remove the record.")
        return samples

    def _answered(self, fields: Fields, format: str, answer: str) -> list[Sample]:
        if isinstance(fields.require(answer), list):
            turns = _messages(fields.get(answer), answer)
            context = [] if turns[0]["role"] != "assistant" else self._context(fields, "chat")
            assert isinstance(context, list)
            return self._chat([*context, *turns], len(context) or len(turns) - 1, fields)
        context = self._context(fields, format)
        if isinstance(context, str):
            return [Sample(format, [Piece(context, False), Piece(fields.text(answer), True)])]
        return self._chat([*context, {"role": "assistant", "content": fields.text(answer)}], len(context), fields)

    def supervised(self, record: Any) -> list[Sample]:
        if isinstance(record, str) and self.format in ("auto", "text"):
            return [Sample("text", [Piece(record, True)])]
        fields = Fields(record, self.renamed)
        match format := self.format_of(fields):
            case None:
                raise BadRecord(
                    f"it has none of messages, instruction, prompt and text, only: {fields.listed()}. Say which "
                    "is which, as in solver.fields.prompt=question solver.fields.completion=answer."
                )
            case "text":
                return [Sample("text", [Piece(fields.text("text"), True)])]
            case "chat" if fields.get("messages") is not None or fields.get("prompt") is None:
                context = self._context(fields, "chat")
                assert isinstance(context, list)
                return self._chat(context, 0, fields)
        is_output = format == "instruction" and (fields.get("output") is not None or fields.get("completion") is None)
        return self._answered(fields, format, "output" if is_output else "completion")

    def preferred(self, record: Any) -> list[Sample]:
        """The chosen answer, then the rejected one."""
        fields = Fields(record, self.renamed)
        format = self.format_of(fields)
        chosen, rejected = (
            self._answered(fields, "completion" if format in (None, "text") else str(format), name)
            for name in ("chosen", "rejected")
        )
        if len(chosen) > 1 or len(rejected) > 1:
            raise BadRecord("its answer has several turns, which the model's template rewrites. Keep one.")
        return [*chosen, *rejected]

    def prompt(self, given: Any, trained_on: str | None) -> Sample:
        """What the model is to continue. Bare text is laid out as the training data's prompts were."""
        if isinstance(given, str):
            if trained_on not in ("instruction", "chat"):
                return Sample("completion", [Piece(given, False)])
            fields, format = Fields({"prompt": given}, {}), trained_on
        else:
            fields = Fields(given, self.renamed)
            if (found := self.format_of(fields)) is None:
                raise BadRecord(f"it has none of messages, instruction, prompt and text, only: {fields.listed()}.")
            format = found
        context = fields.text("text") if format == "text" else self._context(fields, format)
        if isinstance(context, str):
            return Sample(format, [Piece(context, False)])
        asked = context[:-1] if len(context) > 1 and context[-1]["role"] == "assistant" else context
        return Sample("chat", [Piece(self._render(asked, True, fields), False)], is_templated=True)


def _prompt_name(fields: Fields) -> str:
    return "prompt" if fields.get("prompt") is not None else "instruction"
