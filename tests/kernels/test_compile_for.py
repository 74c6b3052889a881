"""A slice of `compile_for.py`, which takes minutes in whole."""

import subprocess
import sys

import pytest

from tests.kernels.wgmma_races import find_races


def test_the_largest_tile_of_experts_fits_the_gpu_with_the_least_shared_memory():
    command = [sys.executable, "-m", "tests.kernels.compile_for", "89", "--quick"]
    assert "sm_89: 3 kernels" in subprocess.check_output(command, text=True)


def test_on_hopper_no_weights_are_unpacked_into_registers_that_are_being_read():
    command = [sys.executable, "-m", "tests.kernels.compile_for", "90", "--quick"]
    assert "sm_90: 3 kernels" in subprocess.check_output(command, text=True)


@pytest.mark.parametrize(("unfinished", "races"), [(0, set()), (1, {"HMUL2 R9, R0, R1"})])
def test_a_race_is_found_around_a_loop(unfinished, races):
    loop = f"""
.L_x_0:
    /*0000*/ HMUL2 R9, R0, R1 ;
    /*0010*/ HGMMA.64x128x16.F32.BF16 R24, R8, gdesc[UR12], R24, gsb0 ;
    /*0020*/ WARPGROUP.DEPBAR.LE gsb0, {unfinished:#x} ;
    /*0030*/ @P0 BRA `(.L_x_0) ;
    /*0040*/ EXIT ;
"""
    assert find_races(loop) == races
