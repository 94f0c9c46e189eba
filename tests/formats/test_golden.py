"""Every release must open these files. Never regenerate them."""

import numpy as np
import pytest
from formats.make_golden import FOLDER, SUFFIXES
from formats.samples import assert_gives_everything, odd_floats
from harness import random
from lang.test_operators import check_summary

import tensorkiln as kiln

pytestmark = pytest.mark.parametrize("suffix", SUFFIXES.values())


def test_a_program_of_version_1(suffix):
    assert_gives_everything(kiln.compile(kiln.load(FOLDER / f"v1-program.{suffix}")))


@pytest.mark.filterwarnings("ignore:Recompiling")
def test_an_executable_of_version_1(suffix):
    executable = kiln.load(FOLDER / f"v1-executable.{suffix}")
    assert_gives_everything(executable)
    assert executable._program() == kiln.load(FOLDER / f"v1-program.{suffix}")


def test_an_array_of_version_1(suffix):
    array = kiln.load(FOLDER / f"v1-array.{suffix}")
    assert (array.dtype, array.shape) == (np.float32, (2, 2))
    assert array.tobytes() == odd_floats().tobytes()


def test_a_users_kernel_of_version_1(suffix):
    executable, x = kiln.compile(kiln.load(FOLDER / f"v1-kernel.{suffix}")), random(70, 5, 3)
    check_summary(executable.run({"x": x}), x, offset=0.5)
