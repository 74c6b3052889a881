"""GPU memory and copies in a process where torch is at work."""

import contextlib
import time

import pytest

from fabric_lib import Accepted, Arrived, Pages, allocate, open_fabric

pytestmark = pytest.mark.gpu


def test_pages_land_in_a_tensor_while_the_default_stream_is_busy():
    import torch

    def wait_for(kind):
        deadline = time.monotonic() + 10
        while time.monotonic() < deadline:
            for event in sender.poll(0) + receiver.poll(0.001):
                if isinstance(event, kind):
                    return event
        raise AssertionError(f"no {kind.__name__}")

    with contextlib.ExitStack() as stack:
        pools = [stack.enter_context(contextlib.closing(allocate(1 << 20, 0))) for _ in range(2)]
        sender, receiver = (
            stack.enter_context(contextlib.closing(open_fabric("local", device=0))) for _ in pools
        )
        source, target = (torch.as_tensor(pool, device="cuda").view(32, -1) for pool in pools)
        regions = sender.register(pools[0]), receiver.register(pools[1])
        outward = sender.connect(receiver.address)
        inward = wait_for(Accepted).link
        forwards, backwards = Pages(range(32), 32768), Pages(range(31, -1, -1), 32768)
        for busy_cycles in (1, 2_000_000_000):  # The first write also maps the sender's pool.
            source.random_()
            torch.cuda.synchronize()
            torch.cuda._sleep(busy_cycles)
            receiver.expect(inward, 1, 32)
            sender.write_pages(outward, 32768, regions[0], forwards, regions[1].descriptor, backwards, 1)
            wait_for(Arrived)
        assert not torch.cuda.current_stream().query()
        assert torch.equal(target, source.flip(0))
