"""The Prometheus metrics that the tick and the two duties count. Every node has all of them."""

from prometheus_client import CollectorRegistry, Counter, Histogram

SECONDS = tuple(round(digit * 10.0**power, 5) for power in range(-4, 2) for digit in (1, 2, 5))


class NodeMetrics:
    def __init__(self, registry: CollectorRegistry) -> None:
        def counter(name: str, text: str) -> Counter:
            return Counter(f"kvbaton_{name}_total", text, registry=registry)

        def seconds(name: str, text: str) -> Histogram:
            return Histogram(f"kvbaton_{name}_seconds", text, registry=registry, buckets=SECONDS)

        self.steps = counter("steps", "Forward passes.")
        self.prompt_tokens = counter("prompt_tokens", "Prompt tokens computed on this node, or recomputed.")
        self.generation_tokens = counter("generation_tokens", "Tokens generated.")
        self.zombie_tokens = counter("zombie_tokens", "Tokens computed for sequences that had already ended.")
        self.image_tiles = counter("image_tiles", "Tiles that the vision encoder has run on.")
        self.sent_bytes = counter("kv_sent_bytes", "KV written into peers.")
        self.transfer_failures = counter("kv_transfer_failures", "Transfers replaced by a local prefill.")
        self.drafts = counter("spec_decode_num_drafts", "Times that a sequence had drafts to verify.")
        self.draft_tokens = counter("spec_decode_num_draft_tokens", "Draft tokens verified.")
        self.accepted_tokens = counter("spec_decode_num_accepted_tokens", "Draft tokens accepted.")
        self.queue_time = seconds("request_queue_time", "From arrival until the node starts on a request.")
        self.prefill_time = seconds("request_prefill_time", "First launch to first token, or to last layer.")
        self.kv_wait = seconds("kv_wait", "From asking a prefiller until all KV has arrived.")
        self.transfer_tail = seconds("kv_transfer_tail", "Last layer computed to last write complete.")
        self.first_step = seconds("first_step", "From the arrival of KV to the first token.")
        self.image_cut = seconds("image_cut", "Decoding, scaling and tiling one image.")
