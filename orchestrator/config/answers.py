"""Giving each resolver that changes one answer for an XP. The first rank to ask stores it."""

import functools
import hashlib
import logging
import os
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from omegaconf.errors import OmegaConfBaseException

from ..experiment import files
from ..experiment.config import Config, to_dictconfig
from ..experiment.xp import XP
from ..secrets import holds_credential, is_credential
from ..text import masked
from ..util import records
from .resolver_calls import Answer, Call, calls_in, changing_answer, interpolations_in, with_answers

logger = logging.getLogger(__name__)


@dataclass
class _StoredAnswer:
    key: str
    resolver: str
    value: Any


def _calls(config: Config) -> list[Call]:
    return [call for place, text in interpolations_in(config) for call in calls_in(place, text)]


def _file_of(xp: XP, call: Call, is_cached: bool) -> Path:
    """Where a call's answer is. One that is given a variable, such as RANK, has one per value."""
    variables = [os.environ.get(name) for name in re.findall(r"oc\.env: *(\w+)", call.text)]
    where = None if is_cached else (call.place, call.occurrence)
    name = hashlib.sha256(masked(ascii((where, call.text, variables))).encode()).hexdigest()[:16]
    return xp.folder / files.ANSWERS / f"{name}.json"


def _stored(xp: XP, calls: list[Call]) -> dict[Call, Any]:
    names = set(records.names_in(xp.folder / files.ANSWERS)) if calls else set()
    answers = {}
    for call in calls:
        for is_cached in (True, False):
            file = _file_of(xp, call, is_cached)
            if file.name in names and (record := records.read(file, _StoredAnswer)):
                answers[call] = record.value
    return answers


def with_stored_answers(config: Config, xp: XP) -> Config:
    """The config with the values that its changing resolvers had in the XP's jobs."""
    return with_answers(config, _stored(xp, _calls(config)))


def with_hydra_answers(config: Config) -> Config:
    """The config with what each `${hydra:KEY}` gives now, for use after `HydraConfig` is unset."""
    answers = {}
    for place, text in interpolations_in(config):
        for match in re.finditer(r"(?<!\\)\$\{hydra:[\w./@-]+\}", text):
            call = Call(place, match.start(), match[0], is_nested=True, occurrence=0)
            with suppress(OmegaConfBaseException):  # Whoever reads the key meets the same error.
                answers[call] = to_dictconfig({"value": call.text}).value
    return with_answers(config, answers)


def _is_secret(call: Call, answer: Answer) -> bool:
    text = f"{answer.value} {answer.arguments}"
    if masked(text) != text or holds_credential(text.encode(errors="replace")):
        return True
    return any(is_credential(str(name), str(answer.value)) for name in (call.name, call.place[-1]))


def with_fixed_answers(config: Config, xp: XP) -> Config:
    """`with_stored_answers`, after storing the answer of each call that changes and has none."""
    calls = _calls(config)
    answers = _stored(xp, calls)
    cfg = functools.cache(lambda: to_dictconfig(config))
    for call in calls:
        answer = None
        with suppress(Exception):  # Whoever reads the key meets the same error.
            answer = None if call in answers else changing_answer(call, cfg())
        if answer is None:
            continue
        key = ".".join(map(str, call.place))
        if _is_secret(call, answer):
            logger.warning("%s looks like a secret, so each process resolves it anew.", key)
            continue
        file = _file_of(xp, call, answer.is_cached)
        file.parent.mkdir(exist_ok=True)
        records.create(file, _StoredAnswer(key, call.name, answer.value))
        if record := records.read(file, _StoredAnswer):  # Another rank may have been first.
            answers[call] = record.value
    return with_answers(config, answers)
