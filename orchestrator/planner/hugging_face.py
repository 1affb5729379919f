"""Reading a model's shape from a Hugging Face `config.json`, without transformers."""

import json
from pathlib import Path
from typing import Any

from ..errors import UsageError, did_you_mean, raise_all
from ..text import shorten
from .models import MAX_SIZE, Model

MAX_BYTES = 1 << 20

_KEYS = {
    "layers": ("num_hidden_layers", "n_layer", "num_layers"),
    "hidden": ("hidden_size", "n_embd", "d_model"),
    "heads": ("num_attention_heads", "n_head", "num_heads"),
    "ffn": ("intermediate_size", "n_inner", "d_ff"),
    "vocab": ("vocab_size",),
    "kv_heads": ("num_key_value_heads",),
    "head_dim": ("head_dim", "d_kv"),
    "tied": ("tie_word_embeddings",),
}
_POSITIONS = ("n_positions", "max_position_embeddings")
_BIASED = {
    "gated": False,
    "tied": True,
    "norm_bias": True,
    "qkv_bias": True,
    "out_bias": True,
    "mlp_bias": True,
}
_GEMMA = {"tied": True, "head_dim": 256}
_GEMMA2 = _GEMMA | {"kv_heads": 4, "norms": 4}
_FAMILIES: dict[str, dict[str, Any]] = {
    "bert": _BIASED | {"kind": "encoder"},
    "gemma": _GEMMA | {"kv_heads": 16},
    "gemma2": _GEMMA2,
    "gemma3_text": _GEMMA2 | {"heads": 8, "vocab": 262_208, "qk_norm": True},
    "gpt2": _BIASED,
    "gpt_bigcode": _BIASED,
    "gpt_neox": _BIASED | {"tied": False},
    "llama": {},
    "mistral": {"kv_heads": 8},
    "mixtral": {"kv_heads": 8},
    "nemotron": {"gated": False, "norm_bias": True},
    "qwen2": {"qkv_bias": True},
    "qwen2_moe": {"qkv_bias": True},
    "qwen3": {"qk_norm": True, "head_dim": 128},
    "qwen3_moe": {"qk_norm": True, "kv_heads": 4},
    "starcoder2": _BIASED | {"kv_heads": 2},
    "t5": {"kind": "encoder-decoder", "tied": True, "head_dim": 64},
}
"""What each `model_type` has where its config says nothing."""


class _ModelConfig:
    """The values of a config.json, with the problems of those that have been asked for."""

    def __init__(self, values: dict[str, Any], path: Path) -> None:
        self.values = values
        self.path = path
        self.problems: list[str] = []

    def get(self, *keys: str, default: Any = None) -> Any:
        """Return the size or flag under the first of these keys that is set.

        Without a default, one must be set. After a problem, any valid value comes back.
        """
        key = next((key for key in keys if self.values.get(key) is not None), None)
        if key is None:
            if default is None:
                self.problems.append(f"{self.path} has no {keys[0]}. Add it.")
            return 1 if default is None else default
        value = self.values[key]
        is_flag = isinstance(default, bool)
        is_size = type(value) is int and 0 < value <= MAX_SIZE
        if (is_flag and isinstance(value, bool)) or (is_size and not is_flag):
            return value
        wanted = "true or false" if is_flag else f"a whole number from 1 to {MAX_SIZE:,}"
        self.problems.append(
            f"{self.path} has {key}={shorten(repr(value))}, which must be {wanted}."
        )
        return default or 1


def _read(path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise UsageError(
            f"There is no file {shorten(str(path), 200)}. "
            "Give a model's config.json, or its folder."
        )
    size = path.stat().st_size
    if size > MAX_BYTES:
        raise UsageError(
            f"{path} has {size:,} bytes, and a config.json may have {MAX_BYTES:,}. "
            "Is it the right file?"
        )
    try:
        values = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        cause = (
            "it is nested too deeply"
            if isinstance(error, RecursionError)
            else shorten(str(error), 200)
        )
        raise UsageError(f"{path} is not valid JSON: {cause}. Mend the file.") from None
    if not isinstance(values, dict):
        raise UsageError(
            f"{path} holds a {type(values).__name__}, and a model's config is an object. "
            "Check the file."
        )
    return values


def _particulars(family: str, config: _ModelConfig, fields: dict[str, Any]) -> dict[str, Any]:
    """Return the fields that only some families have, or that they spell in their own way."""
    get = config.get
    extra: dict[str, Any] = {}
    if family in ("gpt2", "gpt_bigcode", "bert"):
        extra["positions"] = get(*_POSITIONS, default=512 if family == "bert" else 1024)
    if family == "bert":
        extra["token_types"] = get("type_vocab_size", default=2)
    elif family == "gpt_bigcode":
        extra["kv_heads"] = 1 if get("multi_query", default=True) else 0
    elif family == "starcoder2":
        extra |= dict.fromkeys(("qkv_bias", "out_bias", "mlp_bias"), get("use_bias", default=True))
    elif family == "t5":
        extra["decoder_layers"] = get("num_decoder_layers", default=fields["layers"])
        extra["position_buckets"] = get("relative_attention_num_buckets", default=32)
        extra["gated"] = str(config.values.get("feed_forward_proj")).startswith("gated")
    elif family.startswith("qwen2"):
        extra["qkv_bias"] = family == "qwen2" or get("qkv_bias", default=True)
    elif family not in ("gpt2", "mistral", "mixtral"):
        extra |= dict.fromkeys(
            ("qkv_bias", "out_bias"), get("attention_bias", default=family == "gpt_neox")
        )
        if family in ("llama", "nemotron"):
            extra["mlp_bias"] = get("mlp_bias", default=False)
    if family == "mixtral" or family.endswith("_moe"):
        extra["experts"] = get("num_local_experts", "num_experts")
        extra["active_experts"] = get("num_experts_per_tok")
    if family.endswith("_moe"):
        extra["ffn"] = get("moe_intermediate_size")
        extra["shared_ffn"] = get("shared_expert_intermediate_size") if family == "qwen2_moe" else 0
        if config.values.get("mlp_only_layers") or get("decoder_sparse_step", default=1) != 1:
            config.problems.append(
                f"{config.path} has experts in only some layers, and the planner needs them alike."
            )
    return extra


def read_config(path: Path) -> Model:
    """Return the model that a config.json describes. `path` is the file or its folder."""
    path = path / "config.json" if path.is_dir() else path
    values, name = _read(path), str(path)
    if isinstance(values.get("text_config"), dict):
        values, name = values["text_config"], f"the text model of {path}"
    config = _ModelConfig(values, path)
    family = config.values.get("model_type")
    if not isinstance(family, str) or family not in _FAMILIES:
        raise UsageError(
            f"{path} has model_type={shorten(repr(family))}, which the planner doesn't know."
            f"{did_you_mean(str(family), _FAMILIES)} It knows: {', '.join(_FAMILIES)}."
        )
    fields: dict[str, Any] = {"kv_heads": 0, "head_dim": 0, "tied": False} | _FAMILIES[family]
    if "num_key_value_heads" in config.values:  # There, null means as many as there are heads.
        fields["kv_heads"] = 0
    for field, keys in _KEYS.items():
        is_implied = field == "ffn" and family in ("gpt2", "gpt_bigcode", "qwen2_moe", "qwen3_moe")
        default = 4 * fields["hidden"] if is_implied else fields.get(field)
        fields[field] = config.get(*keys, default=default)
    fields |= _particulars(family, config, fields)
    raise_all(config.problems)
    return Model(name=name, **fields)
