from collections import defaultdict

import pytest

from tests.fabric_lib.nodes import Node


@pytest.fixture(scope="module")
def spare_nodes():
    """Starting a process takes longer than most tests do, so they are used again."""
    spare = defaultdict(list)
    yield spare
    for nodes in spare.values():
        for node in nodes:
            node.kill()


@pytest.fixture
def start(setting, spare_nodes):
    """Opens a fabric in another process, with one registered pool of zeros."""
    started = []

    def start(size=4 << 20, like=setting, rails=2):
        spare = spare_nodes[like.process]
        node = spare.pop() if spare else Node(like)
        started.append((node, spare))
        node.address, node.descriptor = node.open(like.fabric, like.device, size, rails * like.card)
        return node

    yield start
    for node, spare in started:
        if node.process.returncode is None:
            node.thaw()
            node.close()
            node.events.clear()
            spare.append(node)
