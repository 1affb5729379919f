"""What a fine-tuning owes to its pretrained model and its data, and what it takes from another XP."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor, distribute_tensor

from ...errors import UsageError
from ...training.checkpoint.reader import StoredCheckpoint, mismatches
from ...training.weights import CPU, Weights, local_shard

_SAMPLED_VALUES = 32
_A, _B = ".lora_A.default.weight", ".lora_B.default.weight"


def _plain_name(name: str) -> str:
    return name.removeprefix("base_model.model.").replace(".base_layer.", ".")


def base_weights(model: nn.Module) -> Weights:
    """The parameters besides any adapter, under the pretrained model's names."""
    return {
        _plain_name(name): weight
        for name, weight in model.named_parameters()
        if ".lora_" not in name
    }


def _share_of(whole: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    if isinstance(like, DTensor):
        whole = distribute_tensor(whole, like.device_mesh, like.placements, src_data_rank=None)
    return local_shard(whole).to(like.device)


def _fill(targets: Weights, sources: Mapping[str, torch.Tensor]) -> None:
    for name, target in targets.items():
        local_shard(target).copy_(_share_of(sources[name], target))


def has_float32(weights: Mapping[str, Any]) -> bool:
    """Of tensors, or of their slots in a checkpoint."""
    return any(weight.dtype == torch.float32 for weight in weights.values())


def _read(stored: StoredCheckpoint, part: Mapping[str, Any]) -> Weights:
    return stored.load({"weights": part}, lambda path: torch.empty(0), CPU)["weights"]


class Frozen:
    """Weights that never train. Checkpoints hold them only if they aren't those that a new solver starts with."""

    def __init__(
        self, copies: Callable[[], list[Weights]], widen: Callable[[], None] | None = None
    ) -> None:
        """`widen` makes room in the copies for weights that are float32."""
        self._copies, self._widen, self.is_kept = copies, widen, False

    def state_dict(self) -> Weights:
        return (
            {name: weight.detach() for name, weight in self._copies()[0].items()}
            if self.is_kept
            else {}
        )

    def load_state_dict(self, state: Mapping[str, torch.Tensor]) -> None:
        self.is_kept = bool(state)
        if self._widen and has_float32(state):
            self._widen()
        for copy in self._copies() if state else []:
            _fill(copy, state)

    def load_from(self, stored: StoredCheckpoint, name: str) -> None:
        self.load_state_dict(_read(stored, stored.skeleton[name]))


class Pretrained:
    """Checkpoints record where a run started from, so that it is never continued on another model or other data."""

    def __init__(
        self, name: str, commit: str | None, model: nn.Module, lora: dict[str, Any] | None, sig: str
    ) -> None:
        self.name, self.commit, self.lora, self.sig = name, commit, lora, sig
        flat = (weight.detach().flatten() for weight in base_weights(model).values())
        self.sample = torch.cat(
            [one[:: -(-len(one) // _SAMPLED_VALUES)].float() for one in flat if len(one)]
        )
        self.data: str | None = None
        """The digest of the training data, once that has been read."""
        self.format: str | None = None
        """What most of the training records are."""
        self.is_reference = False
        """Whether its weights are a reference's, which checkpoints then don't hold."""
        self.was_rounded = False
        """Whether the loaded checkpoint was trained on these weights in bfloat16, while they are float32 here."""

    def state_dict(self) -> dict[str, Any]:
        return {**vars(self), "sample": self.sample.numpy().tobytes()}

    def require_same_base(self, state: Mapping[str, Any]) -> None:
        """Weights may have been rounded to bfloat16 on either side."""
        theirs = torch.frombuffer(bytearray(state["sample"]), dtype=torch.float32)
        if theirs.shape != self.sample.shape or not torch.allclose(
            theirs, self.sample, rtol=2**-7, atol=1e-9
        ):
            advice = (
                f"Set model.revision={state['commit']}"
                if state["commit"]
                else "Put that model back"
            )
            raise UsageError(
                f"The checkpoint was trained on top of {state['name']} as it was then, and model.name={self.name} "
                f"has other weights. {advice if state['name'] == self.name else 'Set model.name to that model'}."
            )
        self.was_rounded = not torch.equal(theirs, self.sample) and torch.equal(
            theirs, self.sample.bfloat16().float()
        )

    def require_same_held_out(self, data: str) -> None:
        if self.data not in (None, data):
            raise UsageError(
                "The files of datasource.train have changed since this XP trained, so other records would be held "
                "out, which it may have learned. Put the files back, or give records with --data."
            )

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.is_reference &= state.get("is_reference", False)
        if self.is_reference or (self.lora and state["lora"]):
            self.require_same_base(state)
        if self.lora and state["lora"] and self.lora["alpha"] != state["lora"]["alpha"]:
            raise UsageError(
                f"The checkpoint's adapter has model.lora.alpha={state['lora']['alpha']}, and would be another "
                f"model with {self.lora['alpha']}. Keep its value, or use continue_from."
            )
        if self.data and state["data"] and state["sig"] == self.sig and state["data"] != self.data:
            raise UsageError(
                "The files of datasource.train have changed since this XP began, so it can't go on where it stopped. "
                f"Put them back, use --clear to start again, or start a new XP with continue_from={self.sig}."
            )
        self.data, self.format = self.data or state["data"], self.format or state["format"]


def round_base(model: nn.Module) -> None:
    """Give the weights besides any adapter the values that they have in bfloat16."""
    for weight in map(local_shard, base_weights(model).values()):
        weight.copy_(weight.bfloat16())


def take_base(model: nn.Module, stored: StoredCheckpoint, part: Mapping[str, Any]) -> None:
    """Give the model, under any adapter that it has, whole weights from a checkpoint."""
    targets = base_weights(model)
    part = {
        name: value for name, value in part.items() if name in targets
    }  # A tied weight is there twice.
    if problems := mismatches(part, targets):
        raise UsageError(
            f"{stored.path} is of another model: {problems[0]}. Set model.name to the one that it has."
        )
    _fill(targets, _read(stored, part))


def merge_adapter(
    model: nn.Module, stored: StoredCheckpoint, part: Mapping[str, Any], lora: Mapping[str, Any]
) -> None:
    """Add what a checkpoint's adapter has learned to the model's own weights."""
    from transformers.pytorch_utils import Conv1D

    adapter, targets = _read(stored, part), base_weights(model)
    layers = {
        _plain_name(f"{name}.weight"): one
        for name, one in model.named_modules()
        if ".lora_" not in name
    }
    for key in (key for key in adapter if key.endswith(_A)):
        stem = key.removesuffix(_A)
        name, change = (
            _plain_name(f"{stem}.weight"),
            adapter[stem + _B].float() @ adapter[key].float(),
        )
        change = (change.T if isinstance(layers[name], Conv1D) else change) * (
            lora["alpha"] / lora["rank"]
        )
        own = local_shard(targets[name])
        own.copy_(own.float() + _share_of(change.contiguous(), targets[name]))
