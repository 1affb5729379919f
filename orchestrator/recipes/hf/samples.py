"""From a record to text, in pieces that the loss counts or doesn't."""

import re
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Protocol

from . import prompts, transcripts
from .fields import BadRecord, Fields, how_to_ignore
from .messages import Chat, Message, is_empty, is_learned, read_chat, read_messages
from .tools import restore_integers

_SIDES = ("chosen", "rejected")


class Template(Protocol):
    """What the layouts need of a chat template."""

    def prompt(self, chat: Chat) -> str:
        """The text from which the model writes the next turn."""

    def turns(self, chat: Chat, learned: list[int]) -> Iterable[tuple[str, str]]:
        """For each index in `learned`, the text before that turn, and what the model is to write."""


class Piece(NamedTuple):
    text: str
    counts: bool


@dataclass
class Sample:
    format: str
    pieces: list[Piece]
    is_templated: bool = False
    """A chat template has written its special tokens. Otherwise the tokenizer's own go before and after it."""


@dataclass
class Layouts:
    """The four formats. Without a `template`, instructions have a plain layout, and chats are refused."""

    format: str
    renamed: Mapping[str, str | None]
    template: Template | None
    ignored: Collection[str] = ()
    """The fields of records, and the keys of messages, that are read as if they weren't there."""

    def supervised(self, record: Any) -> list[Sample]:
        """What a record teaches: one sample, or several if the template rewrites earlier turns."""
        if isinstance(record, str) and self.format in ("auto", "text"):
            return [Sample("text", [Piece(record, True)])]
        fields = self._fields(record)
        format = self._require_format(fields)
        _refuse_weight(fields)
        if format == "text":
            if self.format == "auto" and not fields.is_renamed("text"):
                _refuse_text_with_answer(fields)
            return [_text(fields)]
        _refuse_bad_example(fields)
        name = _answer_name(fields, format)
        has_turns = fields.messages(name) is not None
        if has_turns or self._is_chat(fields, format):
            return self._samples(*_conversation(fields, format, name))
        prompt, answer = prompts.plain_prompt(fields, format), fields.text(name)
        prompts.refuse_unread(fields, "reasoning", [answer], "Put it in the answer.")
        return [Sample(format, [Piece(prompt, False), Piece(answer, True)])]

    def preferred(self, record: Any) -> list[Sample]:
        """The chosen answer, then the rejected one."""
        fields = self._fields(record)
        _refuse_weight(fields)
        format = self.format_of(fields)
        if format is None or format == "text":
            format = "completion"
        has_turns = any(fields.messages(name) is not None for name in _SIDES)
        if not has_turns and all(transcripts.is_dialogue(fields.text(name)) for name in _SIDES):
            return self._dialogues(fields)
        if has_turns or self._is_chat(fields, format):
            return self._chat_pair(fields, format, has_turns)
        if format == "completion" and fields.get("prompt") is None:
            return _continuations(fields)
        prompt = prompts.plain_prompt(fields, format)
        return [
            Sample(format, [Piece(prompt, False), Piece(fields.text(name), True)])
            for name in _SIDES
        ]

    def prompt(self, given: Any, trained_on: str | None) -> Sample:
        """What the model is to continue. Bare text is laid out as the training data's prompts were."""
        if isinstance(given, str):
            if trained_on not in ("instruction", "chat"):
                return Sample("completion", [Piece(given, False)])
            fields, format = Fields({"prompt": given}, {}), trained_on
        else:
            fields = self._fields(given)
            format = self._require_format(fields)
        if format == "text":
            return Sample(format, [Piece(piece.text, False) for piece in _text(fields).pieces])
        if not self._is_chat(fields, format):
            return Sample(format, [Piece(prompts.plain_prompt(fields, format), False)])
        chat = prompts.chat_prompt(fields, format)
        if len(chat.messages) > 1 and chat.messages[-1]["role"] == "assistant":
            chat.messages.pop()
        restore_integers(chat.messages, chat.tools)
        return Sample(
            "chat", [Piece(self._require_template().prompt(chat), False)], is_templated=True
        )

    def format_of(self, fields: Fields) -> str | None:
        """Fields that the config has named are looked for first."""
        if self.format != "auto":
            return self.format
        marks = {
            "messages": "chat",
            "instruction": "instruction",
            "prompt": "completion",
            "text": "text",
        }
        if named := [name for name in marks if fields.is_renamed(name)]:
            return marks[named[0]]
        marks |= {
            "output": "instruction",
            "completion": "completion",
        }  # For a record that lacks its other half.
        return next((marks[name] for name in marks if fields.get(name) is not None), None)

    def _fields(self, record: Any) -> Fields:
        fields = Fields(record, self.renamed, self.ignored)
        fields.refuse_media()
        return fields

    def _require_format(self, fields: Fields) -> str:
        format = self.format_of(fields)
        if format is None:
            raise BadRecord(
                f"it has none of messages, instruction, prompt and text, only: {fields.listed()}. Say which "
                "is which, as in solver.fields.prompt=question solver.fields.completion=answer."
            )
        return format

    def _require_template(self) -> Template:
        if self.template is None:
            raise BadRecord(
                "it is a chat, and the model has no chat template. Set solver.chat_template."
            )
        return self.template

    def _is_chat(self, fields: Fields, format: str) -> bool:
        """Whether the record's prompt goes through the template."""
        return prompts.asks_in_messages(fields, format) or (
            format == "instruction" and self.template is not None
        )

    def _samples(self, chat: Chat, first: int) -> list[Sample]:
        """The assistant's turns count from message `first` on.

        Some templates rewrite earlier turns, as by dropping their reasoning. Each such turn gets a sample of its own.
        """
        learned = _learned(chat.messages, first)
        if not learned:
            raise BadRecord(
                "it has no answer of the assistant to learn from. Add one, or remove the record."
            )
        restore_integers(chat.messages, chat.tools)
        samples: list[Sample] = []
        so_far = ""
        for before, answer in self._require_template().turns(chat, learned):
            if not samples or not before.startswith(so_far):
                samples.append(Sample("chat", [], is_templated=True))
                so_far = ""
            samples[-1].pieces += [Piece(before[len(so_far) :], False), Piece(answer, True)]
            so_far = before + answer
        return samples

    def _pair(self, chat: Chat, sides: list[list[Message]], first: int) -> list[Sample]:
        chosen, rejected = (
            self._samples(replace(chat, messages=messages), first) for messages in sides
        )
        if len(chosen) > 1 or len(rejected) > 1:
            raise BadRecord(
                "its answer has several turns, which the model's template rewrites. Keep one."
            )
        return [*chosen, *rejected]

    def _chat_pair(self, fields: Fields, format: str, has_turns: bool) -> list[Sample]:
        """A pair of answers to a chat, or of whole conversations, which count from where they part."""
        chat = prompts.chat_prompt(fields, format, may_lack_request=has_turns)
        answers = [_turns(fields, name) for name in _SIDES]
        sides = [prompts.joined(chat.messages, turns, fields) for turns in answers]
        if prompts.has_prompt(fields) and not any(map(prompts.is_transcript, answers)):
            return self._pair(chat, sides, len(chat.messages))
        return self._pair(chat, sides, transcripts.shared_turns(*sides))

    def _dialogues(self, fields: Fields) -> list[Sample]:
        """A pair of HH's transcripts. They go through the template, unless there is none or the format is plain."""
        texts = [fields.text(name) for name in _SIDES]
        for name in ("prompt", "instruction", "input", "messages", "history"):
            prompts.refuse_unread(fields, name, texts, "Put it in both transcripts.")
        sides = [transcripts.dialogue_messages(text) for text in texts]
        if self.format == "completion" or (self.template is None and self.format != "chat"):
            prompts.refuse_chat_fields(fields)
            first = transcripts.shared_turns(*sides)
            return [_plain_dialogue(prompts.system_opening(fields), text, first) for text in texts]
        sides = [prompts.with_system(fields, messages) for messages in sides]
        return self._pair(read_chat([], fields), sides, transcripts.shared_turns(*sides))


