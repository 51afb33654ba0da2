"""The key/value cache: pages of a fixed pool, which sequences share where they begin alike.

A page holds the keys and values of `PAGE_TOKENS` tokens for every layer. Pages form a tree in
which the path from the root spells a sequence, so a prompt finds its longest known prefix by
walking down. Only full pages are shared; a page that matches in part is copied.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from operator import itemgetter

import numpy as np

from tenserve_engine.generation.options import CacheUse
from tenserve_engine.ir import Array
from tenserve_engine.ir.sizes import ceil_divide
from tenserve_engine.ops.fused.cached_attention import PAGE_TOKENS

MOST_SEQUENCES = 256
SPARE_SLOT = MOST_SEQUENCES
"""The row of the page table that leads to a spare page, for tokens that belong to nobody."""
# Bounds the search for a prefix, where the model is so small that the budget would not.
_MOST_IDLE_PAGES = 1024
_CACHE_LINE = 16


@dataclass(eq=False)
class _Page:
    """A row of the pool, as a node in the tree of prefixes."""

    index: int
    parent: "_Page | None"
    tokens: list[int] = field(default_factory=list)
    """The tokens whose keys and values have been committed."""
    children: list["_Page"] = field(default_factory=list)
    users: int = 1


@dataclass(eq=False)
class Lease:
    """A sequence's room in the cache."""

    slot: int
    """Its row of the page table."""
    reserved: int
    """The most pages that it may hold."""
    pages: list[_Page] = field(default_factory=list)
    length: int = 0
    """The tokens that have been committed."""


class KVCache:
    """The pool, the page table and their bookkeeping. Its caller provides the locking.

    A lease reserves pages by number and takes them only as it grows, so idle pages stay
    reusable for as long as possible and the pool's memory is touched only when it is needed.
    """

    def __init__(self, pages: int, page_floats: int, context: int) -> None:
        self.pool = _aligned_zeros((pages + 1) * page_floats).reshape(-1, page_floats)
        columns = ceil_divide(context, PAGE_TOKENS)
        self.page_table = np.zeros((MOST_SEQUENCES + 1, columns), np.int64)
        self.page_table[SPARE_SLOT] = self._pages = pages
        self._root = _Page(-1, None)
        self._reserved = 0
        self._free_slots = list(range(MOST_SEQUENCES))
        self._untouched = iter(range(pages))
        self._free: list[int] = []
        self._idle: dict[_Page, None] = {}
        """The pages that no lease holds, oldest first, which puts each before its parent."""

    @property
    def use(self) -> CacheUse:
        size = self.pool[0].nbytes
        return CacheUse(self._reserved * size, len(self._idle) * size, self._pages * size)

    def reserve(self, tokens: int) -> Lease | None:
        """Room for so many tokens, or None if other leases are in the way."""
        pages = ceil_divide(tokens, PAGE_TOKENS)
        if not self._free_slots or self._reserved + pages > self._pages:
            return None
        self._reserved += pages
        return Lease(self._free_slots.pop(), pages)

    def reuse(self, lease: Lease, tokens: Sequence[int]) -> None:
        """Start an empty lease with as much of these tokens as the cache holds."""
        if lease.pages:
            return
        parent = self._root
        while parent.children and lease.length < len(tokens):
            wanted = tokens[lease.length : lease.length + PAGE_TOKENS]
            counts = {p: _common_prefix_length(p.tokens, wanted) for p in parent.children}
            page, count = max(counts.items(), key=itemgetter(1))
            if count < PAGE_TOKENS:
                if count:
                    self._copy(lease, page, count)
                return
            self._hold(lease, page)
            lease.length += PAGE_TOKENS
            parent = page

    def grow(self, lease: Lease, count: int) -> None:
        """Give a lease the pages for its next tokens."""
        while len(lease.pages) * PAGE_TOKENS < lease.length + count:
            assert len(lease.pages) < lease.reserved
            parent = lease.pages[-1] if lease.pages else self._root
            page = _Page(self._take_index(), parent, users=0)
            parent.children.append(page)
            self._hold(lease, page)

    def commit(self, lease: Lease, tokens: Sequence[int]) -> None:
        """Record that the keys and values of a lease's next tokens have been written."""
        for token in tokens:
            number = lease.length // PAGE_TOKENS
            lease.pages[number].tokens.append(token)
            lease.length += 1
            if lease.length % PAGE_TOKENS == 0:
                self._merge_with_twin(lease, number)

    def release(self, lease: Lease) -> None:
        for page in reversed(lease.pages):
            page.users -= 1
            if page.users:
                continue
            if page.tokens and not self._twin_of(page):
                self._idle[page] = None
            else:
                self._discard(page)
        while len(self._idle) > _MOST_IDLE_PAGES:
            self._discard(next(iter(self._idle)))
        self._reserved -= lease.reserved
        self._free_slots.append(lease.slot)
        lease.pages = []

    def _hold(self, lease: Lease, page: _Page) -> None:
        page.users += 1
        self._idle.pop(page, None)
        self.page_table[lease.slot, len(lease.pages)] = page.index
        lease.pages.append(page)

    def _copy(self, lease: Lease, source: _Page, count: int) -> None:
        # Making room may evict the source, but nothing has written over it yet.
        self.grow(lease, count)
        if lease.pages[-1].index != source.index:
            self.pool[lease.pages[-1].index] = self.pool[source.index]
        self.commit(lease, source.tokens[:count])

    def _twin_of(self, page: _Page) -> _Page | None:
        """A sibling that holds all that this page does."""
        assert page.parent is not None
        count = len(page.tokens)
        siblings = (other for other in page.parent.children if other is not page)
        return next((other for other in siblings if other.tokens[:count] == page.tokens), None)

    def _merge_with_twin(self, lease: Lease, number: int) -> None:
        """Keep one of two equal pages, so that there is one path for each sequence."""
        page = lease.pages[number]
        if twin := self._twin_of(page):
            twin.users += 1
            self._idle.pop(twin, None)
            for child in page.children:
                child.parent = twin
            twin.children += page.children
            lease.pages[number] = twin
            self.page_table[lease.slot, number] = twin.index
            self._discard(page)

    def _take_index(self) -> int:
        if not self._free:
            if (index := next(self._untouched, None)) is not None:
                return index
            self._discard(next(iter(self._idle)))
        return self._free.pop()

    def _discard(self, page: _Page) -> None:
        assert page.parent is not None
        page.parent.children.remove(page)
        self._idle.pop(page, None)
        self._free.append(page.index)


def _aligned_zeros(count: int) -> Array:
    """Zeros that start on a cache line, with room after them for a vector load to overrun."""
    block = np.zeros(count + 2 * _CACHE_LINE, np.float32)
    start = -(block.ctypes.data // block.itemsize) % _CACHE_LINE
    return block[start : start + count]


def _common_prefix_length(a: Sequence[int], b: Sequence[int]) -> int:
    pairs = enumerate(zip(a, b, strict=False))
    return next((index for index, (x, y) in pairs if x != y), min(len(a), len(b)))
