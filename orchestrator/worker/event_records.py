"""The scalars in a TensorBoard event file.

The few fields that hold them are decoded here. The libraries that could do it bring protobuf or
TensorFlow into the user's process, and a command's environment may be the only one to have them.
"""

import functools
import struct
from collections.abc import Iterator
from typing import IO, Any, NamedTuple

from ..experiment.steps import MAX_STEP

_HEADER = struct.Struct("<QI")
"""A record's length, and the checksum of that. The event and its own checksum follow."""
_CHECKSUM_BYTES = 4
_MAX_EVENT_BYTES = 16 << 20
_MAX_CHECKED_BYTES = 1 << 16

# Field numbers, from TensorBoard's event.proto, summary.proto and tensor.proto.
_WALL_TIME, _STEP, _SUMMARY = 1, 2, 5
_VALUE = 1
_TAG, _SIMPLE_VALUE, _TENSOR, _METADATA = 1, 2, 8, 9
_PLUGIN_DATA = _PLUGIN_NAME = 1
_DTYPE, _SHAPE, _CONTENT = 1, 2, 4
_DIMENSION, _SIZE = 2, 1
_DTYPES = {1: ("<f", 5), 2: ("<d", 6), 3: ("<i", 7), 9: ("<q", 10), 19: ("<e", 13)}
"""For float, double, int32, int64 and half: the layout, and the field that lists such values."""

_Fields = dict[int, Any]


class Scalar(NamedTuple):
    tag: str
    step: int
    value: float
    time: float


class DamagedRecord(Exception):
    """A record's checksum is wrong, or it holds no event."""


@functools.cache
def _crc_table() -> list[int]:
    table = list(range(256))
    for _ in range(8):
        table = [crc >> 1 ^ (0x82F63B78 if crc & 1 else 0) for crc in table]
    return table


def _checksum(data: bytes) -> int:
    """Return CRC-32C, masked as TensorFlow's records have it."""
    table, crc = _crc_table(), 0xFFFFFFFF
    for byte in data:
        crc = table[(crc ^ byte) & 0xFF] ^ crc >> 8
    crc ^= 0xFFFFFFFF
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


def _varint(data: bytes, offset: int) -> tuple[int, int]:
    """Return the number at an offset, and the offset after it."""
    number = 0
    for shift in range(0, 70, 7):
        byte = data[offset]
        offset += 1
        number |= (byte & 0x7F) << shift
        if byte < 0x80:
            return number, offset
    raise DamagedRecord


def _each_field(message: bytes) -> Iterator[tuple[int, Any]]:
    """Yield the number of each field of a protobuf message, with its int or its bytes."""
    offset = 0
    while offset < len(message):
        key, offset = _varint(message, offset)
        number, wire_type = divmod(key, 8)
        if wire_type == 0:
            value, offset = _varint(message, offset)
            yield number, value
            continue
        if wire_type == 2:
            size, offset = _varint(message, offset)
        else:
            size = {1: 8, 5: 4}[wire_type]
        yield number, message[offset : offset + size]
        offset += size


def _fields(message: bytes) -> _Fields:
    return dict(_each_field(message))


def _tensor_value(tensor: _Fields) -> float | None:
    """Return the number in a tensor, if it has just one."""
    if tensor.get(_DTYPE) not in _DTYPES:
        return None
    for number, dimension in _each_field(tensor.get(_SHAPE, b"")):
        if number == _DIMENSION and _fields(dimension).get(_SIZE) != 1:
            return None
    layout, field = _DTYPES[tensor[_DTYPE]]
    data = tensor.get(_CONTENT)
    if not data:
        data = tensor.get(field)
        if data and layout not in ("<f", "<d"):  # The others are listed as varints of their bits.
            data = _varint(data, 0)[0].to_bytes(10, "little")
    return float(struct.unpack_from(layout, data)[0]) if data else None


def _value(value: _Fields) -> float | None:
    if _SIMPLE_VALUE in value:
        return struct.unpack("<f", value[_SIMPLE_VALUE])[0]
    plugin = _fields(_fields(value.get(_METADATA, b"")).get(_PLUGIN_DATA, b""))
    if plugin.get(_PLUGIN_NAME, b"scalars") != b"scalars":
        return None
    return _tensor_value(_fields(value.get(_TENSOR, b"")))


def _scalars(event: _Fields) -> Iterator[Scalar]:
    step = event.get(_STEP, 0)
    if step > MAX_STEP:  # It is negative.
        return
    [time] = struct.unpack("<d", event.get(_WALL_TIME, bytes(8)))
    for number, message in _each_field(event.get(_SUMMARY, b"")):
        fields = _fields(message) if number == _VALUE else {}
        value = _value(fields)
        if value is not None:
            yield Scalar(fields.get(_TAG, b"").decode(errors="replace"), step, value, time)


def read_record(file: IO[bytes], offset: int, size: int) -> tuple[list[Scalar], int] | None:
    """Return a record's scalars and the offset after it, or None if it isn't whole yet.

    Args:
        file: An event file.
        offset: Where the record starts.
        size: The length of the file.

    Raises:
        DamagedRecord: If the bytes there are no record.
    """
    file.seek(offset)
    header = file.read(_HEADER.size)
    if len(header) < _HEADER.size:
        return None
    length, checksum = _HEADER.unpack(header)
    if checksum != _checksum(header[:8]):
        raise DamagedRecord
    end = offset + _HEADER.size + length + _CHECKSUM_BYTES
    if end > size:
        return None
    if length > _MAX_EVENT_BYTES:  # Such as a graph or a video.
        return [], end
    event = file.read(length)
    checksum = int.from_bytes(file.read(_CHECKSUM_BYTES), "little")
    if length <= _MAX_CHECKED_BYTES and checksum != _checksum(event):
        raise DamagedRecord
    try:
        return list(_scalars(_fields(event))), end
    except (LookupError, TypeError, AttributeError, struct.error):
        raise DamagedRecord from None
