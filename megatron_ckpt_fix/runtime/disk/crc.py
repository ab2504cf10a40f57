"""CRC-32. zlib-ng's is several times as fast as zlib's, but a patched tree may run without it."""

from collections.abc import Callable

crc32: Callable[..., int]
try:
    from zlib_ng.zlib_ng import crc32
except ImportError:
    from zlib import crc32

__all__ = ["crc32"]
