"""Splitting a rendered chat into prompts and answers, and checking those against the record."""

import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from ...text import shorten
from .fields import REASONING, BadRecord, how_to_ignore, is_blank, shown
from .marks import MarkedChat, left_out, shape_of
from .messages import Chat, Message
from .template import MARK, ChatTemplate
from .transcripts import shared_length

_THINK_TAG = re.compile("</?think>")
_OPEN_THOUGHT = re.compile(r"<think>\s*\Z")
_TWO_THOUGHTS = re.compile(r"</think>\s*<think>")
_STAND_IN = re.compile(rf"(<think>\s*)?(</think>\s*)?{MARK}")
"""The mark in place of a content, with the empty thought that a template may have put before it."""
_WORD = re.compile("[A-Za-z0-9]+")
_TOKEN_CHARS = 64
"""More than any token has that could span the start of an answer."""
_MAX_SHAPES = 10_000


def _holds(text: str, part: str) -> bool:
    """Whether `text` has `part`, with any blanks, since templates trim and collapse those."""
    return part.strip() in text or "".join(part.split()) in "".join(text.split())


def _holds_words(text: str, part: str) -> bool:
    """Whether `text` has the words of `part`, which no quoting or escaping changes."""
    return part.strip() in text or all(word in text for word in _WORD.findall(part))


def _leaves(value: Any) -> Iterator[str]:
    """Yield the keys, texts and numbers of a JSON value. Templates respell true, false and null."""
    if isinstance(value, dict):
        yield from _leaves([*value, *value.values()])
    elif isinstance(value, list):
        for member in value:
            yield from _leaves(member)
    elif value is not None and not isinstance(value, bool):
        yield str(value)


def _holds_message(answer: str, turn: Message) -> bool:
    """Whether an answer has a turn's content and reasoning, wherever its think tags are."""
    parts = [
        *_THINK_TAG.split(turn["content"]),
        *_THINK_TAG.split(turn.get("reasoning_content", "")),
    ]
    return all(_holds(answer, part) for part in parts)


def _require_whole(answer: str, turn: Message) -> None:
    """Refuse an answer that lacks any of its turn's content, reasoning and tool calls."""
    for call in turn.get("tool_calls", ()):
        name, arguments = call["function"]["name"], call["function"]["arguments"]
        if not all(_holds_words(answer, leaf) for leaf in _leaves([name, arguments])):
            raise left_out(f"all or part of the call of {shorten(name)} with {shown(arguments)}")
    if _holds_message(answer, turn):
        return
    if _holds_message(answer, {"content": turn["content"]}):
        raise left_out(
            f"the reasoning {shown(turn['reasoning_content'])}",
            f"Or put the reasoning in the answer's text. {how_to_ignore(','.join(REASONING))}",
        )
    raise left_out(f"all or part of the answer {shown(turn['content'])}")


def _with_thought(turn: Message) -> str | None:
    """Return a turn's content with its reasoning in think tags. None for no reasoning, or two."""
    reasoning, has_tags = turn.get("reasoning_content"), "</think>" in turn["content"]
    if is_blank(reasoning):
        return turn["content"] if has_tags else None
    if has_tags:
        return None
    thought = _THINK_TAG.sub("", str(reasoning)).strip()
    return f"<think>\n{thought}\n</think>\n\n{turn['content']}"


