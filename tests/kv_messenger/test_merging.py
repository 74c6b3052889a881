"""The planner leaves it to the fabric to merge neighbouring pages. This looks at what reaches libfabric."""

import re
import zlib
from pathlib import Path

from fabric_lib import Arrived, Written
from kv_messenger import Layout, planner
from kvbaton.scheduler.pages import PagePool
from tests.fabric_lib.nodes import Node, Setting, link_up

LAYOUT = Layout(layers=1, pages=32, heads=1, page_size=16, head_dim=128, dtype="bfloat16")
"""Pages of 8 KiB, as Qwen3-Coder-480B has on each of 8 ranks."""


def test_neighbouring_pages_travel_as_one_segment_and_still_count_one_each(monkeypatch, capfd, request):
    header = Path(__file__).with_name("loud_writes.h")
    monkeypatch.setenv("CFLAGS", f"-include '{header}' -DREVISION={zlib.crc32(header.read_bytes())}")
    sender, receiver = Node(Setting("tcp")), Node(Setting("tcp"))  # In a fixture, capfd would miss them.
    for node in (sender, receiver):
        request.addfinalizer(node.kill)
        node.address, node.descriptor = node.open("tcp", None, LAYOUT.bytes)
    outward, inward = link_up(sender, receiver)
    [route] = planner.routes(LAYOUT, LAYOUT, 0, 0, seed=0)

    def segments(pages):
        places = planner.locate([LAYOUT], 0, 0, route.source_head, pages)
        receiver.expect(inward, 1, len(pages))
        sender.write_pages(outward, route.length, places, receiver.descriptor, places, 1)
        receiver.wait(Arrived)
        sender.wait(Written)
        sizes = re.findall(r"segment of (\d+) bytes", capfd.readouterr().err)
        return [int(size) // LAYOUT.page_bytes for size in sizes]

    assert segments(PagePool(LAYOUT.pages).allocate(8)) == [8]
    assert segments([0, 1, 2, 9, 10, 20]) == [3, 2, 1]
