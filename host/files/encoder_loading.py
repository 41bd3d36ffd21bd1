"""Loading a text encoder's files as a quantized CLIP, one layer at a time.

ComfyUI builds the encoder around placeholders that take no memory, and our layers then replace them.
"""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack
from pathlib import Path
from typing import Any

import comfy.quant_ops
import comfy.sd
import comfy.utils
import torch
from torch import Tensor, nn

from ...checkpoint.gguf_file import GGUF_SUFFIX, is_gguf, open_file
from ...checkpoint.in_memory import InMemoryFile
from ...checkpoint.model import ModelFile
from ...checkpoint.pipeline import Action, on_disk
from ...checkpoint.reader import CPU, TensorFile
from ...checkpoint.stored import Scaled, Stored
from ...errors import collect_warnings, first_line, quoted, warn_once
from ...quant.formats import AS_SAVED
from ...quant.plan import Options, count_reasons
from ..model.linear import is_quantized
from ..model.quantize import quantize_clip
from ..protocols import Clip
from ..targets import TEXT_ENCODER, with_patcher
from .encoder_gaps import close_gaps
from .encoder_outline import EncoderFile, EncoderOutline, build_encoder, outline_encoder, stand_in, type_arguments
from .file_plan import FileLayers, FilePlan
from .mapping import is_safetensors, mapping
from .outline import OctavoHostError, naming_the_file


def building(paths: Sequence[str | Path], clip_type: str) -> AbstractContextManager[None]:
    remedy = "A tensor or the tokenizer may be missing or mis-shaped: check the type, or update ComfyUI."
    others = "".join(f" {quoted(path)} and" for path in paths[:-1])
    return naming_the_file(paths[-1], f"build a {quoted(clip_type)} text encoder from{others}", remedy)


def _read(path: str) -> tuple[TensorFile, dict[str, Any]]:
    """The file's tensors, and what else it holds: a pickle may have its tokenizer as bytes."""
    if is_safetensors(path) or path.lower().endswith(GGUF_SUFFIX) or is_gguf(path):
        return open_file(path), {}
    with naming_the_file(path, "read", "Download it again, or get a safetensors file of the text encoder."):
        contents = comfy.utils.load_torch_file(path, safe_load=True)
        tensors = {key: value for key, value in contents.items() if isinstance(value, Tensor)}
    warn_once(f"{quoted(Path(path).name)} is a pickle, so it is read whole first. A safetensors file needs less RAM.")
    return InMemoryFile(path, tensors), {key: value for key, value in contents.items() if key not in tensors}


def _open(path: str) -> EncoderFile:
    file, extras = _read(path)
    model = ModelFile(file, comfy.quant_ops.QUANT_ALGOS.keys(), whole=True)
    return EncoderFile(model, extras | {name: model.read_tensor(name) for name in model.tensors})


def _host_looks_up(model: ModelFile, table: Stored) -> bool:
    """Whether ComfyUI's own loader would keep this embedding table in eight bits, and read it correctly."""
    if not isinstance(table, Scaled) or table.plain or table.problems or model.float_only:
        return False
    return table.format is not None and table.format.stock


def _check_handed_over(encoder: nn.Module, handed: Mapping[str, Stored]) -> None:
    """A module that ignores its metadata takes the codes for values, and says nothing."""
    modules = dict(encoder.named_modules())
    for module, stored in handed.items():
        if module not in modules or not is_quantized(modules[module]):
            cause = f"is {quoted(stored.label)}, which ComfyUI does not decode in this part of a text encoder"
            raise stored.file.error_for(stored.key, cause, "Use the float original.")


def _tables(model: ModelFile, found: EncoderOutline) -> dict[str, Stored]:
    """The embedding tables that go to ComfyUI in eight bits, by their names in the file."""
    embeddings = (name for name, module in found.modules.items() if module in found.embeddings)
    return {name: model.layers[name] for name in embeddings if _host_looks_up(model, model.layers[name])}


