"""A node that has put off Python's own collections makes them itself."""

import gc
import weakref

from kvbaton.core.garbage import DUE_OBJECTS, NODE_THRESHOLD
from tests.support.checkpoints import random_prompt
from tests.support.nodes import Nodes


class Cycle:
    def __init__(self):
        self.itself = self


def test_a_step_collects_the_garbage_that_is_due(tiny):
    usual = gc.get_threshold()
    with Nodes(tiny(), prefiller=None) as nodes:
        nodes.generate(random_prompt(5))
        gc.set_threshold(100 * NODE_THRESHOLD)
        try:
            garbage = [weakref.ref(Cycle()) for _ in range(DUE_OBJECTS)]
            assert all(each() for each in garbage)
            nodes.generate(random_prompt(5))
            assert not any(each() for each in garbage)
        finally:
            gc.set_threshold(*usual)
