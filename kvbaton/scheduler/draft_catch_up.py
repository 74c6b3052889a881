"""Where a draft model's KV has gaps. It rests in steps that make no drafts, and catches up when one does."""

from kvbaton.scheduler.batch import Batch, Chunk
from kvbaton.scheduler.sequence import Sequence


class DraftCatchUp:
    def __init__(self, page_size: int) -> None:
        self._page_size = page_size
        self._pages_with_gaps: set[int] = set()

    def count_whole(self, pages: list[int] | list[int | None]) -> int:
        """How many of these cached pages come before the first with a gap."""
        return next((index for index, page in enumerate(pages) if page in self._pages_with_gaps), len(pages))

    def inherit(self, sequence: Sequence, cached_pages: list[int]) -> None:
        num_whole = self.count_whole(cached_pages)
        sequence.draft_gap = num_whole * self._page_size if num_whole < len(cached_pages) else None

    def loaded(self, pages: list[int]) -> None:
        self._pages_with_gaps.difference_update(pages)

    def offered(self, sequence: Sequence, first: int, end: int) -> None:
        """These of its pages have been offered to the prefix cache."""
        self._pages_with_gaps.difference_update(sequence.pages[first:end])
        if sequence.draft_gap is not None:
            first = max(first, sequence.draft_gap // self._page_size)
            self._pages_with_gaps.update(sequence.pages[first:end])

    def schedule(self, batch: Batch, budget: int) -> None:
        """Adds draft chunks of up to `budget` tokens in all."""
        size = self._page_size
        for sequence in batch.decodes:
            start, length = sequence.draft_gap, len(sequence.tokens)
            if start is None and not batch.num_drafts:
                sequence.draft_gap = length - 1
            elif start is not None and batch.num_drafts and budget:
                end = min(length, start + budget)
                batch.draft_chunks.append(Chunk(sequence, start, end))
                sequence.draft_gap = end if end < length else None
                budget -= end - start
                self._pages_with_gaps.difference_update(sequence.pages[start // size : end // size])
