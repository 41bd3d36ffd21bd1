"""Which of this process's memory is a file's, as Linux or Windows tells it."""

import ctypes
import os
import sys
from pathlib import Path

import pytest

needs_maps = pytest.mark.skipif(sys.platform not in ("linux", "win32"), reason="cannot list this system's maps")

_MEM_MAPPED = 0x40000


class _Region(ctypes.Structure):
    """MEMORY_BASIC_INFORMATION."""

    _fields_ = (
        ("start", ctypes.c_size_t),
        ("allocation", ctypes.c_size_t * 2),
        ("size", ctypes.c_size_t),
        ("state", ctypes.c_uint32),
        ("protection", ctypes.c_uint32),
        ("kind", ctypes.c_uint32),
    )


def _windows_maps(path):
    kernel32, this_process = ctypes.WinDLL("kernel32"), ctypes.c_void_p(-1)
    wanted = os.path.splitdrive(os.path.realpath(path))[1].lower()  # a map's name starts with a device, not a drive
    region, name, address = _Region(), ctypes.create_unicode_buffer(4096), 0
    while kernel32.VirtualQuery(ctypes.c_void_p(address), ctypes.byref(region), ctypes.c_size_t(ctypes.sizeof(region))):
        address = region.start + region.size
        if region.kind == _MEM_MAPPED:
            length = kernel32.K32GetMappedFileNameW(this_process, ctypes.c_void_p(region.start), name, len(name))
            if length and wanted in name.value.lower():
                yield range(region.start, address)


def maps_of(path):
    """The ranges of addresses at which a file is mapped."""
    if sys.platform == "win32":
        return list(_windows_maps(path))
    lines = (line for line in Path("/proc/self/maps").read_text().splitlines() if str(path) in line)
    return [range(*(int(address, 16) for address in line.split()[0].split("-"))) for line in lines]


def is_mapped(tensor, path):
    return any(tensor.data_ptr() in addresses for addresses in maps_of(path))
