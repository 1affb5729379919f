"""Laying a record out as text, in pieces that the loss counts or doesn't."""

import re
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Protocol

from . import prompts, transcripts
from .fields import BadRecord, RecordFields, how_to_ignore
from .messages import Chat, Message, is_empty, is_learned, read_chat, read_messages
from .tools import restore_integers

_SIDES = ("chosen", "rejected")
_FORMAT_BY_REQUEST = {
    "messages": "chat",
    "instruction": "instruction",
    "prompt": "completion",
    "text": "text",
}
# The answers' fields tell the format of a record that lacks its request, for the error to name.
_FORMAT_BY_FIELD = _FORMAT_BY_REQUEST | {"output": "instruction", "completion": "completion"}


class ChatRenderer(Protocol):
    """What the layouts need of a chat template."""

    def prompt(self, chat: Chat) -> str:
        """Return the text from which the model writes the next turn."""

    def turns(self, chat: Chat, learned: list[int]) -> Iterable[tuple[str, str]]:
        """For each index in `learned`, give the text before that turn and the turn's text."""


class Piece(NamedTuple):
    """A stretch of a sample's text, and whether the loss counts it."""

    text: str
    counts: bool


@dataclass
class Sample:
    """The text of one sequence to train on."""

    format: str
    pieces: list[Piece]
    is_templated: bool = False
    """Whether a chat template has written its special tokens. If not, the tokenizer's are added."""


@dataclass
class Layouts:
    """Turns records into samples, in the formats text, completion, instruction and chat.

    Without a `template`, instructions have a plain layout, and chats are refused.
    """

    format: str
    renamed: Mapping[str, str | None]
    template: ChatRenderer | None
    ignored: Collection[str] = ()
    """The fields of records, and the keys of messages, that are read as if they weren't there."""

    def supervised(self, record: Any) -> list[Sample]:
        """Lay out a record for supervised fine-tuning.

        Args:
            record: A line of text, or a dict with the fields of one of the formats.

        Returns:
            One sample, or several if the chat template rewrites earlier turns.

        Raises:
            BadRecord: If a field is missing, or would be left out.
        """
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
        """Lay out a preference pair.

        Args:
            record: A dict with `chosen` and `rejected`, and mostly a prompt.

        Returns:
            The chosen answer's sample, then the rejected one's.

        Raises:
            BadRecord: If a field is missing, or would be left out.
        """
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
        """Lay out an input to continue. Bare text takes the format that was `trained_on`."""
        if isinstance(given, str):
            if trained_on not in ("instruction", "chat"):
                return Sample("completion", [Piece(given, False)])
            fields, format = RecordFields({"prompt": given}, {}), trained_on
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
        text = self._require_template().prompt(chat)
        return Sample("chat", [Piece(text, False)], is_templated=True)

    def format_of(self, fields: RecordFields) -> str | None:
        """Return the record's format, or None if no field tells."""
        if self.format != "auto":
            return self.format
        for name, format in _FORMAT_BY_REQUEST.items():
            if fields.is_renamed(name):
                return format
        for name, format in _FORMAT_BY_FIELD.items():
            if fields.get(name) is not None:
                return format
        return None

    def _fields(self, record: Any) -> RecordFields:
        fields = RecordFields(record, self.renamed, self.ignored)
        fields.refuse_media()
        return fields

    def _require_format(self, fields: RecordFields) -> str:
        format = self.format_of(fields)
        if format is None:
            raise BadRecord(
                f"it has none of messages, instruction, prompt and text, only: {fields.listed()}. "
                "Say which is which, as in solver.fields.prompt=question "
                "solver.fields.completion=answer."
            )
        return format

    def _require_template(self) -> ChatRenderer:
        if self.template is None:
            raise BadRecord(
                "it is a chat, and the model has no chat template. Set solver.chat_template."
            )
        return self.template

    def _is_chat(self, fields: RecordFields, format: str) -> bool:
        """Whether the record's prompt goes through the template."""
        if prompts.asks_in_messages(fields, format):
            return True
        return format == "instruction" and self.template is not None

    def _samples(self, chat: Chat, first: int) -> list[Sample]:
        """Lay out a chat, in which the assistant's turns count from message `first` on.

        If the template rewrites earlier turns, as by dropping their reasoning, each gets a sample.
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
        """Lay out both sides of a pair, as one sample each."""
        chosen, rejected = (
            self._samples(replace(chat, messages=messages), first) for messages in sides
        )
        if len(chosen) > 1 or len(rejected) > 1:
            raise BadRecord(
                "its answer has several turns, which the model's template rewrites. Keep one."
            )
        return [*chosen, *rejected]

    def _chat_pair(self, fields: RecordFields, format: str, has_turns: bool) -> list[Sample]:
        """Lay out two answers to a chat, or two conversations from where they part."""
        chat = prompts.chat_prompt(fields, format, may_lack_request=has_turns)
        answers = [_turns(fields, name) for name in _SIDES]
        sides = [prompts.joined(chat.messages, turns, fields) for turns in answers]
        if prompts.has_prompt(fields) and not any(map(prompts.is_transcript, answers)):
            return self._pair(chat, sides, len(chat.messages))
        return self._pair(chat, sides, transcripts.shared_turns(*sides))

    def _dialogues(self, fields: RecordFields) -> list[Sample]:
        """Lay out two HH transcripts, through the template unless the layout is plain."""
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


ToSamples = Callable[[Layouts, Any], list[Sample]]
"""A recipe's `to_samples`."""


