"""From any file to a native one, in little memory, with reading, quantizing and writing overlapped."""

from collections import Counter
from collections.abc import Callable, Generator
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor
from tqdm import tqdm

from ..errors import OctavoError, quoted, warn_once
from ..quant.formats import AS_SAVED, Weight
from ..quant.plan import Choice, Options, count_reasons
from ..quant.recipe import Recipe
from .dialects import INPUT_SCALES
from .gguf_file import GgufFile
from .kinds import is_recognized
from .layer_metadata import METADATA_PART
from .model import ModelFile, stamped
from .overlap import in_order
from .pipeline import Action, Destination, LayerJob, on_disk, plan_steps
from .writer import checked_target, write_file

_BYTES_AHEAD = 512 << 20  # of the source, in jobs whose results are not written yet


class _Job(NamedTuple):
    keys: list[str]  # every key that it may yield
    source_bytes: int
    run: Callable[[], dict[str, Tensor]]


class Converted(NamedTuple):
    layers: Counter[str]  # how many of each precision
    bytes_before: int
    bytes_after: int


def _layer_job(key: str, step: LayerJob, device: torch.device, float_dtype: torch.dtype) -> _Job:
    def run() -> dict[str, Tensor]:
        result = step.run(device, float_dtype)
        tensors = on_disk(result, step.weight_only) if isinstance(result, Weight) else result
        if step.action is Action.KEEP and step.format and step.format.stock_scales_input:
            for part in set(INPUT_SCALES) & set(step.stored.parts):
                tensors[INPUT_SCALES[0]] = step.stored.read(part).float()
        return {f"{key}.{part}": tensor for part, tensor in tensors.items()}

    parts = {"weight"}
    if step.action not in (Action.COPY, Action.DECODE):
        parts |= {"weight_scale", METADATA_PART, *step.stored.parts, *(step.format.scale_parts if step.format else ())}
    if step.smooth is not None or step.stored.smooth_part:
        parts.add("weight_smooth")
    return _Job([f"{key}.{part}" for part in parts], step.working_bytes, run)


def _copy_job(key: str, size: int, read: Callable[[], Tensor]) -> _Job:
    return _Job([key], size, lambda: {key: read()})


def _tensors(jobs: list[_Job], bar: tqdm) -> Generator[tuple[str, Tensor], None, None]:
    with closing(in_order([(job.source_bytes, job.run) for job in jobs], _BYTES_AHEAD)) as results:
        for job, tensors in zip(jobs, results, strict=True):
            yield from tensors.items()
            bar.update(job.source_bytes)


def _float_dtype(model: ModelFile) -> torch.dtype:
    """The dtype for layers that go back to float: that of the model's other float matrices."""
    floats = (layer for layer in model.layers.values() if not layer.rounded and len(layer.shape) > 1)
    dtypes = Counter(model.file.entries[f"{layer.key}.weight"].dtype for layer in floats)
    if isinstance(model.file, GgufFile):  # which keeps small matrices in float32, whatever the model was
        del dtypes[torch.float32]
    return max(dtypes, key=lambda dtype: dtypes[dtype], default=torch.bfloat16)


def _plan(model: ModelFile, options: Options, recipe: Recipe | None, stock: bool) -> dict[str, LayerJob]:
    if model.float_only and options.precision == AS_SAVED and recipe is None:
        return plan_steps(model.layers, {}, options)  # the repair is to turn every layer back to float
    if model.float_only:
        other_way = " Use the Quantize Text Encoder node on it instead." if "text enc" in model.float_only else ""
        raise OctavoError(
            f"{quoted(model.file.path)} is {model.float_only}, and ComfyUI would read a quantized one as noise. "
            f"Only diffusion models, T5-XXL and language models can be converted.{other_way}"
        )
    if model.diffusers_names:
        raise OctavoError(
            f"{quoted(model.file.path)} has diffusers layer names, and stock ComfyUI would lose the scales as it "
            "renames them. Open it with OctavoLoadDiffusionModel and write it with OctavoSaveModel."
        )
    linears = {name: (layer.shape[0], layer.shape[1]) for name, layer in model.layers.items() if len(layer.shape) == 2}
    steps = plan_steps(model.layers, linears, options, recipe, Destination.STOCK_FILE if stock else Destination.FILE)
    if options.precision != AS_SAVED and not any(step.format for step in steps.values()):
        why = count_reasons(steps[name].reason for name in linears) or "it has no Linear layers"
        raise OctavoError(
            f"{quoted(model.file.path)} has no layer to quantize ({why}). "
            "Check that it is a diffusion model, and that --keep-float leaves something."
        )
    if any(step.format for step in steps.values()) and not is_recognized(model.file.entries):
        warn_once(
            f"{quoted(model.file.path.name)} does not look like a diffusion model, T5-XXL or a language model. "
            "ComfyUI reads any other kind as noise once it is quantized, so keep the original until you have tried it."
        )
    return steps


def convert(
    source: Path,
    target: Path,
    options: Options,
    recipe: Recipe | None = None,
    stock: bool = True,
    overwrite: bool = False,
    check: Callable[[ModelFile], None] | None = None,
) -> Converted:
    """Write `source` in another precision. Unless `stock`, it may hold layers that only Octavo reads.

    `check` sees the source before anything is planned, and may refuse it or correct its shapes.
    """
    model = ModelFile(source)
    target = checked_target(target, overwrite, model.file.paths)
    if check:
        check(model)
    steps = _plan(model, options, recipe, stock)
    model.say_repairs()
    device = torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else torch.device("cpu")
    entries, prefix, float_dtype = model.file.entries, model.host_prefix, _float_dtype(model)
    jobs = [_layer_job(prefix + name, step, device, float_dtype) for name, step in steps.items()]
    jobs += [
        _copy_job(prefix + name, entries[key].nbytes, partial(model.read_tensor, name))
        for name, key in model.tensors.items()
    ]
    jobs += [_copy_job(key, entries[key].nbytes, partial(model.file.read, key)) for key in model.others]
    made = {
        name: Choice(step.format, step.weight_only)
        for name, step in steps.items()
        if step.format or step.float_by_request
    }
    metadata = {**stamped(model.file.metadata, made), **model.other_header_metadata()}
    total = sum(job.source_bytes for job in jobs)
    with (
        tqdm(total=total, unit="B", unit_scale=True, desc="Converting", leave=False) as bar,
        closing(_tensors(jobs, bar)) as tensors,
    ):
        write_file(target, (key for job in jobs for key in job.keys), tensors, metadata, overwrite)
    layers = Counter(step.format.precision for step in steps.values() if step.format)
    return Converted(layers, sum(entry.nbytes for entry in entries.values()), target.stat().st_size)
