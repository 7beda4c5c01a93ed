"""Makes the C allocator keep what a step frees. Requesting it from the kernel again costs 10% of a step on a CPU."""

import ctypes
import platform

_TRIM_THRESHOLD, _TOP_PAD, _MMAP_THRESHOLD = -1, -2, -3  # glibc's malloc.h
_MEGABYTE = 1 << 20


def retain_freed_memory() -> None:
    """Configure glibc's allocator. This affects the whole process, so call it only in a training worker."""
    if platform.libc_ver()[0] != "glibc":
        return
    mallopt = ctypes.CDLL(None).mallopt
    mallopt(_TRIM_THRESHOLD, -1)  # never trim
    mallopt(_TOP_PAD, 64 * _MEGABYTE)  # or per-thread heaps, which have this size, would still be released
    for megabytes in (32, 128):  # older versions accept at most 32; BERT's word embeddings are 94
        mallopt(_MMAP_THRESHOLD, megabytes * _MEGABYTE)
