"""A debugging allocator for POSIX systems, which puts each native allocation between two guard pages.

Any access to a guard page is a segmentation fault. The padding up to the pages holds a canary value.
"""

import ctypes
import mmap
from contextlib import contextmanager

import numpy as np

from tinygrad_nn.compiler import memory

CANARY = 0xFF  # a NaN in both float types, so that a read of the padding is likely to show too
PROT_NONE = 0


def protect_page(address):
    mprotect = ctypes.CDLL(None, use_errno=True).mprotect
    if mprotect(ctypes.c_void_p(address), ctypes.c_size_t(mmap.PAGESIZE), PROT_NONE):
        raise OSError(ctypes.get_errno(), "mprotect failed")


class GuardedAllocation:
    def __init__(self, size, alignment):
        page = mmap.PAGESIZE
        pages = np.frombuffer(mmap.mmap(-1, memory.round_up(size, page) + 2 * page), np.uint8)
        accessible = pages[page:-page]
        # Alignment beyond a cache line only affects speed, so the buffer ends as near the guard as it can.
        start = len(accessible) - memory.round_up(size, min(alignment, memory.CACHE_LINE_BYTES))
        self.buffer, self.padding = (
            accessible[start:][:size],
            (accessible[:start], accessible[start + size :]),
        )
        for padding in self.padding:
            padding[:] = CANARY
        protect_page(memory.get_address(pages))
        protect_page(memory.get_address(pages[-page:]))

    def check_canaries(self):
        is_intact = all((padding == CANARY).all() for padding in self.padding)
        assert is_intact, f"a write went outside a buffer of {len(self.buffer)} bytes"


@contextmanager
def guard_allocations():
    """Yields the list of the allocations that this thread makes in the block, and checks them at its end."""
    allocations = []

    def allocate(size, alignment):
        allocations.append(GuardedAllocation(size, alignment))
        return allocations[-1].buffer

    with memory.allocator.set(allocate):
        yield allocations
    for allocation in allocations:
        allocation.check_canaries()
