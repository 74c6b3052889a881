"""Which KV pages are free, and how many sequences and steps hold each of the others."""

from collections.abc import Iterable


class PagePool:
    def __init__(self, total: int) -> None:
        self.total = total
        self._refs = [0] * total
        # A stack that hands out ascending runs: neighbouring pages travel as one write.
        self._free = list(reversed(range(total)))

    @property
    def free(self) -> int:
        return len(self._free)

    @property
    def in_use(self) -> int:
        return self.total - len(self._free)

    def is_shared(self, page: int) -> bool:
        return self._refs[page] > 1

    def allocate(self, count: int) -> list[int]:
        pages = [self._free.pop() for _ in range(count)]
        self.retain(pages)
        return pages

    def retain(self, pages: Iterable[int]) -> None:
        for page in pages:
            self._refs[page] += 1

    def release(self, pages: list[int]) -> None:
        for page in reversed(pages):
            assert self._refs[page] > 0, f"page {page} was released twice"
            self._refs[page] -= 1
            if not self._refs[page]:
                self._free.append(page)
