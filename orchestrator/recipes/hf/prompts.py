"""Reading what a record has before its answer, as a chat or as plain text.

A field that changes the record's meaning, and has no place in its format, is refused.
"""

from collections.abc import Iterable

from .fields import BadRecord, RecordFields, how_to_ignore, shown
from .messages import THINKING_SWITCHES, Chat, Message, read_chat, read_history, read_messages

_SYSTEM_ROLES = ("system", "developer")
_REQUEST_FIELDS = ("messages", "instruction", "prompt")


def has_prompt(fields: RecordFields) -> bool:
    """Whether the record has a prompt apart from its answers, or the config names one."""
    return any(fields.filled(name) or fields.is_renamed(name) for name in _REQUEST_FIELDS)


def is_conversation(fields: RecordFields, format: str) -> bool:
    """Whether the record is read from its `messages`."""
    return format == "chat" and (fields.get("messages") is not None or fields.get("prompt") is None)


def refuse_unread(fields: RecordFields, name: str, read: Iterable[str], advice: str) -> None:
    """Refuse a field that the format doesn't read, unless it repeats a text that is `read`."""
    given = fields.filled(name)
    texts = list(read) if given else []
    for key, value in given.items():
        if not any(str(value).strip() in text for text in texts):
            raise BadRecord(
                f"its {key!r}, {shown(value)}, would be left out. {advice} {how_to_ignore(key)}"
            )


def system_opening(fields: RecordFields) -> str:
    """Return the `system` field as the start of a plain text."""
    system = fields.optional_text("system")
    return f"{system}\n\n" if system else ""


def with_system(fields: RecordFields, messages: list[Message]) -> list[Message]:
    """Put the record's `system` field before the messages, unless they start with it."""
    system = fields.optional_text("system")
    if not system:
        return messages
    if messages and messages[0]["role"] in _SYSTEM_ROLES and messages[0]["content"] == system:
        return messages
    return [{"role": "system", "content": system}, *messages]


def _request_name(fields: RecordFields, format: str) -> str:
    """Return the field that holds the request. An instruction may be called a prompt."""
    is_instruction = format == "instruction" and (
        fields.get("instruction") is not None or fields.get("prompt") is None
    )
    return "instruction" if is_instruction else "prompt"


def asks_in_messages(fields: RecordFields, format: str) -> bool:
    """Whether the record's request is a chat, by its format or by its value."""
    return format == "chat" or fields.messages(_request_name(fields, format)) is not None


def _request_messages(fields: RecordFields, format: str) -> list[Message]:
    """Return the record's request as messages."""
    if is_conversation(fields, format):
        return read_messages(fields.require("messages"), "messages", fields.ignored)
    name = _request_name(fields, format)
    listed = fields.messages(name)
    if listed is not None:
        return read_messages(listed, name, fields.ignored)
    request = fields.text(name)
    extra = fields.optional_text("input") if format == "instruction" else ""
    return [{"role": "user", "content": f"{request}\n\n{extra}" if extra else request}]


def chat_prompt(fields: RecordFields, format: str, may_lack_request: bool = False) -> Chat:
    """Return the record's system message, history and request as a chat, with its tools."""
    asked = [] if may_lack_request and not has_prompt(fields) else _request_messages(fields, format)
    if asked:
        contents = [message["content"] for message in asked]
        _refuse_unread_input(fields, contents)
        _refuse_second_request(fields, contents)
    history = read_history(fields)
    if history and asked and asked[0]["role"] in _SYSTEM_ROLES:
        history.insert(0, asked.pop(0))
    return read_chat(with_system(fields, [*history, *asked]), fields)


def _refuse_unread_input(fields: RecordFields, read: Iterable[str]) -> None:
    advice = "Put it in the prompt, or give it as the one 'input' of an 'instruction'."
    refuse_unread(fields, "input", read, advice)


def _refuse_second_request(fields: RecordFields, read: list[str]) -> None:
    """Refuse an instruction or a prompt that the `read` texts don't repeat or wrap."""
    if any(map(fields.is_renamed, _REQUEST_FIELDS)):
        return  # The config has chosen.
    for name in ("instruction", "prompt"):
        value = fields.get(name)
        is_text = isinstance(value, str) and fields.messages(name) is None
        if is_text and not any(text.strip() and text.strip() in value for text in read):
            refuse_unread(
                fields, name, [*read, fields.optional_text("system")], "Join the two in one field."
            )


def refuse_chat_fields(fields: RecordFields) -> None:
    """Refuse the fields that only a chat template could write, for a plain layout."""
    for name in ("history", "tools", "documents", "chat_template_kwargs"):
        value = fields.structured(name)
        if name == "chat_template_kwargs" and isinstance(value, dict):
            value = [key for key in value if value[key] and key not in THINKING_SWITCHES]
        if value:
            key = next(iter(fields.filled(name)))
            raise BadRecord(
                f"it has {key!r}, which plain text has no place for. "
                "Use a model or a solver.chat_template for chats, and for a 'prompt' set "
                f"solver.format=chat. {how_to_ignore(key)}"
            )


def plain_prompt(fields: RecordFields, format: str) -> str:
    """Return the prompt of a completion, or of an instruction without a chat template."""
    request = fields.text(_request_name(fields, format))
    extra = fields.optional_text("input") if format == "instruction" else ""
    refuse_chat_fields(fields)
    _refuse_unread_input(fields, [request, extra])
    _refuse_second_request(fields, [request, extra])
    if format == "completion":
        return system_opening(fields) + request
    middle = f"### Input:\n{extra}\n\n" if extra else ""
    return f"{system_opening(fields)}### Instruction:\n{request}\n\n{middle}### Response:\n"


def is_transcript(turns: list[Message]) -> bool:
    """Whether an answer's messages are a whole conversation, prompt included."""
    return turns[0]["role"] not in ("assistant", "tool")


def _is_repeated(message: Message, turns: list[Message]) -> bool:
    """Whether `turns` have this message of the prompt, or a part of it.

    Data sets give a transcript's prompt as its first request, its last, or all of them with labels.
    """
    content = message["content"].strip()
    texts = [turn["content"].strip() for turn in turns if turn["role"] == message["role"]]
    return any(content in text or (text and text in content) for text in texts)


def joined(prompt: list[Message], turns: list[Message], fields: RecordFields) -> list[Message]:
    """Join a prompt and an answer's messages. What both have is there only once."""
    if not has_prompt(fields):
        if all(turn["role"] != "user" for turn in turns):
            raise fields.missing("prompt")
        _refuse_unread_input(fields, (turn["content"] for turn in turns))
    if not is_transcript(turns):
        return turns if prompt and turns[: len(prompt)] == prompt else [*prompt, *turns]
    unrepeated = [message for message in prompt if not _is_repeated(message, turns)]
    if all(message["role"] in _SYSTEM_ROLES for message in unrepeated):
        return [*unrepeated, *turns]
    if prompt[-1]["role"] == "assistant":
        return [*prompt, *turns]
    key = next(key for name in _REQUEST_FIELDS for key in fields.keys_of(name))
    raise BadRecord(
        f"its answer is a whole conversation, which lacks its {key!r}, "
        f"{shown(unrepeated[-1]['content'])}. Start the answer at the assistant's turn. "
        f"{how_to_ignore(key)}"
    )
