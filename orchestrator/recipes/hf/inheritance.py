"""The weights that a fine-tuning starts from: a pretrained model's, or another XP's.

With LoRA a checkpoint holds only the adapter, so it must record what the adapter sits on.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor, distribute_tensor

from ...errors import UsageError
from ...training.checkpoint.reader import StoredCheckpoint, mismatches
from ...training.weights import CPU, Weights, local_shard

_SAMPLED_VALUES = 32
_LORA_A = ".lora_A.default.weight"
_LORA_B = ".lora_B.default.weight"


def _plain_name(name: str) -> str:
    """Return a parameter's name without the parts that peft's wrappers add."""
    return name.removeprefix("base_model.model.").replace(".base_layer.", ".")


def base_weights(model: nn.Module) -> Weights:
    """Return the parameters besides any adapter, under the pretrained model's names."""
    return {
        _plain_name(name): weight
        for name, weight in model.named_parameters()
        if ".lora_" not in name
    }


def _share_of(whole: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    """Return this rank's shard of a whole tensor, sharded as `like` is."""
    if isinstance(like, DTensor):
        whole = distribute_tensor(whole, like.device_mesh, like.placements, src_data_rank=None)
    return local_shard(whole).to(like.device)


def _fill(targets: Weights, sources: Mapping[str, torch.Tensor]) -> None:
    """Copy whole tensors into weights that may be sharded."""
    for name, target in targets.items():
        local_shard(target).copy_(_share_of(sources[name], target))


def has_float32(weights: Mapping[str, Any]) -> bool:
    """Whether any of these tensors, or slots of a checkpoint, is float32."""
    return any(weight.dtype == torch.float32 for weight in weights.values())


def _read(stored: StoredCheckpoint, part: Mapping[str, Any]) -> Weights:
    """Load the tensors of one part of a checkpoint's skeleton, on the CPU."""
    return stored.load({"weights": part}, lambda path: torch.empty(0), CPU)["weights"]


class Frozen:
    """Weights that never train, which a checkpoint holds only if `is_kept` is set.

    That is so when they aren't the ones that a new solver starts with.

    Args:
        copies: Returns each set of tensors that holds these weights.
        widen: Converts those to float32, before float32 weights are loaded.
    """

    def __init__(
        self, copies: Callable[[], list[Weights]], widen: Callable[[], None] | None = None
    ) -> None:
        self._copies = copies
        self._widen = widen
        self.is_kept = False

    def state_dict(self) -> Weights:
        if not self.is_kept:
            return {}
        return {name: weight.detach() for name, weight in self._copies()[0].items()}

    def load_state_dict(self, state: Mapping[str, torch.Tensor]) -> None:
        self.is_kept = bool(state)
        if not state:
            return
        if self._widen and has_float32(state):
            self._widen()
        for copy in self._copies():
            _fill(copy, state)

    def load_from(self, stored: StoredCheckpoint, name: str) -> None:
        """Load the weights that a checkpoint has under `name`."""
        self.load_state_dict(_read(stored, stored.skeleton[name]))


class Pretrained:
    """A checkpoint's record of the model and the data that its run began with.

    Loading it refuses to continue on others. Checkpoints store the attributes by name.
    """

    def __init__(
        self, name: str, commit: str | None, model: nn.Module, lora: dict[str, Any] | None, sig: str
    ) -> None:
        self.name = name
        self.commit = commit
        self.lora = lora
        self.sig = sig
        flat = (weight.detach().flatten() for weight in base_weights(model).values())
        self.sample = torch.cat(
            [row[:: math.ceil(len(row) / _SAMPLED_VALUES)].float() for row in flat if len(row)]
        )
        self.data: str | None = None
        """The digest of the training data, once that has been read."""
        self.format: str | None = None
        """The format of most of the training records."""
        self.is_reference = False
        """Whether its weights are a reference's, which checkpoints then don't hold."""
        self.was_rounded = False
        """Whether the loaded checkpoint had these weights in bfloat16, while here they are not."""

    def state_dict(self) -> dict[str, Any]:
        return {**vars(self), "sample": self.sample.numpy().tobytes()}

    def require_same_base(self, state: Mapping[str, Any]) -> None:
        """Refuse a checkpoint that trained on other pretrained weights.

        A sample of the values is compared, which either side may have rounded to bfloat16.
        """
        stored = torch.frombuffer(bytearray(state["sample"]), dtype=torch.float32)
        is_close = stored.shape == self.sample.shape and torch.allclose(
            stored, self.sample, rtol=2**-7, atol=1e-9
        )
        if not is_close:
            if state["name"] != self.name:
                advice = "Set model.name to that model"
            elif state["commit"]:
                advice = f"Set model.revision={state['commit']}"
            else:
                advice = "Put that model back"
            raise UsageError(
                f"The checkpoint was trained on top of {state['name']} as it was then, and "
                f"model.name={self.name} has other weights. {advice}."
            )
        rounded = self.sample.bfloat16().float()
        self.was_rounded = torch.equal(stored, rounded) and not torch.equal(stored, self.sample)

    def require_same_held_out(self, data: str) -> None:
        """Refuse to hold records out of other data than the XP trained on."""
        if self.data not in (None, data):
            raise UsageError(
                "The files of datasource.train have changed since this XP trained, so other "
                "records would be held out, which it may have learned. "
                "Put the files back, or give records with --data."
            )

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.is_reference &= state.get("is_reference", False)
        if self.is_reference or (self.lora and state["lora"]):
            self.require_same_base(state)
        if self.lora and state["lora"] and self.lora["alpha"] != state["lora"]["alpha"]:
            raise UsageError(
                f"The checkpoint's adapter has model.lora.alpha={state['lora']['alpha']}, and "
                f"would be another model with {self.lora['alpha']}. "
                "Keep its value, or use continue_from."
            )
        if self.data and state["data"] and state["sig"] == self.sig and state["data"] != self.data:
            raise UsageError(
                "The files of datasource.train have changed since this XP began, so it can't go "
                "on where it stopped. Put them back, use --clear to start again, or start a new "
                f"XP with continue_from={self.sig}."
            )
        self.data = self.data or state["data"]
        self.format = self.format or state["format"]


def round_base(model: nn.Module) -> None:
    """Give the weights besides any adapter the values that they have in bfloat16."""
    for weight in map(local_shard, base_weights(model).values()):
        weight.copy_(weight.bfloat16())


def take_base(model: nn.Module, stored: StoredCheckpoint, part: Mapping[str, Any]) -> None:
    """Load whole weights from a checkpoint into the model, under any adapter that it has."""
    targets = base_weights(model)
    # A tied weight is in the checkpoint twice.
    part = {name: value for name, value in part.items() if name in targets}
    if problems := mismatches(part, targets):
        raise UsageError(
            f"{stored.path} is of another model: {problems[0]}. "
            "Set model.name to the one that it has."
        )
    _fill(targets, _read(stored, part))


def merge_adapter(
    model: nn.Module, stored: StoredCheckpoint, part: Mapping[str, Any], lora: Mapping[str, Any]
) -> None:
    """Add what a checkpoint's adapter has learned to the model's own weights."""
    from transformers.pytorch_utils import Conv1D

    adapter = _read(stored, part)
    targets = base_weights(model)
    layers = {
        _plain_name(f"{name}.weight"): module
        for name, module in model.named_modules()
        if ".lora_" not in name
    }
    for layer in [key.removesuffix(_LORA_A) for key in adapter if key.endswith(_LORA_A)]:
        name = _plain_name(f"{layer}.weight")
        change = adapter[layer + _LORA_B].float() @ adapter[layer + _LORA_A].float()
        change *= lora["alpha"] / lora["rank"]
        if isinstance(layers[name], Conv1D):  # GPT-2 keeps its weights transposed.
            change = change.T
        shard = local_shard(targets[name])
        shard.copy_(shard.float() + _share_of(change.contiguous(), targets[name]))
