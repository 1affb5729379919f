"""Taking back what a forward pass did to a model's buffers, when its update is skipped."""

from typing import Any

import torch
from torch import nn

from .weights import local_shard


def _has_values(buffer: torch.Tensor | None) -> bool:
    return (
        buffer is not None and buffer.layout == torch.strided and not nn.parameter.is_lazy(buffer)
    )


class BufferGuard:
    """Keeps the buffers that checkpoints hold, such as BatchNorm's running statistics. The others are caches."""

    def __init__(self, model: nn.Module) -> None:
        stored = model.state_dict().keys()
        self._slots = [
            (module, name)
            for path, module in model.named_modules()
            for name, _ in module.named_buffers(recurse=False)
            if f"{path}.{name}".removeprefix(".") in stored
        ]
        self._kept: list[tuple[nn.Module, str]] = []
        self._copies: list[torch.Tensor] = []
        self._kinds: list[Any] = []

    def remember(self) -> None:
        if not self._slots:
            return
        self._kept = [slot for slot in self._slots if _has_values(getattr(*slot))]
        buffers = [local_shard(getattr(*slot)) for slot in self._kept]
        kinds = [(buffer.shape, buffer.dtype, buffer.device) for buffer in buffers]
        if buffers and kinds == self._kinds:
            torch._foreach_copy_(self._copies, buffers)
        else:
            self._copies, self._kinds = [buffer.clone() for buffer in buffers], kinds

    def restore_unless(self, finite: Any) -> None:
        """`finite` may be a tensor on a GPU, and is not waited for."""
        if finite is True:
            return
        for (module, name), copy in zip(self._kept, self._copies, strict=True):
            now = getattr(module, name)
            if now is None or (local_shard(now).shape, now.dtype) != (
                copy.shape,
                copy.dtype,
            ):  # The forward pass did that.
                setattr(module, name, now if finite else copy.clone())
            elif 0 not in now.stride():  # An expanded tensor can't be written to.
                torch.where(
                    torch.as_tensor(finite, device=now.device),
                    local_shard(now),
                    copy,
                    out=local_shard(now),
                )
