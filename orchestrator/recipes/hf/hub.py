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

TIMEOUT_SECONDS = 20
_DISK_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EACCES, errno.EROFS)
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
class ModelLocation:
    """Where a pretrained model's files are, with the content of its config.json."""

    source: str
    """A folder, or a name on the hub."""
    folder: Path
    """Where its files are, once they have been fetched."""
    commit: str | None
    """The commit that its revision stands for. None for a folder."""
    config: dict[str, Any]


def _checked_config(path: Path, name: str) -> dict[str, Any]:
    """Read a config.json, and refuse a model that is not a causal language model."""
    try:
        config = dict(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError, RecursionError) as error:
        raise UsageError(
            f"model.name is {name!r}, but {path} can't be read: {error}. Save the model again."
        ) from None
    kinds = ", ".join(map(str, config.get("architectures") or [config.get("model_type")]))
    if config.get("is_encoder_decoder") or "ForMaskedLM" in kinds:
        raise UsageError(
            f"model.name is {name!r}, a {shorten(kinds)}, which is not a causal language model. "
            "Use one."
        )
    return config


def _lacking_weights(folder: Path) -> str | None:
    """Return the name of the first weight file that the folder lacks, if any."""
    first = next((folder / name for name in _WEIGHTS if (folder / name).exists()), None)
    if first is None:
        return _WEIGHTS[0]
    if first.suffix != ".json":
        return None
    try:
        shards = set(json.loads(first.read_bytes())["weight_map"].values())
        return next((name for name in sorted(shards) if not (folder / name).exists()), None)
    except (OSError, ValueError, LookupError, TypeError, AttributeError):
        return f"readable {first.name}"


def _in_folder(folder: Path, name: str) -> ModelLocation:
    if not (folder / "config.json").is_file():
        what = "no config.json. Give what save_pretrained wrote"
        if (folder / "adapter_config.json").is_file():
            what = "an adapter alone. Export it merged"
        raise UsageError(f"model.name is {name!r}, but {folder} holds {what}.")
    if lacking := _lacking_weights(folder):
        raise UsageError(
            f"model.name is {name!r}, but {folder} has no {lacking}. Copy the whole model there."
        )
    return ModelLocation(str(folder), folder, None, _checked_config(folder / "config.json", name))


def _refusal(hub: Any, error: Exception, name: str, revision: str | None) -> OrchError:
    """Return the error to show for one that huggingface_hub raised."""
    errors = hub.errors
    status = getattr(getattr(error, "response", None), "status_code", None)
    token = (
        "Check that the account of your token may read it"
        if hub.get_token()
        else "No token is set: put HF_TOKEN=... in the project's .env, or run `hf auth login`"
    )
    if isinstance(error, errors.GatedRepoError):
        why = f"it is gated. Accept its terms at {hub.constants.ENDPOINT}/{name}. {token}."
    elif isinstance(error, errors.RevisionNotFoundError):
        why = f"it has no revision {revision!r}. Check model.revision."
    elif isinstance(error, errors.RepositoryNotFoundError):
        why = (
            "there is no such folder, and the hub shows no such model. Check the name. "
            f"If it is private: {token}."
        )
    elif status in (401, 403):
        why = (
            f"the hub refuses it (HTTP {status}). Check the name. If it is gated or private: "
            f"{token}."
        )
    elif status == 404:
        why = "the hub has no config.json under that name. Give a whole model for transformers."
    elif isinstance(error, errors.HFValidationError):
        why = (
            "there is no such folder, and it is not a name for the hub, such as "
            "distilbert/distilgpt2."
        )
    elif isinstance(error, errors.OfflineModeIsEnabled):
        why = (
            "it is not in the cache, and HF_HUB_OFFLINE is set. "
            "Run `orch preprocess` without that variable."
        )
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
    """Return the model's folder in Hugging Face's cache, if all of it is there."""
    config = hub.try_to_load_from_cache(name, "config.json", revision=revision)
    if isinstance(config, str) and _is_whole(Path(config).parent):
        return Path(config).parent
    return None


@contextmanager
def _hub_client(name: str, revision: str | None) -> Iterator[Any]:
    """Give the module huggingface_hub, and turn its errors into orch's."""
    hub = need("huggingface_hub", "hf", "Fine-tuning")
    need("huggingface_hub.errors", "hf", "Fine-tuning")
    for client in ("httpx", "httpx2"):  # They log a line for each request.
        logging.getLogger(client).setLevel(logging.WARNING)
    try:
        yield hub
    except Exception as error:  # Each release of the library has another HTTP client's errors.
        if isinstance(error, OSError) and error.errno in _DISK_ERRORS:
            raise OrchError(
                f"{name} can't be downloaded: {error}. Set HF_HOME to a folder with room."
            ) from None
        raise _refusal(hub, error, name, revision) from None


@functools.lru_cache(maxsize=64)
def _on_hub(name: str, revision: str | None) -> ModelLocation:
    """Locate a model of the hub, which downloads no more than its config.json."""
    with _hub_client(name, revision) as hub:
        folder = _cached(hub, name, revision)
        if folder is None:
            # A download alone would fall back on a cached config.json, and hide a refusal.
            url = hub.hf_hub_url(name, "config.json", revision=revision)
            hub.get_hf_file_metadata(url, timeout=TIMEOUT_SECONDS)
            folder = Path(hub.hf_hub_download(name, "config.json", revision=revision)).parent
    return ModelLocation(name, folder, folder.name, _checked_config(folder / "config.json", name))


def locate(
    model: ModelOptions, data_path: Callable[[str], Path], commit: str | None = None
) -> ModelLocation:
    """Find the model in a folder, or else in the cache, or else on the hub.

    A `commit` replaces `model.revision`. The hub isn't asked for a newer version of a cached model.
    """
    if not model.name:
        raise UsageError(
            "The config has no model.name. Choose model=hf, which has the settings of this recipe."
        )
    folder = data_path(model.name)
    if os.path.isdir(folder):
        location = _in_folder(folder, model.name)
    else:
        location = _on_hub(model.name, commit or model.revision)
    if "quantization_config" in location.config:
        raise UsageError(
            f"model.name is {model.name!r}, which is quantized. "
            "Give the model that it was made from."
        )
    return location


def _files_to_fetch(names: list[str]) -> list[str]:
    """Choose among a repository's files: the small ones, then the weights, then their index.

    In that order, a download that is cut short never looks whole.
    """
    names = [name for name in names if "/" not in name.removeprefix("additional_chat_templates/")]
    small = [name for name in names if name.endswith(_SMALL_FILES)]
    small = [name for name in small if not name.endswith(".index.json")]
    weights = [name for name in names if name.startswith("model") and name.endswith(".safetensors")]
    weights = weights or [name for name in names if name.startswith("pytorch_model")]
    index = [name for name in _WEIGHTS if name in names][:1]
    return [*small, *weights, *index]


def fetch(location: ModelLocation) -> ModelLocation:
    """Download what the cache lacks of a model on the hub."""
    if location.commit and not _is_whole(location.folder):
        with _hub_client(location.source, location.commit) as hub:
            names = hub.list_repo_files(location.source, revision=location.commit)
            for name in _files_to_fetch(names):
                hub.hf_hub_download(location.source, name, revision=location.commit)
    return location
