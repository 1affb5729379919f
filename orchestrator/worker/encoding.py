"""Tensors and arrays as PNG and WAV files, with only NumPy. `what` names the value in an error."""

import io
import math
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
"""PNG's colour type for each number of channels."""


def _array(value: Any, what: str) -> NDArray[Any]:
    """A tensor, an image of Pillow's, or anything that NumPy takes, as an array of real numbers."""
    refuse_sharded(value, what)
    type_name = type(value).__name__
    if hasattr(value, "detach"):  # A tensor. NumPy has no bfloat16.
        value = value.detach().cpu()
        value = (value.float() if value.is_floating_point() else value).numpy()
    elif hasattr(value, "getbands") and value.mode not in ("L", "RGB"):
        value = value.convert("RGBA")
    try:
        array = np.asarray(value)
    except (ValueError, TypeError):
        array = np.asarray(None)
    if array.dtype.kind not in "biuf":
        raise UsageError(
            f"{what} is a {type_name}, but must be a tensor or an array of real numbers."
        )
    if not array.size:
        raise UsageError(f"{what} has shape {array.shape}, so it is empty.")
    return array


def _image_batch(value: Any, what: str) -> NDArray[Any]:
    """Images as (count, height, width, channels). Channels first wins where both would fit."""
    if isinstance(value, list | tuple) and value and hasattr(value[0], "shape"):
        batches = [_image_batch(image, what) for image in value]
        if len({batch.shape[1:] for batch in batches}) > 1:
            raise UsageError(
                f"{what} is a list of images of different shapes. "
                "Resize them, or log each by itself."
            )
        return np.concatenate(batches)
    array = _array(value, what)
    if array.ndim in (2, 3, 4):
        batch = np.expand_dims(array, tuple(range(4 - array.ndim)))
        if batch.shape[1] in _COLOUR_TYPES:
            return batch.transpose(0, 2, 3, 1)
        if batch.shape[3] in _COLOUR_TYPES:
            return batch
    raise UsageError(
        f"{what} has shape {array.shape}. Give (H, W), (C, H, W) or (H, W, C) with 1, 3 or 4 "
        "channels, or a batch of those with channels, such as (N, 1, H, W)."
    )


def _normalized(batch: NDArray[Any], value_range: Any, scale_each: bool) -> NDArray[Any]:
    axes = (1, 2, 3) if scale_each else None
    finite = np.isfinite(batch)
    low, high = value_range or (
        batch.min(axes, keepdims=True, where=finite, initial=np.inf),
        batch.max(axes, keepdims=True, where=finite, initial=-np.inf),
    )
    return (batch - low) / np.maximum(high - low, 1e-5)


def _grid(batch: NDArray[np.uint8], nrow: int, padding: int, shade: int) -> NDArray[np.uint8]:
    """The images side by side, with `nrow` in each row."""
    count, height, width, channels = batch.shape
    columns = min(nrow, count)
    cell_height, cell_width = height + padding, width + padding
    size = (math.ceil(count / columns) * cell_height + padding, columns * cell_width + padding)
    grid = np.full((*size, channels), shade, np.uint8)
    for number, image in enumerate(batch):
        row, column = divmod(number, columns)
        top, left = row * cell_height + padding, column * cell_width + padding
        grid[top : top + height, left : left + width] = image
    return grid


def _png_chunk(name: bytes, data: bytes) -> bytes:
    return struct.pack(">I", len(data)) + name + data + struct.pack(">I", zlib.crc32(name + data))


