"""A tokenizer's chat template: how it wants a chat spelled, and which tokens end its turns.

A template is a program, so all of that is found by rendering short chats with a mark in them.
"""

import inspect
import json
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any

from ...errors import UsageError
from ...text import shorten
from .fields import REASONING, BadRecord, decoded, how_to_ignore, shown
from .messages import THINKING_SWITCHES, Chat, Message

MARK = "orchmark"
"""A word that no template has, and that no escaping changes."""

_ID = "call12345"  # Mistral's template takes only nine letters and digits.
_SYSTEM = {"role": "system", "content": "Help."}
_USER = {"role": "user", "content": "Hi"}
_ANSWER = {"role": "assistant", "content": MARK}
_RESULT = {"role": "tool", "content": "Done", "name": "run", "tool_call_id": _ID}


def _calling(arguments: Any) -> Message:
    """Return an assistant's message that calls a tool with these arguments."""
    call = {"id": _ID, "type": "function", "function": {"name": "run", "arguments": arguments}}
    return {"role": "assistant", "content": "", "tool_calls": [call]}


def _function(name: str) -> dict[str, Any]:
    """Return the bare schema of a made-up tool."""
    properties = {"key": {"type": "string", "description": "A key."}}
    parameters = {"type": "object", "properties": properties, "required": ["key"]}
    return {"name": name, "description": "Runs.", "parameters": parameters}


def _nested(tool: dict[str, Any]) -> dict[str, Any]:
    """Return a tool as OpenAI and transformers write it, from ShareGPT's bare schema."""
    if "function" in tool or "name" not in tool:
        return tool
    return {
        "type": "function",
        "function": {key: value for key, value in tool.items() if key != "type"},
    }


def _in_order_of_calls(messages: list[Message]) -> list[Message]:
    """Return the messages with the results of parallel calls in the calls' order."""
    ordered = list(messages)
    for index, message in enumerate(messages):
        calls = message.get("tool_calls", [])
        place = slice(index + 1, index + 1 + len(calls))
        roles = [result["role"] for result in messages[place]]
        if len(calls) < 2 or roles != ["tool"] * len(calls):
            continue
        ids = [call.get("id") for call in calls]
        names = [call["function"]["name"] for call in calls]
        for key, wanted in (("tool_call_id", ids), ("name", names)):
            results = {str(result.get(key)): result for result in messages[place]}
            if len(results) == len(calls) and results.keys() == set(map(str, wanted)):
                ordered[place] = [results[str(value)] for value in wanted]
                break
    return ordered


