"""Which of this process's memory is a file's, as Linux tells it."""

import sys
from pathlib import Path

import pytest

needs_proc = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def maps_of(path):
    """The ranges of addresses at which a file is mapped."""
    lines = (line for line in Path("/proc/self/maps").read_text().splitlines() if str(path) in line)
    return [range(*(int(address, 16) for address in line.split()[0].split("-"))) for line in lines]


def is_mapped(tensor, path):
    return any(tensor.data_ptr() in addresses for addresses in maps_of(path))