def _text(fields: Fields) -> Sample:
    text, opening = fields.text("text"), prompts.system_opening(fields)
    if opening.strip() in text:
        return Sample("text", [Piece(text, True)])
    return Sample("text", [Piece(opening, False), Piece(text, True)])


def _refuse_text_with_answer(fields: Fields) -> None:
    advice = "If 'text' is the prompt, set solver.fields.prompt=text, and if it is all, solver.format=text."
    text = fields.text("text")
    prompts.refuse_unread(fields, "input", [text], advice)
    prompts.refuse_chat_fields(fields)
    for name in (
        "output",
        "completion",
    ):  # A question may well mention its answer, but doesn't end in it.
        is_last = all(
            _ends_in(text, str(answer).strip()) for answer in fields.filled(name).values()
        )
        prompts.refuse_unread(fields, name, [text] if is_last else [], advice)


def _ends_in(text: str, answer: str) -> bool:
    """Whether nothing but punctuation and special tokens follows the answer."""
    return not re.search(r"\w", re.sub(r"<[^<>]*>", "", text.rpartition(answer)[2]))


def _refuse_weight(fields: Fields) -> None:
    for key, value in fields.filled("weight").items():
        with suppress(
            ValueError, TypeError, OverflowError
        ):  # What is not a number weighs nothing in a loss.
            if float(value) != 1:
                raise BadRecord(
                    f"it has {key}={value}, but all records weigh the same. Remove or repeat the record instead. "
                    + how_to_ignore(key)
                )


