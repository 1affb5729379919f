"""Tensors and arrays as the bytes of PNG and WAV files, with nothing but NumPy."""

import io
import struct
import wave
import zlib
from numbers import Real
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..errors import UsageError
from .loggable import refuse_sharded

MAX_PIXELS = 1 << 26
MAX_SAMPLES = 1 << 28
MAX_CHANNELS = 32
IMAGE_OPTIONS = ("nrow", "padding", "normalize", "value_range", "scale_each", "pad_value")
AUDIO_OPTIONS = ("bits_per_sample",)

_COLOUR_TYPES = {1: 0, 3: 2, 4: 6}
"""PNG's, by the number of channels."""


def _array(value: Any, what: str) -> NDArray[Any]:
    refuse_sharded(value, what)
    given = type(value).__name__
    if hasattr(value, "detach"):  # A tensor. NumPy has no bfloat16.
        value = value.detach().cpu()
        value = (value.float() if value.is_floating_point() else value).numpy()
    elif hasattr(value, "getbands") and value.mode not in ("L", "RGB"):  # An image of Pillow's.
        value = value.convert("RGBA")
    try:
        array = np.asarray(value)
    except (ValueError, TypeError):
        array = np.asarray(None)
    if array.dtype.kind not in "biuf":
        raise UsageError(f"{what} is a {given}, but must be a tensor or an array of real numbers.")
    if not array.size:
        raise UsageError(f"{what} has shape {array.shape}, so it is empty.")
    return array


def _batch(array: NDArray[Any], what: str) -> NDArray[Any]:
    """As (images, height, width, channels). Channels first wins where both would fit."""
    batch = array[None, None] if array.ndim == 2 else array[None] if array.ndim == 3 else array
    if batch.ndim == 4 and batch.shape[1] in _COLOUR_TYPES:
        return batch.transpose(0, 2, 3, 1)
    if batch.ndim == 4 and batch.shape[3] in _COLOUR_TYPES:
        return batch
    raise UsageError(
        f"{what} has shape {array.shape}. Give (H, W), (C, H, W) or (H, W, C) with 1, 3 or 4 channels, "
        "or a batch of those with channels, such as (N, 1, H, W)."
    )


def _stretched(batch: NDArray[Any], value_range: Any, each: bool) -> NDArray[Any]:
    axes, finite = (1, 2, 3) if each else None, np.isfinite(batch)
    low, high = value_range or (
        batch.min(axes, keepdims=True, where=finite, initial=np.inf),
        batch.max(axes, keepdims=True, where=finite, initial=-np.inf),
    )
    return (batch - low) / np.maximum(high - low, 1e-5)


