"""The host memory that a checkpoint's tensors are copied into before they are written."""

import mmap
import weakref
from contextlib import suppress

import numpy as np
import torch
from torch.distributed.tensor import DTensor

from ..weights import local_shard


def _unlock(address: int, pages: mmap.mmap) -> None:
    """Unregister page-locked memory. `pages` is passed so that it stays mapped until then."""
    torch.cuda.cudart().cudaHostUnregister(address)


def _page_locked(size: int, device: torch.device) -> torch.UntypedStorage:
    """Memory that a GPU writes to directly, several times faster than to any other.

    torch's own would round each size up to a power of two. The mapping is shared, because Linux
    copies private locked pages in full for each loader worker that is forked.
    """
    pages = mmap.mmap(-1, size)
    memory = np.frombuffer(pages, np.uint8)
    with torch.cuda.device(device):
        if int(torch.cuda.cudart().cudaHostRegister(memory.ctypes.data, size, 0)) == 0:
            weakref.finalize(memory, _unlock, memory.ctypes.data, pages).atexit = False
        else:
            # Unlocked memory is only slower. CUDA has the next kernel report the refusal.
            with suppress(RuntimeError):
                torch.ones(1, device=device)
    return torch.from_numpy(memory).untyped_storage()


@torch.no_grad()
def _buffer_for(tensor: torch.Tensor) -> torch.Tensor:
    """An empty tensor on the host, sharded as this one is."""
    buffer = torch.empty_like(tensor, device="cpu", memory_format=torch.contiguous_format)
    shard = buffer.to_local() if isinstance(buffer, DTensor) else buffer
    if tensor.is_cuda and shard.nbytes:
        shard.set_(_page_locked(shard.nbytes, tensor.device), 0, shard.shape, shard.stride())
    return buffer


class StagingArea:
    """Host copies of tensors by their keys. The memory is reused from checkpoint to checkpoint."""

    def __init__(self, device: torch.device) -> None:
        self.buffers: dict[str, torch.Tensor] = {}
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None

    def keep_only_for(self, tensors: dict[str, torch.Tensor]) -> None:
        """Free the buffers that none of these tensors fits."""
        for key, buffer in list(self.buffers.items()):
            tensor = tensors.get(key)
            if tensor is None or (buffer.shape, buffer.dtype) != (tensor.shape, tensor.dtype):
                del self.buffers[key]

    def use_side_stream(self) -> None:
        """Have this thread copy beside training. It would start on GPU 0's default stream."""
        if self._stream is not None:
            torch.cuda.set_device(self._stream.device)
            torch.cuda.set_stream(self._stream)

    def copy(self, tensors: dict[str, torch.Tensor]) -> None:
        """Copy the tensors, and wait for that and for all that this thread gave the GPU before."""
        gpu = self._stream.device if self._stream is not None else None
        for key, tensor in tensors.items():
            if key not in self.buffers:
                self.buffers[key] = _buffer_for(tensor)
            buffer = local_shard(self.buffers[key])
            buffer.copy_(local_shard(tensor), non_blocking=tensor.device == gpu)
        if gpu:
            torch.cuda.current_stream(gpu).synchronize()
