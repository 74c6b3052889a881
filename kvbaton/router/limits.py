"""How much a router takes on, and how long anything may wait."""

from dataclasses import dataclass

MAX_REQUEST_BYTES = 16 << 20
MAX_UPLOAD_BYTES = 256 << 20
"""Of all the HTTP bodies that are still arriving."""
MAX_CHOICES = 1024
"""Prompts times n."""
MAX_UNREAD_TOKENS = 8192
"""A client that is this far behind has its work taken off the decoder until it reads on."""
READ_SECONDS = 60.0
"""For a client to send its body, and to take what was written to it."""
QUEUED_PER_SEQUENCE = 4
MIN_QUEUE = 64


@dataclass(frozen=True)
class Limits:
    max_queued_requests: int | None = None
    queue_timeout: float = 120.0
    resume_timeout: float = 60.0

    def queue_length(self, max_num_seqs: int) -> int:
        """How many prompts may wait for a first token, given all decoders' `max_num_seqs` together."""
        return self.max_queued_requests or max(MIN_QUEUE, QUEUED_PER_SEQUENCE * max_num_seqs)
