"""Finding a pretrained model, in a folder or on the Hugging Face hub."""

import errno
import functools
import json
import logging
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...errors import OrchError, UsageError
from ...text import shorten
from ...util.extras import need
from .options import ModelOptions

ANSWER_SECONDS = 20
_SMALL_FILES = (".json", ".jinja", ".py", ".txt", ".model", ".tiktoken")
_WEIGHTS = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)


class Unreachable(OrchError):
    """The hub doesn't answer. It may from another machine, or later."""


@dataclass(frozen=True)
class Location:
    source: str
    """A folder, or a name on the hub."""
    folder: Path
    """Where its files are, once they have been fetched."""
    commit: str | None
    """On the hub, what its revision stands for."""
    config: dict[str, Any]


def _checked_config(path: Path, name: str) -> dict[str, Any]:
    try:
        config = dict(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError, RecursionError) as error:
        raise UsageError(
            f"model.name is {name!r}, but {path} can't be read: {error}. Save the model again."
        ) from None
    kinds = ", ".join(map(str, config.get("architectures") or [config.get("model_type")]))
    if config.get("is_encoder_decoder") or "ForMaskedLM" in kinds:
        raise UsageError(
            f"model.name is {name!r}, a {shorten(kinds)}, which is not a causal language model. Use one."
        )
    return config


def _lacking_weights(folder: Path) -> str | None:
    """The first file of weights that isn't there."""
    if (
        first := next((folder / name for name in _WEIGHTS if (folder / name).exists()), None)
    ) is None:
        return _WEIGHTS[0]
    try:
        shards = (
            set(json.loads(first.read_bytes())["weight_map"].values())
            if first.suffix == ".json"
            else set()
        )
        return next((name for name in sorted(shards) if not (folder / name).exists()), None)
    except (OSError, ValueError, LookupError, TypeError, AttributeError):
        return f"readable {first.name}"


def _in_folder(folder: Path, name: str) -> Location:
    if not (folder / "config.json").is_file():
        is_adapter = (folder / "adapter_config.json").is_file()
        what = (
            "an adapter alone. Export it merged"
            if is_adapter
            else "no config.json. Give what save_pretrained wrote"
        )
        raise UsageError(f"model.name is {name!r}, but {folder} holds {what}.")
    if lacking := _lacking_weights(folder):
        raise UsageError(
            f"model.name is {name!r}, but {folder} has no {lacking}. Copy the whole model there."
        )
    return Location(str(folder), folder, None, _checked_config(folder / "config.json", name))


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


def _is_whole(folder: Path) -> bool:
    """Whether the cache has the tokenizer and all of the weights."""
    return (folder / "tokenizer_config.json").exists() and not _lacking_weights(folder)


def _cached(hub: Any, name: str, revision: str | None) -> Path | None:
    config = hub.try_to_load_from_cache(name, "config.json", revision=revision)
    return (
        Path(config).parent if isinstance(config, str) and _is_whole(Path(config).parent) else None
    )


@contextmanager
def _asking(name: str, revision: str | None) -> Iterator[Any]:
    hub = need("huggingface_hub", "hf", "Fine-tuning")
    need("huggingface_hub.errors", "hf", "Fine-tuning")
    for client in ("httpx", "httpx2"):
        logging.getLogger(client).setLevel(
            logging.WARNING
        )  # Or the log has a line for each request.
    try:
        yield hub
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EACCES, errno.EROFS):
            raise OrchError(
                f"{name} can't be downloaded: {error}. Set HF_HOME to a folder with room."
            ) from None
        raise _refusal(hub, error, name, revision) from None
    except (
        Exception
    ) as error:  # Each release of the library has its own HTTP client, with its own errors.
        raise _refusal(hub, error, name, revision) from None


@functools.lru_cache(maxsize=64)
def _on_hub(name: str, revision: str | None) -> Location:
    with _asking(name, revision) as hub:
        if (folder := _cached(hub, name, revision)) is None:
            # A download would fall back on a cached config.json, and hide that the weights can't be had.
            hub.get_hf_file_metadata(
                hub.hf_hub_url(name, "config.json", revision=revision), timeout=ANSWER_SECONDS
            )
            folder = Path(hub.hf_hub_download(name, "config.json", revision=revision)).parent
    return Location(name, folder, folder.name, _checked_config(folder / "config.json", name))


def locate(
    model: ModelOptions, data_path: Callable[[str], Path], commit: str | None = None
) -> Location:
    """A folder wins over the hub, and a model in the cache is used without asking the hub for a newer one."""
    if not model.name:
        raise UsageError(
            "The config has no model.name. Choose model=hf, which has the settings of this recipe."
        )
    folder = data_path(model.name)
    location = (
        _in_folder(folder, model.name)
        if os.path.isdir(folder)
        else _on_hub(model.name, commit or model.revision)
    )
    if "quantization_config" in location.config:
        raise UsageError(
            f"model.name is {model.name!r}, which is quantized. Give the model that it was made from."
        )
    return location


def fetch(location: Location) -> Location:
    """Download what the cache lacks. The weights come last, so that a download that is cut short isn't whole."""
    if location.commit and not _is_whole(location.folder):
        with _asking(location.source, location.commit) as hub:
            names = hub.list_repo_files(location.source, revision=location.commit)
            names = [
                name for name in names if "/" not in name.removeprefix("additional_chat_templates/")
            ]
            weights = [
                name for name in names if name.startswith("model") and name.endswith(".safetensors")
            ]
            weights = weights or [name for name in names if name.startswith("pytorch_model")]
            small = [
                name
                for name in names
                if name.endswith(_SMALL_FILES) and not name.endswith(".index.json")
            ]
            indexes = [name for name in _WEIGHTS if name in names][:1]
            for name in (*small, *weights, *indexes):
                hub.hf_hub_download(location.source, name, revision=location.commit)
    return location
