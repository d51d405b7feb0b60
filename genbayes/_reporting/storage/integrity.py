"""Proving a file whole before HDF5 reads it, because HDF5 can hang on a damaged one.

A file ends in a checksum of all that comes before. HDF5 reads only as far as the length in its own
header, so other programs never see it.
"""

import hashlib
import re

# A root attribute, whose name shows in the raw bytes that the file was given a checksum.
MARKER = "genbayes_checksum"
MARKER_TEXT = "The file ends in the SHA-256 of its other bytes."
_HEADING = b"\ngenbayes sha256 "
_SEAL_LENGTH = len(_HEADING) + 2 * hashlib.sha256().digest_size

# The rest are from the specification of the HDF5 file format.
_SIGNATURE = b"\x89HDF\r\n\x1a\n"
# Where the header records the file's length, by the version of the header.
_LENGTH_OFFSETS = {b"\0": 40, b"\1": 44, b"\2": 28, b"\3": 28}
_TEXT_HEAP = re.compile(b"GCOL\1\0\0\0")
# A heap and each of its entries start with two words, of which the second is a size.
_WORD = 8


def seal_of(image: memoryview) -> bytes:
    """The checksum to write after these bytes of a netCDF file."""
    return _HEADING + hashlib.sha256(image).hexdigest().encode()


def _word_at(content: bytes, offset: int) -> int:
    return int.from_bytes(content[offset : offset + _WORD], "little")


def _has_recorded_length(content: bytes) -> bool:
    offset = _LENGTH_OFFSETS.get(content[len(_SIGNATURE) : len(_SIGNATURE) + 1])
    is_hdf5 = content.startswith(_SIGNATURE)
    return is_hdf5 and offset is not None and _word_at(content, offset) == len(content)


def _is_heap_whole(content: bytes, start: int) -> bool:
    """Whether the entries of a heap of text fill it. HDF5 loops for ever on one of no size."""
    position, end = start + 2 * _WORD, start + _word_at(content, start + _WORD)
    while position + 2 * _WORD <= end <= len(content):
        size = _word_at(content, position + _WORD)
        # The entry numbered 0 is the free space, which runs to the end.
        if content[position : position + 2] == b"\0\0":
            return position + size == end
        position += 2 * _WORD + size + -size % _WORD
    return position <= end <= len(content)


def is_whole(content: bytes) -> bool:
    """Whether a file matches its checksum, or never had one and is safe to parse.

    A file that had one cannot pass for one that had none. With its checksum overwritten it is
    longer than its header says, and with its checksum cut off it still holds the marker.
    """
    if content.endswith(seal_of(memoryview(content)[:-_SEAL_LENGTH])):
        return True
    return (
        _has_recorded_length(content)
        and MARKER.encode() not in content
        and all(_is_heap_whole(content, heap.start()) for heap in _TEXT_HEAP.finditer(content))
    )