class Turns:
    """Renders a chat turn by turn. All that the record says is in the texts, or it is refused."""

    def __init__(self, template: ChatTemplate) -> None:
        self._template = template
        self._checked_shapes: set[str] = set()
        self._opening = ""
        """The generation prompt, as `_answered` last found it."""

    def prompt(self, chat: Chat) -> str:
        """Return the text from which the model writes the next turn."""
        chat = self._template.spelled(chat)
        self._require_written(chat, [len(chat.messages)])
        return self._template.render(chat, chat.messages, opens_answer=True)

    def turns(self, chat: Chat, learned: list[int]) -> Iterator[tuple[str, str]]:
        """For each index in `learned`, yield the text before that turn and the turn's text."""
        chat = self._template.spelled(chat)
        self._require_written(chat, learned)
        for index in learned:
            turn, asked = chat.messages[index], chat.messages[index - 1]
            before, answer = self._split(replace(chat, messages=chat.messages[:index]), turn)
            _require_whole(answer, turn)
            if asked["role"] in ("user", "tool") and not _holds_words(before, asked["content"]):
                raise left_out(f"part of the {asked['role']}'s message {shown(asked['content'])}")
            yield before, self._template.closed(answer, turn)

    def _require_written(self, chat: Chat, indexes: list[int]) -> None:
        """Refuse a chat of which the template leaves something out. Once for a shape."""
        shape = f"{indexes}{shape_of(chat)}"
        if shape in self._checked_shapes:
            return
        marked = MarkedChat(chat)
        messages = marked.chat.messages
        render = self._template.render
        for index in indexes:
            marked.require_prompt(render(marked.chat, messages[:index], opens_answer=True), index)
            if index < len(messages):
                marked.require_turn(render(marked.chat, messages[: index + 1]), index)
        if len(self._checked_shapes) < _MAX_SHAPES:
            self._checked_shapes.add(shape)

    def _split(self, context: Chat, turn: Message) -> tuple[str, str]:
        """Return the text before a turn, and the turn's own."""
        prompt = self._template.render(context, context.messages, opens_answer=True)
        whole = self._answered(prompt, context, turn)
        start = self._start_of_answer(prompt, whole)
        content = _with_thought(turn) if self._template.has_think_tags else None
        if content is not None and not _keeps_thought(whole[start:], turn):
            whole = self._with_content(prompt, context, turn, content)
            start = self._start_of_answer(prompt, whole)
        return whole[:start], whole[start:]

    def _answered(self, prompt: str, context: Chat, turn: Message) -> str:
        """Return the context as the `prompt` has it, followed by the turn.

        Mistral's template writes the system message only while the user's is the last. So where
        the two renderings differ, a mark finds the end of the context in each.
        """
        render = self._template.render
        whole = render(context, [*context.messages, turn])
        if whole.startswith(prompt.removesuffix(self._opening)):
            return whole
        *earlier, last = context.messages
        marked = [*earlier, {**last, "content": last["content"] + MARK}]
        opening = render(context, marked, opens_answer=True).partition(MARK)[2]
        written = render(context, [*marked, turn]).partition(MARK)[2]
        if not (written and prompt.endswith(opening) and whole.endswith(written)):
            raise BadRecord(
                f"the model's chat template writes the {last['role']}'s message "
                f"{shown(last['content'])} in another way once it is answered, so the answer's "
                "start can't be found. Use another solver.chat_template."
            )
        self._opening = opening
        return prompt.removesuffix(opening) + written

    def _with_content(self, prompt: str, context: Chat, turn: Message, content: str) -> str:
        """Like `_answered`, but hide `content` from a template that would drop its thought."""
        stand_in = {key: value for key, value in turn.items() if key not in REASONING}
        stand_in["content"] = MARK
        whole = self._answered(prompt, context, stand_in)
        opened = _OPEN_THOUGHT.search(prompt)
        if opened:  # The model will be given the tag, and go on from there.
            content = opened[0] + content.lstrip().removeprefix("<think>").lstrip()
        return _STAND_IN.sub(lambda _: content, whole, count=1)

    def _start_of_answer(self, prompt: str, whole: str) -> int:
        """Return where the prompt ends in `whole`, or else their last shared token."""
        if whole.startswith(prompt):
            return len(prompt)
        ids = self._template.ids
        parting = shared_length(prompt, whole)
        start, stop = max(0, parting - _TOKEN_CHARS), parting + _TOKEN_CHARS
        tokens = ids(whole[start:stop])
        shared = tokens[: shared_length(ids(prompt[start:stop]), tokens)]
        for end in range(parting, start, -1):
            before = ids(whole[start:end])
            if before == shared[: len(before)]:
                return end
        return start


def _keeps_thought(answer: str, turn: Message) -> bool:
    """Whether the template wrote a turn's reasoning, with no empty thought before it."""
    is_doubled = bool(_TWO_THOUGHTS.search(answer)) and not _TWO_THOUGHTS.search(turn["content"])
    return _holds_message(answer, turn) and not is_doubled
