"""Runs a node whose steps a test can slow down and hold.

    python -m tests.support.faulty FOLDER STEP_SECONDS prefiller|decoder MODEL [FLAGS]

While FOLDER has a file `step`, the node stops before a forward pass. While it has `layer`, a prefiller stops
after a pass's first layer, so that part of the KV is sent. Once stopped, it writes `held`. While it has
`crawl`, steps take a tenth of a second, so that a test is sure to catch a stream under way.
"""

import sys
import time
from pathlib import Path

from kvbaton.cli.main import main
from kvbaton.kernels.cpu.attention import CpuAttention
from kvbaton.kernels.cpu.kernels import CpuKernels


def slow_down(folder, step_seconds):
    begin, bump = CpuAttention.begin, CpuKernels.bump

    def hold(name):
        if (folder / name).exists():
            (folder / "held").touch()
            while (folder / name).exists():
                time.sleep(0.01)

    def slow_begin(*arguments, **options):
        hold("step")
        time.sleep(0.1 if (folder / "crawl").exists() else step_seconds)
        return begin(*arguments, **options)

    def slow_bump(*arguments):
        bump(*arguments)
        hold("layer")

    CpuAttention.begin, CpuKernels.bump = slow_begin, slow_bump


if __name__ == "__main__":
    slow_down(Path(sys.argv[1]), float(sys.argv[2]))
    sys.exit(main(sys.argv[3:]))
