"""Composing an XP without the overrides that can't be applied, to find all that are wrong."""

from ..config.compose import Composed, Composer
from ..config.overrides import chooses_option, key_of
from ..config.programs import without_program
from ..errors import UsageError, noting, problems_of
from ..project.project import Project
from ..scheduling.expand import with_whole_signature
from ..text import shorten

_Shape = tuple[str, ...]
"""What an override's refusal depends on, besides itself: the options, and keys added or removed."""


class LenientComposer:
    """Hydra is slow to refuse an override, so the XPs of a grid share what it has refused."""

    def __init__(self, project: Project, composer: Composer) -> None:
        self._project = project
        self._composer = composer
        self._refusals: dict[tuple[_Shape, str], str] = {}
        """By shape, and by the override, or by its key if any value would be refused."""

    def compose(self, given: list[str], problems: list[str]) -> Composed | None:
        """The XP with those overrides that apply. The others are added to `problems`."""
        overrides: list[str] = []
        for override in without_program(given):
            with noting(problems):
                overrides.append(with_whole_signature(self._project, override))
        shape = self._shape_of(overrides)
        known = {override: self._known_refusal(shape, override) for override in overrides}
        problems += filter(None, known.values())
        overrides = [override for override in overrides if not known[override]]
        try:
            return self._composer.compose(overrides)
        except UsageError as error:
            # Flags may take several words, and a command needs all of its values.
            if self._project.write_overrides or not self._project.has_config_files:
                problems += problems_of(error)
                return None
        kept, refused = self._try_singly(overrides)
        for override, message in refused.items():
            self._remember(shape, override, message)
        problems += refused.values()
        return self._composer.compose(kept)

    def _chooses_option(self, override: str) -> bool:
        return chooses_option(override, self._composer.groups)

    def _shape_of(self, overrides: list[str]) -> _Shape:
        return tuple(
            override if self._chooses_option(override) else key_of(override)
            for override in overrides
            if self._changes_shape(override)
        )

    def _changes_shape(self, override: str) -> bool:
        return override.startswith(("+", "~")) or self._chooses_option(override)

    def _known_refusal(self, shape: _Shape, override: str) -> str | None:
        key = override.partition("=")[0]
        return self._refusals.get((shape, override)) or self._refusals.get((shape, key))

    def _remember(self, shape: _Shape, override: str, message: str) -> None:
        if "${" in override or self._changes_shape(override):
            return
        is_about_the_key = message.startswith(f"The config has no key {key_of(override)!r}")
        subject = override.partition("=")[0] if is_about_the_key else override
        self._refusals[shape, subject] = message

    def _try_singly(self, overrides: list[str]) -> tuple[list[str], dict[str, str]]:
        """Add one override at a time. Returns those that apply, and the error of each other."""
        kept: list[str] = []
        refused: dict[str, str] = {}
        # Options come first, and interpolations last, since those may refer to any other.
        for override in sorted(overrides, key=lambda o: (not self._chooses_option(o), "${" in o)):
            bad_groups = tuple(f"{key_of(bad)}." for bad in refused if self._chooses_option(bad))
            if key_of(override).startswith(bad_groups):
                continue  # The option that was meant may well have this key.
            try:
                self._composer.compose([*kept, override])
            except UsageError as error:
                tried = shorten(" ".join([*kept, override]), 200)
                refused[override] = str(error).replace(f" with {tried}:", f" with {override}:")
            else:
                kept.append(override)
        return kept, refused
