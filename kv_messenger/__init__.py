"""Moves a range of a sequence's KV from one node's pool into another's, layer by layer. No torch."""

from kv_messenger.duplex import Duplex
from kv_messenger.layout import KvKind, Layout
from kv_messenger.messenger import Messenger, Relay
from kv_messenger.peers import Hello
from kv_messenger.port import Port
from kv_messenger.receiver import Abandon, Fetch, Fetched, Receiver
from kv_messenger.sender import Announce, Cached, Progress, Refuse, Requested, Sender, Sent

__all__ = [
    "Abandon",
    "Announce",
    "Cached",
    "Duplex",
    "Fetch",
    "Fetched",
    "Hello",
    "KvKind",
    "Layout",
    "Messenger",
    "Port",
    "Progress",
    "Receiver",
    "Refuse",
    "Relay",
    "Requested",
    "Sender",
    "Sent",
]
