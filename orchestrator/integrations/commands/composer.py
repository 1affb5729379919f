"""The composer of a command's XPs. The template and the values make the signature."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

from ...config.compose import Composer
from ...config.composed import Composed, FixedComposed
from ...config.overrides import key_of, quote
from ...config.programs import override_for, without_program
from ...config.signature import ChangedKey, digest
from ...config.simplification import simplify
from ...config.stored import with_overrides
from ...errors import UsageError, did_you_mean, raise_all
from ...experiment.config import Config, overlay, to_dictconfig
from ...project.programs import ProgramProject
from ...secrets import holds_credential
from ...text import masked, shorten
from .template import NAME, OF_THE_XP, Template, check_word
from .values import config_value, is_setting, texts_in, word_of

LABEL = "label"
"""The one key that a template need not use. It gives equal values an XP of their own."""
_FORMATTED = re.compile(rf"(?<![${{])\{{({NAME})(![rsa]|:[<>^+,.\d]*\d[defgs%])\}}")


def _override(key: str, text: str) -> str:
    return f"{key}={text if re.fullmatch(r'[A-Za-z0-9_./+-]+', text) else quote(text)}"


def _nested(texts: Mapping[str, str]) -> Config:
    """The config of these dotted keys."""
    config: Config = {}
    for key, text in texts.items():
        *parents, last = key.split(".")
        section = config
        for parent in parents:
            section = section.setdefault(parent, {})
        section[last] = config_value(text)
    return config


class CommandComposer(Composer):
    """It has no config files and no groups, and each XP gives every key a value.

    Args:
        project: That of the command.
        settings: The defaults of orch's own settings.
    """

    def __init__(self, project: ProgramProject, settings: Config) -> None:
        self._default_settings = settings
        self.location, self._program = project, project.program
        self.groups = self.solvers = frozenset()
        self.default_choices = {}
        template = Template(project.program.text)
        self._keys = template.keys
        self._settings: dict[tuple[str, ...], Config] = {}
        self._shown = repr(shorten(template.text, 200))
        self._check_template(template)
        self.defaults = to_dictconfig({key.partition(".")[0]: None for key in self._keys})

    def files(self) -> list[str]:
        return []

    def options_of(self, group: str) -> list[str]:
        return []

    def excludes(self, key: str) -> bool:
        return is_setting(key)

    @contextmanager
    def steady(self) -> Iterator[None]:
        yield

    def compose(self, overrides: Sequence[str]) -> Composed:
        overrides = without_program(overrides)
        settings = simplify([text for text in overrides if is_setting(key_of(text))])
        for override in overrides:
            if "=" not in override and not override.startswith("~"):
                simplify([override])  # It says what an override looks like.
        given = texts_in(overrides)
        self._check_keys(given)
        order = dict.fromkeys([*self._keys, *given])
        # This puts references in place of secrets.
        texts = texts_in(simplify([f"{key}={quote(given[key])}" for key in order], names_xps=False))

        program = self._program
        changes = [ChangedKey(program.key, program.text, program.text)]
        for key, text in texts.items():
            word = word_of(key, text)
            check_word(word, f"The value of {key}")
            changes.append(ChangedKey(key, word, text))
        frozen = _nested(texts)
        composed = FixedComposed(
            [override_for(program), *(_override(*item) for item in texts.items()), *settings],
            [[change.key, change.written] for change in changes],
            overlay(frozen, self._config_of(tuple(settings))),
            frozen,
        )
        composed.digest = digest(changes)
        return composed

    def _config_of(self, settings: tuple[str, ...]) -> Config:
        """The config that the overrides of orch's own settings give."""
        if settings not in self._settings:
            forced = [f"++{text.lstrip('+')}" for text in settings if not text.startswith("~")]
            self._settings[settings] = with_overrides(self._default_settings, forced)
        return self._settings[settings]

    def _check_template(self, template: Template) -> None:
        if masked(template.text) != template.text or holds_credential(template.text.encode()):
            raise UsageError(
                "The command holds a secret, which would be stored with each XP. Put it in .env, "
                "and write $NAME in the command."
            )
        if formatted := _FORMATTED.search(template.text):
            raise UsageError(
                f"The command {self._shown} has {formatted[0]}, but a value can't be formatted. "
                f"Write {{{formatted[1]}}}, or {{{formatted[0]}}} for the braces themselves."
            )
        for key in self._keys:
            if is_setting(key):
                raise UsageError(
                    f"The command {self._shown} has {{{key}}}, but that setting is not part of an "
                    "XP. The job's size is in $NNODES and $NPROC_PER_NODE."
                )
            if inner := next((other for other in self._keys if other.startswith(f"{key}.")), None):
                raise UsageError(
                    f"The command {self._shown} has both {{{key}}} and {{{inner}}}, but a key "
                    "can't have a value and keys. Rename one."
                )

    def _check_keys(self, given: Mapping[str, str]) -> None:
        """Refuse a placeholder without a value, and a value without a placeholder."""
        missing = [key for key in self._keys if key not in given]
        unused = [key for key in given if key not in self._keys and key != LABEL]
        problems = [
            f"The command {self._shown} has {{{key}}}, but no value is given for it."
            f"{did_you_mean(key, [*unused, *OF_THE_XP])} "
            f"Add {key}=VALUE, or write {{{{{key}}}}} for the braces themselves."
            for key in missing
        ]
        for key in unused:
            if key in OF_THE_XP:
                problems.append(f"{key} is given a value, but orch fills in {{{key}}}. Rename it.")
            else:
                problems.append(
                    f"{shorten(key)} is given a value, but the command {self._shown} doesn't use "
                    f"it. Write {{{shorten(key)}}} where it goes, with no $ before it, or leave "
                    "the key out."
                )
        raise_all(problems)
