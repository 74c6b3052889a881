"""A slice of `compile_for.py`, which takes minutes in whole."""

import subprocess
import sys


def test_the_largest_tile_of_experts_fits_the_gpu_with_the_least_shared_memory():
    command = [sys.executable, "-m", "tests.kernels.compile_for", "89", "--quick"]
    assert "sm_89: 4 kernels" in subprocess.check_output(command, text=True)