class ChatTemplate:
    """Renders chats with a tokenizer's template. `model_stops` end the model's generation."""

    def __init__(self, tokenizer: Any, model_stops: Iterable[int]) -> None:
        self._tokenizer = tokenizer
        self._model_stops = list(model_stops)
        source = tokenizer.chat_template
        self._source = "\n".join(source.values()) if isinstance(source, dict) else source
        self._words = set(re.findall(r"\w+", self._source))
        parameters = inspect.signature(tokenizer.apply_chat_template).parameters
        self._reserved = {"messages", *parameters} - {"documents"}

    def render(self, chat: Chat, messages: list[Message], opens_answer: bool = False) -> str:
        """Render messages with the chat's tools and variables.

        With `opens_answer`, the text ends in the generation prompt.
        """
        from jinja2 import TemplateSyntaxError

        try:
            return self._tokenizer.apply_chat_template(
                messages,
                tools=chat.tools,
                tokenize=False,
                add_generation_prompt=opens_answer,
                **chat.variables,
            )
        except TemplateSyntaxError as error:
            raise UsageError(
                f"The chat template is not valid Jinja: {error}. Check solver.chat_template."
            ) from None
        except Exception as error:  # A template is a program, and can fail in any way.
            raise BadRecord(
                f"the model's chat template refuses it: {shorten(str(error), 200).rstrip('.')}. "
                "Change the record, or use another model or solver.chat_template."
            ) from None

    def ids(self, text: str) -> list[int]:
        """Tokenize the text, without adding special tokens."""
        return self._tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]

    def _probe(self, messages: list[Message], tools: list[dict[str, Any]] | None = None) -> str:
        """Render a test chat, or return "" if the template refuses it.

        Some templates need a system message, or lists of tools and documents.
        """
        for chat in (
            Chat(messages, tools),
            Chat([_SYSTEM, *messages], tools or [], {"documents": []}),
        ):
            with suppress(BadRecord):
                return self.render(chat, chat.messages)
        return ""

    def _probe_call(self, arguments: Any, *after: Message) -> str:
        return self._probe([_USER, _calling(arguments), *after], [_nested(_function("run"))])

    @cached_property
    def has_think_tags(self) -> bool:
        return "<think>" in self._source or "</think>" in self._source

    @cached_property
    def _takes_text_arguments(self) -> bool:
        """Whether JSON text comes out as it is: not encoded or bracketed again."""
        text = f'{{"key":  "{MARK}"}}'
        if text not in self._probe_call(text):
            return False
        if not self._takes_mapping_arguments:
            return True
        mapping = {"key": MARK}
        return self._probe_call(json.dumps(mapping)) == self._probe_call(mapping)

    @cached_property
    def _takes_mapping_arguments(self) -> bool:
        """Whether arguments that are a mapping come out, and not as Python prints one."""
        written = self._probe_call({"key": MARK})
        return MARK in written and repr({"key": MARK}) not in written

    @cached_property
    def _takes_bare_tools(self) -> bool:
        return MARK in self._probe([_USER], [_function(MARK)])

    @cached_property
    def _takes_developer(self) -> bool:
        return MARK in self._probe([{"role": "developer", "content": MARK}, _USER])

    def spelled(self, chat: Chat) -> Chat:
        """Return the same chat, in the spelling that this template reads."""
        for name in chat.variables:
            if name in self._reserved or not (name in self._words or name in THINKING_SWITCHES):
                raise BadRecord(
                    f"it has {shorten(name)!r} for the model's chat template, which doesn't read "
                    f"that. Use a model or a solver.chat_template that does. {how_to_ignore(name)}"
                )
        messages = [self._spelled_message(message) for message in chat.messages]
        if "tool_call_id" not in self._words:  # Only its place says which call a result answers.
            messages = _in_order_of_calls(messages)
        tools = chat.tools
        if tools and not self._takes_bare_tools:
            tools = [_nested(tool) for tool in tools]
        return replace(chat, messages=messages, tools=tools)

    def _spelled_message(self, message: Message) -> Message:
        spelled = dict(message)
        if message["role"] == "developer" and not self._takes_developer:
            spelled["role"] = "system"
        if "reasoning_content" in message:
            spelled |= dict.fromkeys(REASONING, message["reasoning_content"])
        if "tool_calls" in message:
            spelled["tool_calls"] = []
            for call in message["tool_calls"]:
                arguments = self._spelled_arguments(call["function"])
                function = {**call["function"], "arguments": arguments}
                spelled["tool_calls"].append({**call, "function": function})
        return spelled

    def _spelled_arguments(self, function: dict[str, Any]) -> Any:
        """Return a call's arguments as text or as a mapping, as the template takes."""
        arguments = function["arguments"]
        if not isinstance(arguments, str):
            needs_text = self._takes_text_arguments and not self._takes_mapping_arguments
            return json.dumps(arguments, ensure_ascii=False) if needs_text else arguments
        if self._takes_text_arguments:
            return arguments if arguments.strip() else "{}"
        what = f"the 'arguments' of its call of {shorten(function['name'])}"
        mapping = decoded(arguments, what) if arguments.strip() else {}
        if not isinstance(mapping, dict):
            raise BadRecord(
                f"{what} is {shown(arguments)}, but must be a JSON object, encoded once."
            )
        return mapping

    @cached_property
    def stops(self) -> list[int]:
        """The model's stop tokens, and the one that closes a turn, which a base model lacks."""
        _, mark, closing = self._probe([_USER, _ANSWER]).rpartition(MARK)
        last = self.ids(mark + closing.rstrip())[-1:]
        turn_ends = [token for token in last if token in self._tokenizer.added_tokens_decoder]
        return list(dict.fromkeys([*self._model_stops, *turn_ends]))

    @cached_property
    def _endings(self) -> tuple[str, ...]:
        """The texts of the stop tokens that are read as one token straight after a word."""
        texts = {token: self._tokenizer.convert_ids_to_tokens(token) for token in self.stops}
        return tuple(
            text for token, text in texts.items() if text and self.ids(MARK + text)[-1:] == [token]
        )

    def _stop_after(self, turn: str, continued: str) -> str:
        """Return the stop text for a turn that has no closing token.

        `turn` and `continued` are a test chat without and with the next message. GLM stops at the
        token that opens the next role. Any other model gets the end-of-text token.
        """
        end_of_turn = turn.rpartition(MARK)[2]
        following = continued.rpartition(MARK)[2].removeprefix(end_of_turn)
        for ending in self._endings:
            if following.lstrip().startswith(ending):
                return following[: following.index(ending)] + ending
        return self._tokenizer.eos_token

    @cached_property
    def _stop_after_answer(self) -> str:
        return self._stop_after(self._probe([_USER, _ANSWER]), self._probe([_USER, _ANSWER, _USER]))

    @cached_property
    def _stop_after_call(self) -> str:
        arguments = {"key": MARK} if self._takes_mapping_arguments else json.dumps({"key": MARK})
        return self._stop_after(self._probe_call(arguments), self._probe_call(arguments, _RESULT))

    def closed(self, answer: str, turn: Message) -> str:
        """Return a turn's text so that it ends in a stop token, with nothing after that."""
        if answer.rstrip().endswith(self._endings):
            return answer.rstrip()
        stop = self._stop_after_call if "tool_calls" in turn else self._stop_after_answer
        if not stop.endswith(self._endings):
            raise BadRecord(
                f"its answer would end in {stop!r}, which the tokenizer doesn't read as one token, "
                "so the model would never learn to stop. "
                "Make that a special token of the tokenizer, which is not normalized."
            )
        return answer + stop