def _refuse_bad_example(fields: Fields) -> None:
    """Unpaired preference data, as for KTO, marks the answers to avoid."""
    for key, value in fields.filled("label").items():
        if str(value).strip().lower() == "false":
            raise BadRecord(
                f"it has {key}=false, which marks an answer to avoid, and sft would learn it. Remove the record. "
                + how_to_ignore(key)
            )


def _answer_name(fields: Fields, format: str) -> str:
    """An `output` and a `completion` stand in for each other where the format's own is missing."""
    own, other = ("output", "completion") if format == "instruction" else ("completion", "output")
    return other if fields.get(own) is None and fields.get(other) is not None else own


def _learned(messages: list[Message], first: int) -> list[int]:
    """The assistant's turns from message `first` on, except a greeting that nothing asks for."""
    return [index for index in range(max(first, 1), len(messages)) if is_learned(messages[index])]


def _turns(fields: Fields, name: str) -> list[Message]:
    """An answer, which the record has as text or as messages."""
    listed = fields.messages(name)
    if listed is None:
        return [{"role": "assistant", "content": fields.text(name)}]
    return read_messages(listed, name, fields.ignored)


def _conversation(fields: Fields, format: str, answer_name: str) -> tuple[Chat, int]:
    """All of an `sft` record, and the message from which the assistant's turns count."""
    chat = prompts.chat_prompt(
        fields, format, may_lack_request=fields.messages(answer_name) is not None
    )
    is_whole = format == "chat" and fields.get("messages") is not None
    first = 0 if is_whole or fields.structured("history") else len(chat.messages)
    if not is_whole or (fields.filled(answer_name) and chat.messages[-1]["role"] != "assistant"):
        turns = _turns(fields, answer_name)
        reasoning = fields.optional_text("reasoning")
        if reasoning.strip() not in turns[-1]["content"]:
            turns[-1].setdefault("reasoning_content", reasoning)
        chat.messages = prompts.joined(chat.messages, turns, fields)
        if prompts.is_transcript(turns):
            first = len(chat.messages) - 1
    elif fields.messages(answer_name) is None:
        answers = [
            message["content"] for message in chat.messages if message["role"] == "assistant"
        ]
        prompts.refuse_unread(fields, answer_name, answers, "Put it in the assistant's message.")
    said = (
        message.get(key, "")
        for message in chat.messages
        for key in ("content", "reasoning_content")
    )
    prompts.refuse_unread(fields, "reasoning", said, "Move it into the assistant's message.")
    if any(is_empty(chat.messages[index]) for index in _learned(chat.messages, first)):
        raise BadRecord(
            'an answer of the assistant is empty. Fill it in, or give its message "weight": 0.'
        )
    return chat, first


def _plain_dialogue(opening: str, text: str, first: int) -> Sample:
    """A transcript as it is written, with the assistant's words counted from turn `first` on."""
    pieces = []
    for index, (label, said) in enumerate(transcripts.dialogue_turns(text)):
        opening += label
        if index >= first and label.endswith("Assistant:"):
            pieces += [Piece(opening, False), Piece(said, True)]
            opening = ""
        else:
            opening += said
    return Sample("completion", pieces)


def _continuations(fields: Fields) -> list[Sample]:
    """A pair of texts with no prompt beside them, so that their shared start is the prompt."""
    texts = [fields.text(name) for name in _SIDES]
    shared = transcripts.shared_words(*texts)
    read = [*texts, fields.optional_text("system")]
    # Two answers may well begin alike, while their prompt is in a field of another name.
    has_other_prose = any(
        transcripts.is_prose(text) and text not in read for text in fields.texts()
    )
    if not shared or has_other_prose or fields.is_renamed("prompt"):
        raise fields.missing("prompt")
    prompts.refuse_unread(fields, "input", texts, "Set solver.fields.prompt to it.")
    prompts.refuse_chat_fields(fields)
    prompt = Piece(prompts.system_opening(fields) + shared, False)
    return [Sample("completion", [prompt, Piece(text[len(shared) :], True)]) for text in texts]
