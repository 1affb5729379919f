"""What a record has before its answer, as a chat or as plain text. A field that has no place there is refused."""

from collections.abc import Iterable

from .fields import BadRecord, Fields, how_to_ignore, shown
from .messages import THINKING_SWITCHES, Chat, Message, read_chat, read_history, read_messages

_INSTRUCTING = ("system", "developer")


def has_prompt(fields: Fields) -> bool:
    return any(
        fields.filled(name) or fields.is_renamed(name)
        for name in ("messages", "instruction", "prompt")
    )


def is_conversation(fields: Fields, format: str) -> bool:
    """Whether the record is read from its `messages`."""
    return format == "chat" and (fields.get("messages") is not None or fields.get("prompt") is None)


def refuse_unread(fields: Fields, name: str, read: Iterable[str], advice: str) -> None:
    """Refuse a field that the format doesn't read, unless it only repeats part of a text that is `read`."""
    given = fields.filled(name)
    texts = list(read) if given else []
    for key, value in given.items():
        if not any(str(value).strip() in text for text in texts):
            raise BadRecord(
                f"its {key!r}, {shown(value)}, would be left out. {advice} {how_to_ignore(key)}"
            )


def system_opening(fields: Fields) -> str:
    """The `system` field as it starts a plain text."""
    system = fields.optional_text("system")
    return f"{system}\n\n" if system else ""


def with_system(fields: Fields, messages: list[Message]) -> list[Message]:
    """The messages behind the record's `system` field, unless they start with it already."""
    system = fields.optional_text("system")
    is_there = (
        bool(messages) and messages[0]["role"] in _INSTRUCTING and messages[0]["content"] == system
    )
    return (
        [{"role": "system", "content": system}, *messages] if system and not is_there else messages
    )


def _request_name(fields: Fields, format: str) -> str:
    """An instruction may be called a prompt."""
    is_instruction = format == "instruction" and (
        fields.get("instruction") is not None or fields.get("prompt") is None
    )
    return "instruction" if is_instruction else "prompt"


def asks_in_messages(fields: Fields, format: str) -> bool:
    return format == "chat" or fields.messages(_request_name(fields, format)) is not None


def _asked(fields: Fields, format: str) -> list[Message]:
    """What the record asks, as messages."""
    if is_conversation(fields, format):
        return read_messages(fields.require("messages"), "messages", fields.ignored)
    name = _request_name(fields, format)
    listed = fields.messages(name)
    if listed is not None:
        return read_messages(listed, name, fields.ignored)
    request = fields.text(name)
    extra = fields.optional_text("input") if format == "instruction" else ""
    return [{"role": "user", "content": f"{request}\n\n{extra}" if extra else request}]


def chat_prompt(fields: Fields, format: str, may_lack_request: bool = False) -> Chat:
    """The record's system message, history and request, with its tools."""
    asked = [] if may_lack_request and not has_prompt(fields) else _asked(fields, format)
    if asked:
        _refuse_unread_input(fields, (message["content"] for message in asked))
        _refuse_second_request(fields, [message["content"] for message in asked])
    history = read_history(fields)
    if history and asked and asked[0]["role"] in _INSTRUCTING:
        history.insert(0, asked.pop(0))
    return read_chat(with_system(fields, [*history, *asked]), fields)


def _refuse_unread_input(fields: Fields, read: Iterable[str]) -> None:
    refuse_unread(
        fields,
        "input",
        read,
        "Put it in the prompt, or give it as the one 'input' of an 'instruction'.",
    )


def _refuse_second_request(fields: Fields, read: list[str]) -> None:
    """A record may have both an instruction and a prompt, or messages, if one only repeats or wraps the other."""
    if any(map(fields.is_renamed, ("messages", "instruction", "prompt"))):
        return  # The config has chosen.
    for name in ("instruction", "prompt"):
        value = fields.get(name)
        is_text = isinstance(value, str) and fields.messages(name) is None
        if is_text and not any(text.strip() and text.strip() in value for text in read):
            refuse_unread(
                fields, name, [*read, fields.optional_text("system")], "Join the two in one field."
            )


def refuse_chat_fields(fields: Fields) -> None:
    """Refuse what only a chat template could write, in a record that is laid out as plain text."""
    for name in ("history", "tools", "documents", "chat_template_kwargs"):
        value = fields.structured(name)
        if name == "chat_template_kwargs" and isinstance(value, dict):
            value = [key for key in value if value[key] and key not in THINKING_SWITCHES]
        if value:
            key = next(iter(fields.filled(name)))
            raise BadRecord(
                f"it has {key!r}, which plain text has no place for. Use a model or a solver.chat_template for chats, "
                f"and for a 'prompt' set solver.format=chat. {how_to_ignore(key)}"
            )


def plain_prompt(fields: Fields, format: str) -> str:
    """The record's system text and request, for a completion, or for an instruction without a template."""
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
    """Whether an answer's messages are a whole conversation, and not only what follows the prompt."""
    return turns[0]["role"] not in ("assistant", "tool")


def _is_repeated(message: Message, turns: list[Message]) -> bool:
    """Data sets give a transcript's prompt as its first request, as its last, or as all of them with labels."""
    content = message["content"].strip()
    said = [turn["content"].strip() for turn in turns if turn["role"] == message["role"]]
    return any(content in text or (text and text in content) for text in said)


def joined(prompt: list[Message], turns: list[Message], fields: Fields) -> list[Message]:
    """The conversation that a prompt and an answer's messages make. A prompt that they repeat is there once."""
    if not has_prompt(fields):
        if all(turn["role"] != "user" for turn in turns):
            raise fields.missing("prompt")
        _refuse_unread_input(fields, (turn["content"] for turn in turns))
    if not is_transcript(turns):
        return turns if prompt and turns[: len(prompt)] == prompt else [*prompt, *turns]
    unrepeated = [message for message in prompt if not _is_repeated(message, turns)]
    if all(message["role"] in _INSTRUCTING for message in unrepeated):
        return [*unrepeated, *turns]
    if prompt[-1]["role"] == "assistant":
        return [*prompt, *turns]
    key = next(
        key for name in ("messages", "instruction", "prompt") for key in fields.keys_of(name)
    )
    raise BadRecord(
        f"its answer is a whole conversation, which lacks its {key!r}, {shown(unrepeated[-1]['content'])}. Start the "
        f"answer at the assistant's turn. {how_to_ignore(key)}"
    )
