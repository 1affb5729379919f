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
from .hub import Location
from .options import Lora, ModelOptions


@contextmanager
def _loading(model: ModelOptions) -> Iterator[Any]:
    """Gives transformers, without the progress bars that would fill a log."""
    transformers = need("transformers", "hf", "Fine-tuning")
    from safetensors import SafetensorError

    bars = transformers.utils.logging
    had_bars = bars.is_progress_bar_enabled()
    bars.disable_progress_bar()
    try:
        yield transformers
    except (OSError, ValueError, ImportError, SafetensorError) as error:
        said = shorten(" ".join(str(error).split()), 400)
        advice = (
            " If you trust it, set model.trust_remote_code=true."
            if "trust_remote_code" in str(error)
            else ""
        )
        kind = OrchError if isinstance(error, OSError) else UsageError
        raise kind(
            f"model.name is {model.name!r}, which transformers can't load: {said}{advice}"
        ) from None
    finally:
        if had_bars:
            bars.enable_progress_bar()


def load_tokenizer(model: ModelOptions, location: Location, chat_template: str | None) -> Any:
    with _loading(model) as transformers:
        tokenizer = transformers.AutoTokenizer.from_pretrained(
            location.folder, trust_remote_code=model.trust_remote_code
        )
    tokenizer.chat_template = chat_template or tokenizer.chat_template
    return tokenizer


def positions_of(location: Location) -> int | None:
    config = location.config.get("text_config") or location.config
    return config.get("max_position_embeddings") or config.get("n_positions")


def stops_of(location: Location) -> list[int]:
    """The tokens at which the pretrained model stops generating, from the files that transformers reads them in."""
    try:
        stops = json.loads((location.folder / "generation_config.json").read_bytes()).get(
            "eos_token_id"
        )
    except (OSError, ValueError, AttributeError):
        stops = location.config.get(
            "eos_token_id", (location.config.get("text_config") or {}).get("eos_token_id")
        )
    return [
        token
        for token in (stops if isinstance(stops, list) else [stops])
        if isinstance(token, int) and token >= 0
    ]


def load_model(model: ModelOptions, location: Location, dtype: torch.dtype) -> nn.Module:
    with _loading(model) as transformers:
        loaded, report = transformers.AutoModelForCausalLM.from_pretrained(
            location.folder,
            dtype=dtype,
            output_loading_info=True,
            trust_remote_code=model.trust_remote_code,
        )
    if missing := sorted(report["missing_keys"]):
        raise UsageError(
            f"model.name is {model.name!r}, whose files lack weights that a causal language model needs: "
            f"{some(missing, 4)}. They would be random. Give a model that was saved whole."
        )
    return loaded


def _drop_frozen(model: nn.Module, state: dict[str, Any], prefix: str, metadata: Any) -> None:
    for name in [name for name in state if name.startswith(prefix) and ".lora_" not in name]:
        del state[name]


def _excuse_frozen(model: nn.Module, keys: Any) -> None:
    keys.missing_keys[:] = [name for name in keys.missing_keys if ".lora_" in name]


def with_adapter(model: Any, lora: Lora) -> nn.Module:
    """The model, frozen, with LoRA. Its state is the adapter alone, and so are checkpoints, best state and EMA."""
    peft = need("peft", "hf", "LoRA")
    from transformers.pytorch_utils import Conv1D

    head = model.get_output_embeddings()
    linear = [
        name
        for name, one in model.named_modules()
        if isinstance(one, nn.Linear | Conv1D) and one is not head
    ]
    wanted = [lora.targets] if isinstance(lora.targets, str) else lora.targets
    matches = {
        one: [name for name in linear if one == "all-linear" or f".{name}".endswith(f".{one}")]
        for one in wanted
    }
    if unknown := [one for one, names in matches.items() if not names]:
        names = dict.fromkeys(name.rpartition(".")[2] for name in linear)
        raise UsageError(
            f"model.lora.targets has {some(unknown)}, but the model's linear layers are: {some(names, 20)}. "
            "Choose among those, or use all-linear."
        )
    targets = sorted({name for names in matches.values() for name in names})
    config = peft.LoraConfig(
        task_type="CAUSAL_LM",
        r=lora.rank,
        lora_alpha=lora.alpha,
        lora_dropout=lora.dropout,
        target_modules=targets,
    )
    with warnings.catch_warnings():
        warnings.filterwarnings(
            "ignore", "fan_in_fan_out"
        )  # peft says that it has seen to GPT-2's layout.
        adapted = peft.get_peft_model(model, config)
    adapted.register_state_dict_post_hook(_drop_frozen)
    adapted.register_load_state_dict_post_hook(_excuse_frozen)
    return adapted
