"""Finding the calls of resolvers in a config, telling which of them change, and replacing those.

A call changes if it is `${now:...}`, if its function reads the clock, or if it answers otherwise
when it is asked again. So one that depends only on the machine or the rank doesn't.
"""

import datetime
import functools
import inspect
import re
import sys
import time
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from omegaconf import DictConfig, grammar_parser
from omegaconf.errors import GrammarParseError

from ..errors import UsageError
from ..experiment.config import Config
from ..experiment.expansion import Place, is_interpolation
from .nodes import child_node, resolver_named
from .overrides import as_plain_data, literal, write_value

MAY_CHANGE = re.compile(r"\$\{ *(?!oc\.|hydra *:|python_version *:)[\w.-]+ *:")
"""The start of a call, unless it is of a resolver of OmegaConf's or Hydra's that never changes."""
MAX_ASKINGS = 40
"""A choice between two values may well be the same twice."""
ASKING_SECONDS = 0.02
"""A resolver that takes this long is asked only twice."""
_CALENDAR = frozenset(
    {"datetime.now", "datetime.utcnow", "datetime.today", "date.today"}
    | {"strftime", "localtime", "gmtime", "ctime", "asctime"}
)
_STOPWATCH = frozenset({"time", "time_ns"})


class Call(NamedTuple):
    """One `${name:arguments}` in the value at a place."""

    place: Place
    start: int
    text: str
    is_nested: bool
    """Whether it is inside another interpolation."""
    occurrence: int
    """How many calls with the same text come before it in the value."""

    @property
    def name(self) -> str:
        return self.text[2:].partition(":")[0].strip()


def interpolations_in(data: Any, place: Place = ()) -> Iterator[tuple[Place, str]]:
    """Each value that has an interpolation, with its place."""
    for key, value in data.items() if isinstance(data, dict) else enumerate(data):
        if isinstance(value, dict | list):
            yield from interpolations_in(value, (*place, key))
        elif is_interpolation(value):
            yield (*place, key), value


def _calls_under(node: Any, text: str, is_nested: bool) -> Iterator[tuple[int, str, bool]]:
    kind = type(node).__name__
    if kind == "InterpolationResolverContext" and MAY_CHANGE.match(text, node.start.start):
        yield node.start.start, text[node.start.start : node.stop.stop + 1], is_nested
    is_inside = is_nested or kind in ("InterpolationResolverContext", "InterpolationNodeContext")
    for child in getattr(node, "children", None) or ():
        yield from _calls_under(child, text, is_inside)


@functools.lru_cache(maxsize=1024)
def _parsed(text: str) -> list[tuple[int, str, bool]]:
    with suppress(GrammarParseError):
        return list(_calls_under(grammar_parser.parse(text), text, False))
    return []


def calls_in(place: Place, text: str) -> list[Call]:
    """The calls in a value that may change, each before those in its arguments."""
    return [
        Call(place, start, call, is_nested, text.count(call, 0, start))
        for start, call, is_nested in (_parsed(text) if MAY_CHANGE.search(text) else ())
    ]


def at_place(data: Any, place: Place) -> Any:
    """The value at a place, in plain data or in a DictConfig."""
    for key in place:
        data = data[key]
    return data


def _replaced(data: Any, place: Place, value: Any) -> Any:
    if not place:
        return value
    copy = data.copy()
    copy[place[0]] = _replaced(data[place[0]], place[1:], value)
    return copy


def _spliced(text: str, call: Call, answer: Any) -> Any:
    before, after = text[: call.start], text[call.start + len(call.text) :]
    if not before and not after:
        return literal(answer)
    if call.is_nested or re.search(r"[\\${]", f"{before[-1:].strip('{')}{answer}"):
        # An interpolation can stand wherever the call did, and keeps the answer's type.
        return f"{before}${{oc.select:__orch__,{write_value(literal(answer), call.name)}}}{after}"
    return f"{before}{answer}{after}"


def with_answers(config: Config, answers: Mapping[Call, Any]) -> Config:
    """The config with these values in place of these calls. What is the same is shared."""
    outermost: list[Call] = []
    for call in sorted(answers, key=lambda call: call.start):
        beside = (other for other in outermost if other.place == call.place)
        if all(other.start + len(other.text) <= call.start for other in beside):
            outermost.append(call)
    changed = config
    for call in reversed(outermost):
        value = _spliced(at_place(changed, call.place), call, answers[call])
        changed = _replaced(changed, call.place, value)
    return changed


def _arguments(call: Call, cfg: DictConfig) -> list[Any]:
    """Let OmegaConf work out a call's arguments, as a list in the place of its value."""
    parent, key = at_place(cfg, call.place[:-1]), call.place[-1]
    written = str(child_node(parent, key))
    parent[key] = f"${{oc.select:__orch__,[{call.text[:-1].partition(':')[2]}]}}"
    try:
        return list(parent[key])
    finally:
        parent[key] = written


def _plain(answer: Any) -> Any:
    """An answer as a config can hold it. Raises UsageError for an object."""
    return str(answer) if isinstance(answer, uuid.UUID | datetime.date) else as_plain_data(answer)


def _ask_watching(ask: functools.partial[Any]) -> tuple[Any, bool]:
    """An answer, and whether the resolver's own module read the clock for it."""
    own_globals = (globals(), getattr(inspect.unwrap(ask.func), "__globals__", None))
    called: list[str] = []

    def on_event(frame: Any, event: str, function: Any) -> None:
        if event == "c_call" and any(frame.f_globals is names for names in own_globals):
            called.append(function.__qualname__)

    profiler = sys.getprofile()
    if profiler is None:
        sys.setprofile(on_event)
    try:
        answer = ask.func(*ask.args, **ask.keywords)
    finally:
        if profiler is None:
            sys.setprofile(None)
    # Code that only times its work looks at the clock twice.
    is_stamped = sum(name in _STOPWATCH for name in called) == 1
    return answer, is_stamped or not _CALENDAR.isdisjoint(called)


def _differs_again(ask: Callable[[], Any], first: Any) -> bool:
    deadline = time.monotonic() + ASKING_SECONDS
    for _ in range(MAX_ASKINGS):
        if repr(_plain(ask())) != repr(first):
            return True
        if time.monotonic() > deadline:
            break
    return False


class Answer(NamedTuple):
    """What a call that changes has given."""

    value: Any
    arguments: list[Any]
    is_cached: bool
    """Whether OmegaConf gives it to every call with the same text."""


def changing_answer(call: Call, cfg: DictConfig) -> Answer | None:
    """Ask a call's resolver. None if it doesn't change. Raises if it can't be asked here.

    Args:
        call: A call in the config.
        cfg: The whole config, without types.
    """
    resolver = resolver_named(call.name)
    if resolver is None:
        return None
    arguments = _arguments(call, cfg)
    parent = at_place(cfg, call.place[:-1])
    nodes = {"_root_": cfg, "_parent_": parent, "_node_": child_node(parent, call.place[-1])}
    wanted = inspect.signature(resolver.function).parameters if resolver.needs_omegaconf else ()
    keywords = {name: node for name, node in nodes.items() if name in wanted}
    ask = functools.partial(resolver.function, *arguments, **keywords)
    first, reads_clock = _ask_watching(ask)
    with suppress(UsageError):  # It makes an object, which can't be compared or stored.
        value = _plain(first)
        if call.name == "now" or reads_clock or _differs_again(ask, value):
            return Answer(value, arguments, resolver.is_cached)
    return None
