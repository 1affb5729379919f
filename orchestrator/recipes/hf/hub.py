"""Finding a pretrained model, in a folder or on the Hugging Face hub."""

import functools
import json
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...errors import OrchError, UsageError
from ...extras import need
from ...text import shorten
from .options import ModelOptions

ANSWER_SECONDS = 20
_WEIGHTS = ("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json")


class Unreachable(OrchError):
    """The hub doesn't answer. It may from another machine, or later."""


@dataclass(frozen=True)
class Location:
    source: str
    """A folder, or a name on the hub."""
    commit: str | None
    """On the hub, what its revision stands for."""
    config: dict[str, Any]


def _checked_config(path: Path, name: str) -> dict[str, Any]:
    try:
        config = dict(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError, RecursionError) as error:
        raise UsageError(f"model.name is {name!r}, but {path} can't be read: {error}. Save the model again.") from None
    kinds = ", ".join(map(str, config.get("architectures") or [config.get("model_type")]))
    if config.get("is_encoder_decoder") or "ForMaskedLM" in kinds:
        raise UsageError(f"model.name is {name!r}, a {shorten(kinds)}, which is not a causal language model. Use one.")
    return config


def _in_folder(folder: Path, name: str) -> Location:
    if not (folder / "config.json").is_file():
        is_adapter = (folder / "adapter_config.json").is_file()
        what = "an adapter alone. Export it merged" if is_adapter else "no config.json. Give what save_pretrained wrote"
        raise UsageError(f"model.name is {name!r}, but {folder} holds {what}.")
    if not any((folder / file).is_file() for file in _WEIGHTS):
        raise UsageError(f"model.name is {name!r}, but {folder} has no {_WEIGHTS[0]}. Copy the whole model there.")
    return Location(str(folder), None, _checked_config(folder / "config.json", name))


def _refusal(hub: Any, error: Exception, name: str, revision: str | None) -> OrchError:
    kinds, status = hub.errors, getattr(getattr(error, "response", None), "status_code", None)
    token = (
        "Check that the account of your token may read it"
        if hub.get_token()
        else "No token is set: put HF_TOKEN=... in the project's .env, or run `hf auth login`"
    )
    if isinstance(error, kinds.GatedRepoError):
        why = f"it is gated. Accept its terms at {hub.constants.ENDPOINT}/{name}. {token}."
    elif isinstance(error, kinds.RevisionNotFoundError):
        why = f"it has no revision {revision!r}. Check model.revision."
    elif isinstance(error, kinds.RepositoryNotFoundError):
        why = f"there is no such folder, and the hub shows no such model. Check the name. If it is private: {token}."
    elif status in (401, 403):
        why = f"the hub refuses it (HTTP {status}). Check the name. If it is gated or private: {token}."
    elif status == 404:
        why = "the hub has no config.json under that name. Give a whole model for transformers."
    elif isinstance(error, kinds.HFValidationError):
        why = "there is no such folder, and it is not a name for the hub, such as distilbert/distilgpt2."
    elif isinstance(error, kinds.OfflineModeIsEnabled):
        why = "it is not in the cache, and HF_HUB_OFFLINE is set. Run `orch preprocess` without that variable."
    else:
        return Unreachable(
            f"model.name is {name!r}, which is not in the cache, and the hub doesn't answer: "
            f"{shorten(str(error), 200)}. Run `orch preprocess` on a machine that reaches it."
        )
    return UsageError(f"model.name is {name!r}, but {why}")


def _cached(hub: Any, name: str, revision: str | None) -> Path | None:
    """The folder of the model, if its config and its weights are in the cache."""
    config = hub.try_to_load_from_cache(name, "config.json", revision=revision)
    is_whole = isinstance(config, str) and any(Path(config).with_name(file).exists() for file in _WEIGHTS)
    return Path(config).parent if is_whole else None


@functools.lru_cache(maxsize=64)
def _on_hub(name: str, revision: str | None) -> Location:
    hub = need("huggingface_hub", "hf", "Fine-tuning")
    need("huggingface_hub.errors", "hf", "Fine-tuning")
    try:
        if (folder := _cached(hub, name, revision)) is None:
            # A download would fall back on a cached config.json, and hide that the weights can't be had.
            hub.get_hf_file_metadata(hub.hf_hub_url(name, "config.json", revision=revision), timeout=ANSWER_SECONDS)
            folder = Path(hub.hf_hub_download(name, "config.json", revision=revision)).parent
    except Exception as error:  # Each release of the library has its own HTTP client, with its own errors.
        raise _refusal(hub, error, name, revision) from None
    return Location(name, folder.name, _checked_config(folder / "config.json", name))


def locate(model: ModelOptions, data_path: Callable[[str], Path], commit: str | None = None) -> Location:
    """A folder wins over the hub, and a model in the cache is used without asking the hub for a newer one."""
    if not model.name:
        raise UsageError("The config has no model.name. Choose model=hf, which has the settings of this recipe.")
    folder = data_path(model.name)
    location = (
        _in_folder(folder, model.name) if os.path.isdir(folder) else _on_hub(model.name, commit or model.revision)
    )
    if "quantization_config" in location.config:
        raise UsageError(f"model.name is {model.name!r}, which is quantized. Give the model that it was made from.")
    return location