def _grid(batch: NDArray[np.uint8], per_row: int, padding: int, shade: int) -> NDArray[np.uint8]:
    count, height, width, channels = batch.shape
    per_row, down, across = min(per_row, count), height + padding, width + padding
    grid = np.full(
        (-(-count // per_row) * down + padding, per_row * across + padding, channels),
        shade,
        np.uint8,
    )
    for number, image in enumerate(batch):
        top, left = number // per_row * down + padding, number % per_row * across + padding
        grid[top : top + height, left : left + width] = image
    return grid


def _chunk(name: bytes, data: bytes) -> bytes:
    return struct.pack(">I", len(data)) + name + data + struct.pack(">I", zlib.crc32(name + data))


def png(
    image: Any,
    what: str,
    nrow: int = 8,
    padding: int = 2,
    normalize: bool = False,
    value_range: tuple[float, float] | None = None,
    scale_each: bool = False,
    pad_value: float = 0.0,
) -> bytes:
    """Floats go from 0 to 1, and integers to 255. The options are those of torchvision's `save_image`."""
    if isinstance(image, list | tuple) and image and hasattr(image[0], "shape"):
        images = [_batch(_array(one, what), what) for one in image]
        if len({one.shape[1:] for one in images}) > 1:
            raise UsageError(
                f"{what} is a list of images of different shapes. Resize them, or log each by itself."
            )
        batch = np.concatenate(images)
    else:
        batch = _batch(_array(image, what), what)
    if not (isinstance(nrow, int) and isinstance(padding, int) and nrow > 0 and padding >= 0):
        raise UsageError(
            f"{what} has nrow={nrow!r} and padding={padding!r}. Give whole numbers, from 1 and from 0."
        )
    count, height, width, channels = batch.shape
    if (
        pixels := count * (height + padding * (count > 1)) * (width + padding * (count > 1))
    ) > MAX_PIXELS:
        raise UsageError(
            f"{what} has {pixels:,} pixels, and the limit is {MAX_PIXELS:,}. Scale it down."
        )
    with np.errstate(all="ignore"):
        levels = batch.astype(np.float32)
        if normalize:
            levels = _stretched(levels, value_range, scale_each)
        if normalize or batch.dtype.kind in "bf":
            levels = levels * 255 + 0.5
        batch = np.nan_to_num(levels).clip(0, 255).astype(np.uint8)
    whole = (
        _grid(batch, nrow, padding, round(255 * min(max(pad_value, 0), 1)))
        if count > 1
        else batch[0]
    )
    header = struct.pack(
        ">IIBBBBB", whole.shape[1], whole.shape[0], 8, _COLOUR_TYPES[channels], 0, 0, 0
    )
    lines = np.pad(
        whole.reshape(len(whole), -1), ((0, 0), (1, 0))
    )  # Each starts with its filter: none.
    chunks = (
        _chunk(b"IHDR", header),
        _chunk(b"IDAT", zlib.compress(lines.tobytes(), 3)),
        _chunk(b"IEND", b""),
    )
    return b"\x89PNG\r\n\x1a\n" + b"".join(chunks)


def wav(audio: Any, sample_rate: Any, what: str, bits_per_sample: int = 16) -> bytes:
    """Floats go from -1 to 1, and integers over their type's range. Of two axes, the shorter is the channels."""
    if not (isinstance(sample_rate, Real) and 1 <= float(sample_rate) <= 1e6):
        raise UsageError(
            f"{what} has the sample rate {sample_rate!r}. Give it in Hz, from 1 to 1,000,000."
        )
    if bits_per_sample not in (16, 24, 32):
        raise UsageError(f"{what} has bits_per_sample={bits_per_sample!r}. Give 16, 24 or 32.")
    array = _array(audio, what)
    frames = (
        array[:, None]
        if array.ndim == 1
        else array[0]
        if array.ndim == 3 and len(array) == 1
        else array
    )
    if frames.ndim != 2 or min(frames.shape) > MAX_CHANNELS:
        raise UsageError(
            f"{what} has shape {array.shape}. Give (T,), (C, T) or (T, C) with at most {MAX_CHANNELS} channels, "
            "and log each clip of a batch by itself."
        )
    if frames.size > MAX_SAMPLES:
        raise UsageError(
            f"{what} has {frames.size:,} samples, and the limit is {MAX_SAMPLES:,}. Log a shorter clip."
        )
    if frames.dtype.kind != "f" and frames.dtype.name not in ("int16", "int32", "uint8"):
        raise UsageError(
            f"{what} holds {frames.dtype}. Give floats from -1 to 1, or int16, int32 or uint8."
        )
    levels = np.nan_to_num(
        (frames.T if frames.shape[0] < frames.shape[1] else frames).astype(np.float64)
    )
    if frames.dtype.kind != "f":
        levels = levels / 2 ** (8 * frames.itemsize - 1) - (frames.dtype.kind == "u")
    top, width = 2 ** (bits_per_sample - 1), bits_per_sample // 8
    samples = (levels.clip(-1, 1) * top).round().clip(max=top - 1).astype("<i4", order="C")
    with wave.open(content := io.BytesIO(), "wb") as file:
        file.setparams(
            (samples.shape[1], width, round(float(sample_rate)), len(samples), "NONE", "")
        )
        file.writeframes(samples.view(np.uint8).reshape(-1, 4)[:, :width].tobytes())
    return content.getvalue()