def _to_plan(model: ModelFile, found: EncoderOutline) -> FileLayers:
    left_out = found.unused | _tables(model, found).keys()
    layers = {name: layer for name, layer in model.layers.items() if name not in left_out}
    return FileLayers(model.file, layers, found.modules, found.linears)


def _add_layers(state: dict[str, Any], model: ModelFile, found: EncoderOutline, plan: FilePlan) -> None:
    state |= {f"{name}.weight": stand_in(model.layers[name]) for name in found.unused}
    state |= plan.state_dict(model.file, lambda module: found.dtypes.get(module, torch.bfloat16))
    for name, table in _tables(model, found).items():
        state |= {f"{name}.{part}": each for part, each in on_disk(table.weight(CPU), weight_only=False).items()}


def _load(
    files: Sequence[EncoderFile],
    outlines: Sequence[EncoderOutline],
    clip_type: str,
    options: Options,
    devices: dict[str, torch.device],
) -> Clip:
    """The files' `tensors` become their state dicts, and are emptied before any of our layers is read."""
    outlined = [(file.model, found) for file, found in zip(files, outlines, strict=True)]
    plan = FilePlan(TEXT_ENCODER, [_to_plan(model, found) for model, found in outlined], options)
    if not plan.ours and options.precision != AS_SAVED:
        warn_once(f"no layer was quantized ({count_reasons(plan.reasons.values())}).")
    with ExitStack() as maps:
        for (model, state), found in zip(files, outlines, strict=True):
            maps.enter_context(mapping(model.file, plan.jobs_of(model.file).values()))
            _add_layers(state, model, found, plan)
        with building([model.file.path for model, _ in files], clip_type):
            clip = build_encoder([file.tensors for file in files], clip_type, {**devices, "initial_device": CPU})
        for file in files:
            file.tensors.clear()
        encoder = clip.cond_stage_model
        handed = {module: job.stored for module, job in plan.jobs.items() if job.action is Action.HAND_OVER}
        _check_handed_over(encoder, handed)
        for model, found in outlined:
            _check_handed_over(encoder, {found.modules[name]: each for name, each in _tables(model, found).items()})
            close_gaps(encoder, found.filled, found.missing, model.file)
        unused_bytes = sum(model.layers[name].nbytes for model, found in outlined for name in found.unused)
        return with_patcher(clip, plan.install(clip.patcher, unused_bytes))


def stock_reads(model: ModelFile) -> bool:
    """Whether it is one float file, which ComfyUI cannot misread."""
    all_float = all(layer.plain for layer in model.layers.values())
    return all_float and len(model.file.paths) <= 1 and not model.problems()


def _through_stock(
    paths: Sequence[str], clip_type: str, options: Options, devices: dict[str, torch.device], why: str
) -> Clip:
    """For an encoder that ComfyUI cannot build without its weights."""
    with building(paths, clip_type):
        clip = comfy.sd.load_clip(list(paths), model_options=devices, **type_arguments(clip_type))
    if options.precision == AS_SAVED:
        return clip
    names = " with ".join(quoted(Path(path).name) for path in paths)
    warn_once(f"{names} was loaded in float and then quantized, which takes more RAM ({why}).")
    return quantize_clip(clip, options)


@collect_warnings()
def load_clip(paths: Sequence[str], clip_type: str, options: Options, on_cpu: bool = False) -> Clip:
    """The text encoder of any files that one of ComfyUI's CLIP loaders takes, with one of that loader's types."""
    devices = {"load_device": CPU, "offload_device": CPU} if on_cpu else {}
    files = [_open(path) for path in paths]
    try:
        with building(paths, clip_type):
            outlines = outline_encoder(files, clip_type)
    except OctavoHostError as error:
        if not all(stock_reads(file.model) for file in files):
            raise
        return _through_stock(paths, clip_type, options, devices, first_line(error.__cause__ or error))
    for file in files:
        file.model.say_repairs()
    return _load(files, outlines, clip_type, options, devices)
