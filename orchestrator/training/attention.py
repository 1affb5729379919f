"""`efficient_attention_backend`: which kernel serves torch's `scaled_dot_product_attention`."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention
from torch.overrides import TorchFunctionMode

from ..errors import UsageError

_KERNELS = {
    "math": SDPBackend.MATH,
    "flash": SDPBackend.FLASH_ATTENTION,
    "memory_efficient": SDPBackend.EFFICIENT_ATTENTION,
    "memory-efficient": SDPBackend.EFFICIENT_ATTENTION,
    "cudnn": SDPBackend.CUDNN_ATTENTION,
}
_REFUSALS = ("No available kernel", "No viable backend")


def _xformers_attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: torch.Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> torch.Tensor:
    """`scaled_dot_product_attention`, computed by xformers."""
    from xformers import ops

    if attn_mask is not None or query.dim() != 4:
        raise UsageError(
            "efficient_attention_backend=xformers serves attention over (batch, heads, length, "
            "size) that is causal or unmasked, and the model asks for another kind. Use "
            "memory_efficient or auto."
        )
    if enable_gqa:
        key = key.repeat_interleave(query.shape[1] // key.shape[1], dim=1)
        value = value.repeat_interleave(query.shape[1] // value.shape[1], dim=1)
    query, key, value = (part.transpose(1, 2).to(value.dtype) for part in (query, key, value))
    mask = ops.LowerTriangularMask() if is_causal else None
    return ops.memory_efficient_attention(query, key, value, mask, dropout_p, scale).transpose(1, 2)


class _XformersMode(TorchFunctionMode):
    """Sends each call of torch's attention to xformers."""

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function is scaled_dot_product_attention:
            function = _xformers_attention
        return function(*args, **(kwargs or {}))


def _selecting(name: str) -> AbstractContextManager[Any]:
    if name == "auto":
        return nullcontext()
    return _XformersMode() if name == "xformers" else sdpa_kernel(_KERNELS[name])


@contextmanager
def attention_backend(name: str) -> Iterator[None]:
    """Allow only the named kernel, so that it runs or the run stops. There is no quiet fallback."""
    try:
        with _selecting(name):
            yield
    except RuntimeError as error:
        if name == "auto" or not any(refusal in str(error) for refusal in _REFUSALS):
            raise
        raise UsageError(
            f"efficient_attention_backend={name} can't serve this model's attention: it doesn't "
            "support its dropout, mask, head size or dtype on this device. torch's warnings in "
            "the log say which. Use auto or math."
        ) from error


def _cause_in(caught: list[warnings.WarningMessage]) -> str:
    """Why the chosen kernel refused, without torch's headings and its words on the others."""
    lines = [str(warning.message).partition(" (Triggered")[0].strip() for warning in caught]
    about_chosen = [line for line in lines if "disabled" not in line]
    return " ".join(line for line in about_chosen if not line.endswith("not used because:"))


def check_attention_backend(name: str, device: torch.device, dtype: torch.dtype) -> None:
    """Try the kernel on a small input, and say why if it can't run here."""
    if name == "auto":
        return
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            with _selecting(name):
                sample = torch.zeros(1, 2, 16, 64, device=device, dtype=dtype)
                scaled_dot_product_attention(sample, sample, sample, is_causal=True)
            return
        except ImportError:
            why = "xformers is not installed (pip install xformers)"
        except (RuntimeError, ValueError) as error:
            cause = (_cause_in(caught) or str(error)).rstrip(".")
            why = cause if device.type == "cuda" else "this kernel needs a CUDA GPU"
    raise UsageError(
        f"efficient_attention_backend={name} can't run on {device} with {dtype}: {why}. Use auto."
    )
