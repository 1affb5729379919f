"""Loading a pretrained model and its tokenizer, and giving the model an adapter."""

import json
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from ...errors import OrchError, UsageError
from ...text import shorten, some
from ...util.extras import need
from .hub import ModelLocation
from .options import Lora, ModelOptions


@contextmanager
def _loading(model: ModelOptions) -> Iterator[Any]:
    """Give the module transformers, without its progress bars, and turn its errors into orch's."""
    transformers = need("transformers", "hf", "Fine-tuning")
    from safetensors import SafetensorError

    bars = transformers.utils.logging
    had_bars = bars.is_progress_bar_enabled()
    bars.disable_progress_bar()
    try:
        yield transformers
    except (OSError, ValueError, ImportError, SafetensorError) as error:
        cause = shorten(" ".join(str(error).split()), 400)
        if "trust_remote_code" in str(error):
            cause += " If you trust it, set model.trust_remote_code=true."
        kind = OrchError if isinstance(error, OSError) else UsageError
        raise kind(
            f"model.name is {model.name!r}, which transformers can't load: {cause}"
        ) from None
    finally:
        if had_bars:
            bars.enable_progress_bar()


def load_tokenizer(model: ModelOptions, location: ModelLocation, chat_template: str | None) -> Any:
    """Load the model's tokenizer. A `chat_template` replaces its own."""
    with _loading(model) as transformers:
        tokenizer = transformers.AutoTokenizer.from_pretrained(
            location.folder, trust_remote_code=model.trust_remote_code
        )
    tokenizer.chat_template = chat_template or tokenizer.chat_template
    return tokenizer


def positions_of(location: ModelLocation) -> int | None:
    """Return the longest sequence that the model takes, if its config says."""
    config = location.config.get("text_config") or location.config
    return config.get("max_position_embeddings") or config.get("n_positions")


def stops_of(location: ModelLocation) -> list[int]:
    """Return the tokens at which the pretrained model stops generating."""
    try:
        generation = json.loads((location.folder / "generation_config.json").read_bytes())
        stops = generation.get("eos_token_id")
    except (OSError, ValueError, AttributeError):
        text_config = location.config.get("text_config") or {}
        stops = location.config.get("eos_token_id", text_config.get("eos_token_id"))
    tokens = stops if isinstance(stops, list) else [stops]
    return [token for token in tokens if isinstance(token, int) and token >= 0]


def load_model(model: ModelOptions, location: ModelLocation, dtype: torch.dtype) -> nn.Module:
    """Load the pretrained model, and refuse one that would be left with random weights."""
    with _loading(model) as transformers:
        loaded, report = transformers.AutoModelForCausalLM.from_pretrained(
            location.folder,
            dtype=dtype,
            output_loading_info=True,
            trust_remote_code=model.trust_remote_code,
        )
    if missing := sorted(report["missing_keys"]):
        raise UsageError(
            f"model.name is {model.name!r}, whose files lack weights that a causal language model "
            f"needs: {some(missing, 4)}. They would be random. Give a model that was saved whole."
        )
    return loaded


def _drop_frozen(model: nn.Module, state: dict[str, Any], prefix: str, metadata: Any) -> None:
    """A state dict hook that keeps only the adapter."""
    for name in [name for name in state if name.startswith(prefix) and ".lora_" not in name]:
        del state[name]


def _excuse_frozen(model: nn.Module, keys: Any) -> None:
    """A loading hook that lets all but the adapter be missing."""
    keys.missing_keys[:] = [name for name in keys.missing_keys if ".lora_" in name]


def _lora_targets(model: Any, targets: list[str] | str) -> list[str]:
    """Return the full names of the linear layers that `model.lora.targets` means."""
    from transformers.pytorch_utils import Conv1D

    head = model.get_output_embeddings()
    linear = [
        name
        for name, module in model.named_modules()
        if isinstance(module, nn.Linear | Conv1D) and module is not head
    ]
    matches = {}
    for target in [targets] if isinstance(targets, str) else targets:
        named = [name for name in linear if f".{name}".endswith(f".{target}")]
        matches[target] = linear if target == "all-linear" else named
    if unknown := [target for target, names in matches.items() if not names]:
        choices = dict.fromkeys(name.rpartition(".")[2] for name in linear)
        raise UsageError(
            f"model.lora.targets has {some(unknown)}, but the model's linear layers are: "
            f"{some(choices, 20)}. Choose among those, or use all-linear."
        )
    return sorted({name for names in matches.values() for name in names})


def with_adapter(model: Any, lora: Lora) -> nn.Module:
    """Freeze the model and add LoRA. Its state dict, and so a checkpoint, is the adapter alone."""
    peft = need("peft", "hf", "LoRA")
    config = peft.LoraConfig(
        task_type="CAUSAL_LM",
        r=lora.rank,
        lora_alpha=lora.alpha,
        lora_dropout=lora.dropout,
        target_modules=_lora_targets(model, lora.targets),
    )
    with warnings.catch_warnings():
        # peft only reports that it has adapted to GPT-2's transposed weights.
        warnings.filterwarnings("ignore", "fan_in_fan_out")
        adapted = peft.get_peft_model(model, config)
    adapted.register_state_dict_post_hook(_drop_frozen)
    adapted.register_load_state_dict_post_hook(_excuse_frozen)
    return adapted
