"""The project's own trainer: the model and batch in its config, and the layouts that it can run."""

import math
import os
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from ..config.layout import DEGREES
from ..config.overrides import key_of, to_overrides
from ..errors import UsageError, raise_all
from ..experiment.config import leaves
from ..grid.recipe_checks import RecipeChecks
from ..project.project import Project
from ..recipes.recipe import Recipe
from ..text import some
from .catalog import find_model
from .keys import FINE_TUNING, LM, SHAPE, SOLVER, UNSPLIT, WHOLE_SOLVER, Keys, Settings
from .models import Model, round_up
from .search import Space, shape_of

_KEYS_OF_LM = {"model.dim", "model.context", "solver.prompt"}
_KEYS_OF_FINE_TUNING = {"model.name", "solver.max_length"}
_NEEDED = ("layers", "hidden", "heads", "vocab")
_SECTIONS = ("model", "solver", "dataset", "optim", "dtype", "slurm")


class ProjectTrainer:
    """What the project's config, with some overrides, says about its training.

    Args:
        keys: Where the config has the planner's values. A solver's are known without this.
    """

    def __init__(self, project: Project, overrides: Sequence[str], keys: Keys | None) -> None:
        self.project = project
        self.overrides = list(overrides)
        composed = project.composer().compose(self.overrides)
        sections = set(_SECTIONS)
        for key in keys.fields.values() if keys else ():
            if isinstance(key, str):
                sections.add(key.lstrip("+").partition(".")[0])
        self.config = dict(leaves(composed.config | composed.resolved(sections)))
        """The config's values, by dotted key."""
        self.is_solver = (
            keys is None and project.entry.runs_solver and "solver._target_" in self.config
        )
        if keys is None and not self.is_solver:
            raise UsageError(
                "This project has a trainer of its own, so the planner doesn't know its config's "
                "keys. Name them in a file for --keys, or give --model and leave --write-grid out."
            )
        self.is_lm = self.is_solver and self.config.keys() >= _KEYS_OF_LM
        self.fine_tunes = self.is_solver and self.config.keys() >= _KEYS_OF_FINE_TUNING
        self.keys = keys or self._solver_keys(RecipeChecks(project).recipe(composed))
        self.values = self.keys.read(self.config)
        """The planner's fields that the config has values for."""

    def _solver_keys(self, recipe: Recipe | None) -> Keys:
        """Return a solver's keys, without those of the parallelism that it can't use."""
        if self.is_lm:
            keys = LM
        elif self.fine_tunes:
            keys = FINE_TUNING
        else:
            keys = WHOLE_SOLVER if recipe and recipe.splits is False else SOLVER
        fields = dict(keys.fields)
        unusable = set(recipe.undeclared if recipe else ())
        if self.config.get("dtype") == "float16":
            unusable = set(DEGREES)
            fields |= WHOLE_SOLVER.fields
        if "pp" in unusable:
            unusable.add("interleave")
        if type(self.config.get("dataset.train.batch_size")) is int:
            fields["global_batch"] = "dataset.train.batch_size"
        usable = {name: key for name, key in fields.items() if name not in unusable}
        return replace(keys, fields=usable)

    @property
    def has_shape_keys(self) -> bool:
        """Whether the config can give the model's sizes."""
        return not self.keys.fields.keys().isdisjoint(SHAPE)

    def overridden(self) -> dict[str, Any]:
        """Return the values that the overrides themselves set."""
        named = set(map(key_of, self.overrides))
        return {name: value for name, value in self.values.items() if named & self.keys.names(name)}

    def model(self) -> Model:
        """Return the model that the config describes."""
        if self.fine_tunes:
            name = str(self.config["model.name"])
            folder = str(self.project.root / name)
            return find_model(folder if os.path.isdir(folder) else name)
        shape = {name: self.values[name] for name in SHAPE if name in self.values}
        if missing := [name for name in _NEEDED if name not in shape]:
            raise UsageError(
                f"The project's config doesn't tell the model's {some(missing)}. "
                "Give --model, or name those keys in a file for --keys."
            )
        shape["active_experts"] = shape.get("active_experts", 2) if shape.get("experts") else 0
        if "ffn" not in shape:  # The MLP is then taken to be GPT's.
            shape |= {"ffn": 4 * shape["hidden"], "gated": False}
        return Model("the project's model", **shape)

    def job_fields(self) -> dict[str, Any]:
        """Return the fields of a `TrainingJob` that a solver's settings decide."""
        if not self.is_solver:
            return {}
        get = self.config.get
        rank = get("model.lora.rank") if self.fine_tunes and get("model.lora.use") else 0
        return {
            "trainer": "lm" if self.is_lm else "generic",
            "ema": bool(get("optim.ema.use")) and get("optim.ema.device") != "cpu",
            "precision": "fp32" if get("dtype") == "float32" else "bf16",
            "lora_rank": rank if type(rank) is int else 0,
            "paired": self.fine_tunes and "solver.beta" in self.config,
        }

    def _how_to_add(self) -> str:
        if not self.is_solver:
            return "add it to the file for --keys"
        if self.config.get("dtype") == "float16":
            return "use bfloat16"
        return "add it to declare_parallelism()"

    def narrowed(self, space: Space) -> Space:
        """Return the part of a space that the config can express, and refuse any other."""
        problems = []
        narrower: dict[str, Any] = {}
        for name in UNSPLIT:
            possible = self.keys.choices(name)
            if possible is None:
                continue
            asked = getattr(space, name)
            if others := [value for value in asked or () if value not in possible]:
                problems.append(
                    f"--{name} has {some(map(str, others))}, and the trainer only takes "
                    f"{some(map(str, possible))}. Leave that out, or {self._how_to_add()}."
                )
            narrower[name] = asked or possible
        raise_all(problems)
        return replace(space, **narrower, may_fuse=space.may_fuse and not self.is_solver)

    def changes(self, trials: Sequence[Settings]) -> list[Settings]:
        """Return each trial's settings, without the keys that no trial changes.

        A solver's key that the config lacks gets the `+` that adds it.
        """
        spellings = {}
        for settings in trials:
            for key, value in settings.items():
                if key not in self.config:
                    spellings[key] = f"+{key}" if self.is_solver else key
                elif self.config[key] != value:
                    spellings[key] = key
        return [
            {spellings[key]: value for key, value in settings.items() if key in spellings}
            for settings in trials
        ]

    def as_overrides(self, settings: Settings) -> list[str]:
        if write := self.project.write_overrides:
            return write(settings)
        return to_overrides(settings, self.project.composer().groups)


def as_lm_builds(model: Model) -> Model:
    """Return the Llama that the `lm` recipe builds for a decoder, with as many weights."""
    if model.kind != "decoder":
        raise UsageError(
            f"{model.name} is an {model.kind}, and the lm recipe trains decoders. "
            "Give --keys for your own trainer."
        )
    ffn = model.ffn + model.shared_ffn // (model.active_experts or 1)
    if not model.gated:  # Three matrices take the place of two.
        ffn = round_up(math.ceil(2 * ffn / 3), 64)
    vocab = model.vocab if model.vocab % 8 == 0 else round_up(model.vocab, 128)
    sizes = {name: getattr(model, name) for name in SHAPE}
    built = replace(Model(model.name, **sizes), ffn=ffn, vocab=max(256, vocab))
    raise_all(shape_of(built, 1).problems())
    return built