def _text(fields: RecordFields) -> Sample:
    """Lay out a `text` record. Its system text goes first, unless the text has it."""
    text, opening = fields.text("text"), prompts.system_opening(fields)
    if opening.strip() in text:
        return Sample("text", [Piece(text, True)])
    return Sample("text", [Piece(opening, False), Piece(text, True)])


def _refuse_text_with_answer(fields: RecordFields) -> None:
    """Refuse a record whose `text` seems to be only the prompt of another field."""
    advice = (
        "If 'text' is the prompt, set solver.fields.prompt=text, "
        "and if it is all, solver.format=text."
    )
    text = fields.text("text")
    prompts.refuse_unread(fields, "input", [text], advice)
    prompts.refuse_chat_fields(fields)
    for name in ("output", "completion"):
        # A question may well mention its answer, but doesn't end in it.
        answers = fields.filled(name).values()
        is_last = all(_ends_in(text, str(answer).strip()) for answer in answers)
        prompts.refuse_unread(fields, name, [text] if is_last else [], advice)


def _ends_in(text: str, answer: str) -> bool:
    """Whether nothing but punctuation and special tokens follows the answer."""
    return not re.search(r"\w", re.sub(r"<[^<>]*>", "", text.rpartition(answer)[2]))


def _refuse_weight(fields: RecordFields) -> None:
    """Refuse a record that asks for a weight of its own in the loss."""
    for key, value in fields.filled("weight").items():
        with suppress(ValueError, TypeError, OverflowError):  # Only a number is a weight.
            if float(value) != 1:
                raise BadRecord(
                    f"it has {key}={value}, but all records weigh the same. "
                    "Remove or repeat the record instead. " + how_to_ignore(key)
                )


def _refuse_bad_example(fields: RecordFields) -> None:
    """Refuse an answer that unpaired preference data, as for KTO, marks as bad."""
    for key, value in fields.filled("label").items():
        if str(value).strip().lower() == "false":
            raise BadRecord(
                f"it has {key}=false, which marks an answer to avoid, and sft would learn it. "
                "Remove the record. " + how_to_ignore(key)
            )


def _answer_name(fields: RecordFields, format: str) -> str:
    """Return the answer's field. `output` and `completion` stand in for each other."""
    usual, other = ("output", "completion") if format == "instruction" else ("completion", "output")
    return other if fields.get(usual) is None and fields.get(other) is not None else usual


def _learned(messages: list[Message], first: int) -> list[int]:
    """Return the indexes of the turns to learn from `first` on. A greeting at 0 is not one."""
    return [index for index in range(max(first, 1), len(messages)) if is_learned(messages[index])]


def _turns(fields: RecordFields, name: str) -> list[Message]:
    """Return an answer as messages, whether the record has it as text or as messages."""
    listed = fields.messages(name)
    if listed is None:
        return [{"role": "assistant", "content": fields.text(name)}]
    return read_messages(listed, name, fields.ignored)


def _conversation(fields: RecordFields, format: str, answer_name: str) -> tuple[Chat, int]:
    """Return all of an `sft` record as a chat, and the index from which its turns count."""
    has_turns = fields.messages(answer_name) is not None
    chat = prompts.chat_prompt(fields, format, may_lack_request=has_turns)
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
    elif not has_turns:
        answers = [
            message["content"] for message in chat.messages if message["role"] == "assistant"
        ]
        prompts.refuse_unread(fields, answer_name, answers, "Put it in the assistant's message.")
    texts = (
        message.get(key, "")
        for message in chat.messages
        for key in ("content", "reasoning_content")
    )
    prompts.refuse_unread(fields, "reasoning", texts, "Move it into the assistant's message.")
    if any(is_empty(chat.messages[index]) for index in _learned(chat.messages, first)):
        raise BadRecord(
            'an answer of the assistant is empty. Fill it in, or give its message "weight": 0.'
        )
    return chat, first


def _plain_dialogue(opening: str, text: str, first: int) -> Sample:
    """Lay out a transcript as written. The assistant's words count from turn `first` on."""
    pieces = []
    for index, (label, words) in enumerate(transcripts.dialogue_turns(text)):
        opening += label
        if index >= first and label.endswith("Assistant:"):
            pieces += [Piece(opening, False), Piece(words, True)]
            opening = ""
        else:
            opening += words
    return Sample("completion", pieces)


def _continuations(fields: RecordFields) -> list[Sample]:
    """Lay out two texts that have no prompt beside them: their shared start is the prompt."""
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
