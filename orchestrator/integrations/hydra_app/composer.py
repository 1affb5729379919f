"""The composer of a Hydra app, whose config has no place for orch's `slurm` settings."""

import re
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import TYPE_CHECKING, TypeVar

from ...config.compose import Composer
from ...config.composed import Composed
from ...config.location import PrimaryConfig
from ...config.overrides import is_mapping, key_of
from ...config.resources import Resources
from ...config.simplification import simplify
from ...config.stored import with_overrides
from ...errors import NeedsCode, UsageError
from ...experiment.config import ABSENT, Config, resolved, to_dictconfig, value_at
from .execution import Registered, look_into, primary_config

if TYPE_CHECKING:
    from .project import App

T = TypeVar("T")

_MAY_BE_IN_CODE = re.compile(
    "Unsupported interpolation type|has no option|(Could not|Cannot) (find|load)"
)
"""The errors that a library could prevent, by what it registers when the script imports it."""


def for_orch(overrides: Iterable[str], config: Config) -> list[str]:
    """The overrides of `slurm` settings that the app's own config lacks, and never sees."""
    return [
        override
        for override in overrides
        if key_of(override).startswith("slurm.")
        or (key_of(override) == "slurm" and is_mapping(override))
        if value_at(config, key_of(override)) is ABSENT
    ]


def _slurm_settings(composed: Composed, overrides: list[str]) -> Config:
    """Those of the config's own `slurm` settings that orch knows, and then the overrides'."""
    own = composed.resolved(["slurm"]).get("slurm")
    known = Resources.__annotations__
    settings = {key: own[key] for key in own if key in known} if isinstance(own, dict) else {}
    if not overrides:
        return settings
    forced = [re.sub(r"^\+*(?!~)", "++", override) for override in overrides]
    given = with_overrides({"slurm": {}}, forced)
    if "${" in str(given):
        return settings | resolved(to_dictconfig(composed.config | given), "slurm")
    return settings | given["slurm"]


class AppComposer(Composer):
    """Composes as the script's decorator says. It runs the script only if there is no other way."""

    def __init__(self, app: "App") -> None:
        self._app = app
        self._registered: Registered | None = None
        script = app.script
        script.require_app()
        if script.arguments is None or script.may_affect_composing():
            self._run_script()
        else:
            app.primary = primary_config(script.file, **script.arguments)
        super().__init__(app)

    def _primary(self) -> PrimaryConfig:
        assert self._app.primary
        return self._app.primary

    def _run_script(self) -> None:
        script = self._app.script
        if self._app.is_passive:
            raise NeedsCode(f"`orch grid` or `orch sweep` has to run {script}")
        self._app.import_modules()
        self._app.primary, self._registered = look_into(script)

    def _with_code_if_needed(self, action: Callable[[], T]) -> T:
        """Compose with what the script has registered. Run it if something turns out to lack."""
        try:
            with ExitStack() as stack:
                if self._registered:
                    self._registered.install(stack)
                return action()
        except UsageError as error:
            if self._registered or not _MAY_BE_IN_CODE.search(str(error)):
                raise
        self._run_script()
        self._start()
        return self._with_code_if_needed(action)

    def _start(self) -> None:
        self._with_code_if_needed(super()._start)

    def _check(self, override: str) -> None:
        if key_of(override) == "hydra.run.dir":
            raise UsageError(
                f"{override} can't be set, since Hydra's output folder lies in the XP's. "
                "To move all XPs, set ORCH_DIR."
            )
        super()._check(override)

    def slurm_apart(self) -> Config:
        return _slurm_settings(self.compose([]), [])

    def compose(self, overrides: Sequence[str]) -> Composed:
        def without(left_out: list[str]) -> Composed:
            kept = [override for override in overrides if override not in left_out]
            return self._with_code_if_needed(partial(Composer.compose, self, kept))

        about_slurm = for_orch(overrides, {})
        with self.steady():
            composed = without(about_slurm)
            orchs = for_orch(about_slurm, composed.config) if about_slurm else []
            if orchs != about_slurm:
                composed = without(orchs)
        orchs = simplify(orchs, names_xps=False)
        composed.slurm = _slurm_settings(composed, orchs)
        composed.overrides = [*composed.overrides, *orchs]
        return composed
