"""Two nodes may exchange KV only if it means the same on both."""

from kv_messenger.messages import Hello, ProtocolError


def _terms(hello: Hello) -> dict[str, object]:
    layout = hello.layout
    return {
        "KV dtype (--dtype)": layout.dtype,
        "page size (--block-size)": layout.page_size,
        "layer count": layout.layers,
        "KV head count": layout.heads,
        "head size": layout.head_dim,
        "model fingerprint (config and weights)": hello.fingerprint,
    }


def check(ours: Hello, theirs: Hello) -> None:
    there = _terms(theirs)
    for term, value in _terms(ours).items():
        if there[term] != value:
            raise ProtocolError(f"handshake refused: {term} differs: {value!r} here, {there[term]!r} there")
