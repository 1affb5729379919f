"""Finding a model by its name, its `config.json`, or its place in Hugging Face's cache."""

import functools
import os
import re
from dataclasses import replace
from pathlib import Path

from ..errors import UsageError, did_you_mean
from ..project.pyproject import read_toml
from ..text import shorten
from .hugging_face import read_config
from .models import Model


@functools.cache
def built_in() -> dict[str, Model]:
    """Return the models of models.toml by name. One may be `like` an earlier one."""
    tables = read_toml(Path(__file__).with_name("models.toml"))
    for name, fields in tables.items():
        tables[name] = tables.get(fields.pop("like", None), {}) | fields
    return {name: Model(name, **fields) for name, fields in tables.items()}


def _plain(name: str) -> str:
    """Strip a name down, so that `meta-llama/Meta-Llama-3-8B-Instruct` matches `llama3-8b`."""
    return re.sub(
        r"^meta-|-(hf|instruct|chat|it|uncased)\b|[-_]", "", name.rpartition("/")[2].lower()
    )


def _cached(name: str) -> Path | None:
    """Return the newest config.json that Hugging Face's cache has for a model of the hub."""
    if not re.fullmatch(r"[\w.-]{1,100}(/[\w.-]{1,100})?", name):
        return None
    user_cache = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    home = os.environ.get("HF_HOME") or Path(user_cache, "huggingface")
    cache = Path(os.environ.get("HF_HUB_CACHE") or Path(home, "hub")).expanduser()
    configs = (cache / f"models--{name.replace('/', '--')}").glob("snapshots/*/config.json")
    return max(filter(os.path.isfile, configs), key=os.path.getmtime, default=None)


def find_model(name: str) -> Model:
    """Return the model with this built-in name, path or name on the hub. Nothing is fetched."""
    models = built_in()
    path = os.path.expanduser(name)
    if name in models:
        return models[name]
    if name.endswith(".json") or os.path.exists(path):
        return read_config(Path(path))
    if cached := _cached(name):
        return replace(read_config(cached), name=name)
    by_plain_name = {_plain(known): model for known, model in models.items()}
    if _plain(name) in by_plain_name:
        return by_plain_name[_plain(name)]
    raise UsageError(
        f"There is no model {shorten(name)!r}.{did_you_mean(name.lower(), models)} Give a Hugging "
        f"Face config.json, or one of: {', '.join(models)}."
    )