def _png_file(image: NDArray[np.uint8]) -> bytes:
    height, width, channels = image.shape
    header = struct.pack(">IIBBBBB", width, height, 8, _COLOUR_TYPES[channels], 0, 0, 0)
    lines = np.pad(image.reshape(height, -1), ((0, 0), (1, 0)))  # Each starts with its filter: 0.
    return (
        b"\x89PNG\r\n\x1a\n"
        + _png_chunk(b"IHDR", header)
        + _png_chunk(b"IDAT", zlib.compress(lines.tobytes(), 3))
        + _png_chunk(b"IEND", b"")
    )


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
    """A PNG file of an image or a grid of images, with the options of torchvision's `save_image`.

    Floats go from 0 to 1, and integers to 255.
    """
    batch = _image_batch(image, what)
    if not (isinstance(nrow, int) and isinstance(padding, int) and nrow > 0 and padding >= 0):
        raise UsageError(
            f"{what} has nrow={nrow!r} and padding={padding!r}. "
            "Give whole numbers, from 1 and from 0."
        )
    count, height, width, _ = batch.shape
    pixels = count * (height + padding) * (width + padding) if count > 1 else height * width
    if pixels > MAX_PIXELS:
        raise UsageError(
            f"{what} has {pixels:,} pixels, and the limit is {MAX_PIXELS:,}. Scale it down."
        )
    with np.errstate(all="ignore"):
        levels = batch.astype(np.float32)
        if normalize:
            levels = _normalized(levels, value_range, scale_each)
        if normalize or batch.dtype.kind in "bf":
            levels = levels * 255 + 0.5
        batch = np.nan_to_num(levels).clip(0, 255).astype(np.uint8)
    if count == 1:
        return _png_file(batch[0])
    shade = round(255 * min(max(pad_value, 0), 1))
    return _png_file(_grid(batch, nrow, padding, shade))


def _audio_frames(audio: Any, what: str) -> NDArray[Any]:
    """A sound as (samples, channels). Of two axes, the shorter is the channels."""
    frames = array = _array(audio, what)
    if array.ndim == 1:
        frames = array[:, None]
    elif array.ndim == 3 and len(array) == 1:
        frames = array[0]
    if frames.ndim != 2 or min(frames.shape) > MAX_CHANNELS:
        raise UsageError(
            f"{what} has shape {array.shape}. Give (T,), (C, T) or (T, C) with at most "
            f"{MAX_CHANNELS} channels, and log each clip of a batch by itself."
        )
    if frames.size > MAX_SAMPLES:
        raise UsageError(
            f"{what} has {frames.size:,} samples, and the limit is {MAX_SAMPLES:,}. "
            "Log a shorter clip."
        )
    if frames.dtype.kind != "f" and frames.dtype.name not in ("int16", "int32", "uint8"):
        raise UsageError(
            f"{what} holds {frames.dtype}. Give floats from -1 to 1, or int16, int32 or uint8."
        )
    return frames.T if frames.shape[0] < frames.shape[1] else frames


def wav(audio: Any, sample_rate: Any, what: str, bits_per_sample: int = 16) -> bytes:
    """A WAV file of a sound. Floats go from -1 to 1, and integers over their type's range."""
    if not (isinstance(sample_rate, Real) and 1 <= float(sample_rate) <= 1e6):
        raise UsageError(
            f"{what} has the sample rate {sample_rate!r}. Give it in Hz, from 1 to 1,000,000."
        )
    if bits_per_sample not in (16, 24, 32):
        raise UsageError(f"{what} has bits_per_sample={bits_per_sample!r}. Give 16, 24 or 32.")
    frames = _audio_frames(audio, what)
    levels = np.nan_to_num(frames.astype(np.float64))
    if frames.dtype.kind != "f":
        levels /= 2 ** (8 * frames.itemsize - 1)
    if frames.dtype.kind == "u":
        levels -= 1
    full_scale = 2 ** (bits_per_sample - 1)
    scaled = (levels.clip(-1, 1) * full_scale).round().clip(max=full_scale - 1)
    samples = scaled.astype("<i4", order="C")
    count, channels = samples.shape
    width = bits_per_sample // 8
    content = io.BytesIO()
    with wave.open(content, "wb") as file:
        file.setparams((channels, width, round(float(sample_rate)), count, "NONE", ""))
        file.writeframes(samples.view(np.uint8).reshape(-1, 4)[:, :width].tobytes())
    return content.getvalue()
