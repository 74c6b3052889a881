"""How much a router takes on, and how long anything may wait."""

from dataclasses import dataclass

MAX_REQUEST_BYTES = 16 << 20
MAX_UPLOAD_BYTES = 256 << 20
"""Of all the bodies that are arriving, or are being prepared."""
MAX_CHOICES = 1024
"""Prompts times n."""
MAX_BATCH_TOKENS = 1 << 21
"""Of a request's prompts together, unless one context is longer."""
MAX_SAMPLE_TOKENS = 1 << 24
"""The same, times n."""
MAX_BATCH_IDS = 1 << 19
"""Prompts times the ids in `logit_bias`, `allowed_token_ids` and `stop_token_ids`."""
MAX_BATCH_CONSTRAINT_BYTES = 96 << 20
MAX_PROMPT_LOGPROBS = 6_000_000
"""The prompts' tokens, times n, times one more than the alternatives."""
MAX_TOKENIZED = 2_500_000
MAX_WHOLE_BYTES = 256 << 20
"""What the outputs of a response that is not streamed may take while they are held."""
WORKERS_PER_LANE = 4
WORKER_BYTES = 448 << 20
WORKER_CPU_SECONDS = 60.0
"""What it may take to prepare one request."""
HEADER_SECONDS = 20.0
"""For a new connection to bring the headers of a request."""
IDLE_SECONDS = 75.0
"""For the next request's. Load balancers usually keep a connection for 60 s."""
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
