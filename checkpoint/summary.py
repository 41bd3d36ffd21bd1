"""What a file holds, and whether stock ComfyUI would read it correctly.

These are the fields of `octavo inspect --json`:

- `file`, `prefix`: the path, and where the diffusion model's keys start.
- `bytes`, `bytes_outside_model`: of all tensors, and of the VAE, the text encoders and the like.
- `float_only`: the file's kind, if ComfyUI reads that kind only in float. Otherwise null.
- `octavo`: Octavo's own metadata, or null.
- `formats`: `layers` and `bytes` for each format.
- `stock_reads_correctly`, `stock_problems`: the verdict on the model's formats, and each `reason` with its `layers`.
- `stock_needs`: a sentence for each format that only some releases of ComfyUI know. The verdict holds only for those.
- `layers`: `format`, `shape` and `bytes` for each weight of two or more dimensions.
"""

from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tqdm import tqdm

from ..quant.formats import stock_support_notes
from .model import ModelFile
from .mx import BlockScaled
from .narrow import NarrowStored
from .reader import CPU
from .stored import Foreign, Scaled


def _check(model: ModelFile, weights: bool) -> None:
    for layer in tqdm(model.layers.values(), desc="Reading", leave=False, disable=not weights):
        if isinstance(layer, Scaled | BlockScaled):
            layer.scale(CPU)
            layer.smooth(CPU)
        if isinstance(layer, NarrowStored):
            layer.scales()
        if weights and isinstance(layer, Foreign):
            layer.for_host()
        elif weights:
            layer.values(CPU)
    for name in model.tensors if weights else ():
        model.read_tensor(name)


def summarize(
    path: Path, check_weights: bool = False, check: Callable[[ModelFile], None] | None = None
) -> dict[str, Any]:
    """The summary, as JSON values. It reads the metadata and scales, and the weights only if asked.

    `check` sees the file first, and may refuse it or correct its shapes.
    """
    model = ModelFile(path)
    if check:
        check(model)
    _check(model, check_weights)
    entries = model.file.entries
    layers = {
        name: {"format": layer.label, "shape": list(layer.shape), "bytes": layer.nbytes}
        for name, layer in model.layers.items()
        if len(layer.shape) > 1
    }
    formats: dict[str, dict[str, int]] = defaultdict(lambda: {"layers": 0, "bytes": 0})
    for name in layers:
        formats[model.layers[name].label]["layers"] += 1
        formats[model.layers[name].label]["bytes"] += model.layers[name].nbytes
    problems = [{"reason": reason, "layers": names} for reason, names in model.problems().items()]
    return {
        "file": str(path),
        "bytes": sum(entry.nbytes for entry in entries.values()),
        "bytes_outside_model": sum(entries[key].nbytes for key in model.others),
        "prefix": model.prefix,
        "float_only": model.float_only,
        "octavo": model.stamp or None,
        "formats": dict(formats),
        "stock_reads_correctly": not problems,
        "stock_problems": problems,
        "stock_needs": stock_support_notes(formats),
        "layers": layers,
    }
