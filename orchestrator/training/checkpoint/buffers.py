"""The host memory that a checkpoint's tensors are copied into."""

import mmap
import weakref
from contextlib import suppress

import numpy as np
import torch
from torch.distributed.tensor import DTensor


def _unlock(address: int, pages: mmap.mmap) -> None:
    """`pages` is passed so that it stays mapped until now."""
    torch.cuda.cudart().cudaHostUnregister(address)


def _page_locked(size: int, device: torch.device) -> torch.UntypedStorage:
    """Memory that a GPU writes to directly, several times faster than to any other.

    torch's own would round each size up to a power of two. The mapping is shared, because Linux copies private locked
    pages in full for each loader worker that is forked.
    """
    pages = mmap.mmap(-1, size)
    memory = np.frombuffer(pages, np.uint8)
    with torch.cuda.device(device):
        if int(torch.cuda.cudart().cudaHostRegister(memory.ctypes.data, size, 0)) == 0:
            weakref.finalize(memory, _unlock, memory.ctypes.data, pages).atexit = False
        else:  # Unlocked memory is only slower. CUDA keeps the refusal for the next kernel to report, so let one.
            with suppress(RuntimeError):
                torch.ones(1, device=device)
    return torch.from_numpy(memory).untyped_storage()


@torch.no_grad()
def buffer_for(tensor: torch.Tensor) -> torch.Tensor:
    """An empty tensor on the host, sharded as this one is."""
    buffer = torch.empty_like(tensor, device="cpu", memory_format=torch.contiguous_format)
    own = buffer.to_local() if isinstance(buffer, DTensor) else buffer
    if tensor.is_cuda and own.nbytes:
        own.set_(_page_locked(own.nbytes, tensor.device), 0, own.shape, own.stride())
    return buffer
