"""Real servers for the benchmarks that time whole runs, and a GPU with less room for them."""

import os
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

import torch

from comfyui_octavo.cli.support.server import Server, serve

HERE = Path(__file__).absolute().parent


def server_with(
    extension: str, folder: Path, has_octavo: bool, flags: Sequence[str] = (), env: Mapping[str, str] | None = None
) -> AbstractContextManager[Server]:
    """A server with one of the benchmarks' files as a custom node.

    Servers share compiled kernels only if they have the same folder, because Octavo's path is in some of Triton's keys.
    """
    (folder / "custom_nodes").mkdir(parents=True, exist_ok=True)
    shutil.copy(HERE / extension, folder / "custom_nodes")
    if not has_octavo:
        flags = [*flags, "--disable-all-custom-nodes", "--whitelist-custom-nodes", extension]
    python_path = os.pathsep.join([str(HERE), os.environ.get("PYTHONPATH", "")])
    return serve(folder, flags, {"PYTHONPATH": python_path, **(env or {})})


@contextmanager
def leaving_free(gibibytes: float) -> Iterator[None]:
    """Hold the rest of the GPU's memory."""
    torch.cuda.empty_cache()
    taken = torch.empty(torch.cuda.mem_get_info()[0] - int(gibibytes * 2**30), dtype=torch.uint8, device="cuda")
    try:
        yield
    finally:
        del taken
        torch.cuda.empty_cache()
