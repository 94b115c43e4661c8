"""Reads the library paths out of glibc's ld.so.cache, in each of its three formats."""

import os
import struct

_OLD_MAGIC = b"ld.so-1.7.0"
_NEW_MAGIC = b"glibc-ld.so.cache1.1"
_OLD_HEADER, _OLD_ENTRY = struct.Struct("=12xI"), struct.Struct("=8xI")
_NEW_HEADER, _NEW_ENTRY = struct.Struct("=20xI24x"), struct.Struct("=8xI12x")


class CorruptCache(ValueError):
    pass


def parse(cache: bytes) -> list[str]:
    try:
        if cache.startswith(_OLD_MAGIC):
            (count,) = _OLD_HEADER.unpack_from(cache)
            end = _OLD_HEADER.size + count * _OLD_ENTRY.size
            # The compat format has a fuller, new table behind the old one, after some padding.
            start = cache.find(_NEW_MAGIC, end, end + 8 + len(_NEW_MAGIC))
            if start < 0:
                return _paths(cache, _OLD_HEADER, _OLD_ENTRY, strings=end)
            cache = cache[start:]
        if not cache.startswith(_NEW_MAGIC):
            raise ValueError("unknown format")
        return _paths(cache, _NEW_HEADER, _NEW_ENTRY, strings=0)
    except (struct.error, ValueError) as error:
        raise CorruptCache("it is cut short or not an ld.so.cache") from error


def _paths(cache: bytes, header: struct.Struct, entry: struct.Struct, strings: int) -> list[str]:
    (count,) = header.unpack_from(cache)
    paths = []
    for index in range(count):
        start = strings + entry.unpack_from(cache, header.size + index * entry.size)[0]
        paths.append(os.fsdecode(cache[start : cache.index(b"\0", start)]))
    return paths
