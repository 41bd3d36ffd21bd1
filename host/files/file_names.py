"""Where Save Model's `filename_prefix` leads."""

import re
import time
from pathlib import Path, PureWindowsPath

import folder_paths

from ...errors import OctavoError, quoted

_LONGEST_PART = 230  # bytes; file systems take 255, and the number and extension follow


def models_folder() -> Path:
    """The loaders list it."""
    return Path(folder_paths.get_output_directory()) / "diffusion_models"


def _with_dates(prefix: str) -> str:
    """Expand %date:yyyy-MM-dd%. The browser does so before it sends a workflow, but a script does not."""
    now = time.localtime()
    values = dict(zip("yMdhms", now, strict=False))

    def field(match: re.Match[str]) -> str:
        return f"{values[match[0][0]] % (100 if match[0] == 'yy' else 10000):0{len(match[0])}}"

    return re.sub("%date:([^%]*)%", lambda date: re.sub("yyyy|yy|MM?|dd?|hh?|mm?|ss?", field, date[1]), prefix)


def _bad_prefix(prefix: str) -> OctavoError:
    return OctavoError(
        f"The filename_prefix {quoted(prefix)} is not a name inside {quoted(models_folder())}. "
        "Use a name such as 'flux_int8' or 'flux/int8'."
    )


def checked_prefix(prefix: str) -> str:
    """The prefix with dates expanded and forward slashes, if it names a file in the folder. Nothing is created."""
    expanded = _with_dates(prefix)
    path = PureWindowsPath(expanded)  # which takes either slash
    if path.anchor or ".." in path.parts or not path.name.strip() or re.search(r'[\0-\x1f:*?"<>|]', expanded):
        raise _bad_prefix(prefix)
    if any(len(part.encode(errors="replace")) > _LONGEST_PART for part in path.parts):
        raise OctavoError(f"The filename_prefix {quoted(prefix)} is too long for a file name. Use a shorter name.")
    return path.as_posix()


def next_free_path(prefix: str) -> Path:
    checked = checked_prefix(prefix)
    try:
        folder, name, counter, *_ = folder_paths.get_save_image_path(checked, str(models_folder()))
    except Exception as error:  # a plain Exception if a link leads out of the folder
        raise _bad_prefix(prefix) from error
    return Path(folder) / f"{name}_{counter:05}_.safetensors"
