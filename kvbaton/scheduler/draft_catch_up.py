"""Where a draft model's KV has gaps. It rests in steps that make no drafts, and catches up when one does."""

from kvbaton.scheduler.batch import Batch, Chunk, S, Sequence


class DraftCatchUp:
    def __init__(self, page_size: int) -> None:
        self._size = page_size
        self._pages: set[int] = set()
        """The cached ones with a gap."""

    def inherit(self, sequence: Sequence, found: list[int]) -> None:
        gaps = (index * self._size for index, page in enumerate(found) if page in self._pages)
        sequence.undrafted = next(gaps, None)

    def cached(self, sequence: Sequence, first: int, end: int) -> None:
        """These of its pages have been offered to the prefix cache."""
        self._pages.difference_update(sequence.pages[first:end])
        if sequence.undrafted is not None:
            self._pages.update(sequence.pages[max(first, sequence.undrafted // self._size) : end])

    def plan(self, batch: Batch[S], budget: int) -> None:
        """Adds chunks of up to `budget` tokens in all."""
        for sequence in batch.decodes:
            start, length = sequence.undrafted, len(sequence.tokens)
            if start is None and not batch.drafts:
                sequence.undrafted = length - 1
            elif start is not None and batch.drafts and budget:
                end = min(length, start + budget)
                batch.arrears.append(Chunk(sequence, start, end))
                sequence.undrafted, budget = end if end < length else None, budget - (end - start)
                self._pages.difference_update(sequence.pages[start // self._size : end // self._size])
