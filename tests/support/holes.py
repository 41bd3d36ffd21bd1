"""Huge files that take no room on a disk."""

import ctypes
import sys

_SET_SPARSE = 0x900C4  # FSCTL_SET_SPARSE


def _allow_holes(file):
    import msvcrt
    from ctypes import wintypes

    handle, returned = wintypes.HANDLE(msvcrt.get_osfhandle(file.fileno())), ctypes.byref(wintypes.DWORD())
    if not ctypes.windll.kernel32.DeviceIoControl(handle, _SET_SPARSE, None, 0, None, 0, returned, None):
        raise ctypes.WinError()


def append_hole(file, size):
    """Add so many zeros to an open file. On Windows, `truncate` would write them all."""
    if sys.platform == "win32":
        _allow_holes(file)
    if size:
        file.seek(file.tell() + size - 1)
        file.write(b"\0")
