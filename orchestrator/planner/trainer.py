"""The project's own trainer: the model and the batch that its config has, and the layouts that it can be given."""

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
from ..text import some
from .catalog import find_model
from .keys import FINE_TUNING, LM, SHAPE, SOLVER, UNSPLIT, WHOLE_SOLVER, Keys, Settings
from .models import Model
from .search import Space, shape_of

_NEEDED = ("layers", "hidden", "heads", "vocab")
_SECTIONS = ("model", "solver", "dataset", "optim", "dtype", "slurm")


class Trainer:
    def __init__(self, project: Project, overrides: Sequence[str], keys: Keys | None) -> None:
        self.project, self.overrides = project, list(overrides)
        composed = project.composer().compose(self.overrides)
        named = [
            key.lstrip("+").partition(".")[0]
            for key in (keys.fields if keys else {}).values()
            if type(key) is str
        ]
        self.config = dict(leaves(composed.config | composed.resolved({*_SECTIONS, *named})))
        recipe = RecipeChecks(project).recipe(composed)
        self.is_solver = (
            keys is None and project.entry.runs_solver and "solver._target_" in self.config
        )
        self.is_lm = (
            self.is_solver and {"model.dim", "model.context", "solver.prompt"} <= self.config.keys()
        )
        self.fine_tunes = (
            self.is_solver and {"model.name", "solver.max_length"} <= self.config.keys()
        )
        if keys is None and not self.is_solver:
            raise UsageError(
                "This project has a trainer of its own, so the planner doesn't know its config's keys. Name them in a "
                "file for --keys, or give --model and leave --write-grid out."
            )
        usual = WHOLE_SOLVER if recipe and recipe.splits is False else SOLVER
        self.keys = keys or (LM if self.is_lm else FINE_TUNING if self.fine_tunes else usual)
        lacking = (
            DEGREES
            if self.config.get("dtype") == "float16"
            else recipe.undeclared
            if recipe
            else ()
        )
        if self.is_solver and lacking:
            fields = {name: key for name, key in self.keys.fields.items() if name not in lacking}
            if "pp" in lacking:
                fields.pop("interleave", None)
            if self.config.get("dtype") == "float16":
                fields |= WHOLE_SOLVER.fields
            self.keys = replace(self.keys, fields=fields)
        self.values = self.keys.read(self.config)
        if self.is_solver and type(own := self.config.get("dataset.train.batch_size")) is int:
            self.keys = replace(
                self.keys, fields=self.keys.fields | {"global_batch": "dataset.train.batch_size"}
            )
            self.values["global_batch"] = own

    def overridden(self) -> dict[str, Any]:
        """The values that the overrides themselves set."""
        named = set(map(key_of, self.overrides))
        return {name: value for name, value in self.values.items() if named & self.keys.names(name)}

    def model(self) -> Model:
        if self.fine_tunes:
            name = str(self.config["model.name"])
            return find_model(
                folder if os.path.isdir(folder := str(self.project.root / name)) else name
            )
        shape = {name: self.values[name] for name in SHAPE if name in self.values}
        if missing := [name for name in _NEEDED if name not in shape]:
            raise UsageError(
                f"The project's config doesn't tell the model's {some(missing)}. Give --model, or name those keys in "
                "a file for --keys."
            )
        shape["active_experts"] = shape.get("active_experts", 2) if shape.get("experts") else 0
        # Without a size for it, the MLP is taken to be GPT's.
        return Model(
            "the project's model", gated="ffn" in shape, **{"ffn": 4 * shape["hidden"]} | shape
        )

    def habits(self) -> dict[str, Any]:
        """The fields of a job that orch's solvers have settings for."""
        if not self.is_solver:
            return {}
        get = self.config.get
        rank = get("model.lora.rank") if self.fine_tunes and get("model.lora.use") else 0
        return {
            "ema": bool(get("optim.ema.use")) and get("optim.ema.device") != "cpu",
            "precision": "fp32" if get("dtype") == "float32" else "bf16",
            "lora_rank": rank if type(rank) is int else 0,
            "paired": self.fine_tunes and "solver.beta" in self.config,
        }

    def _how_to_add(self) -> str:
        if not self.is_solver:
            return "add it to the file for --keys"
        return (
            "use bfloat16"
            if self.config.get("dtype") == "float16"
            else "add it to declare_parallelism()"
        )

    def narrowed(self, space: Space) -> Space:
        """To what the trainer has keys for."""
        problems, narrower = [], dict[str, Any]()
        for name in UNSPLIT:
            if (possible := self.keys.choices(name)) is None:
                continue
            asked = getattr(space, name)
            if others := [one for one in asked or () if one not in possible]:
                problems.append(
                    f"--{name} has {some(map(str, others))}, and the trainer only takes "
                    f"{some(map(str, possible))}. Leave that out, or {self._how_to_add()}."
                )
            narrower[name] = asked or possible
        raise_all(problems)
        return replace(space, **narrower, may_fuse=space.may_fuse and not self.is_solver)

    def changes(self, each: Sequence[Settings]) -> list[Settings]:
        """Without the keys that all leave as they are. One of orch's own that the config lacks is added."""
        changed = {
            key
            for one in each
            for key in one
            if key not in self.config or self.config[key] != one[key]
        }
        return [
            {
                "+" * (self.is_solver and key not in self.config) + key: one[key]
                for key in one
                if key in changed
            }
            for one in each
        ]

    def as_overrides(self, settings: Settings) -> list[str]:
        if write := self.project.write_overrides:
            return write(settings)
        return to_overrides(settings, self.project.composer().groups)


def as_lm_builds(model: Model) -> Model:
    """The recipe's transformer is Llama's. Another decoder gets the same sizes, and as many weights in its MLP."""
    if model.kind != "decoder":
        raise UsageError(
            f"{model.name} is an {model.kind}, and the lm recipe trains decoders. Give --keys for your own trainer."
        )
    ffn = model.ffn + model.shared_ffn // (model.active_experts or 1)
    ffn = ffn if model.gated else -(-2 * ffn // (3 * 64)) * 64
    vocab = max(256, model.vocab if model.vocab % 8 == 0 else -(-model.vocab // 128) * 128)
    built = replace(
        Model(model.name, **{name: getattr(model, name) for name in SHAPE}), ffn=ffn, vocab=vocab
    )
    raise_all(shape_of(built, 1).problems())
    return built
