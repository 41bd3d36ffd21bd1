"""Loading a text encoder's file as a quantized CLIP, one layer at a time.

ComfyUI builds the encoder around placeholders that take no memory, and our layers then replace them.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any

import comfy.model_management
import comfy.quant_ops
import comfy.sd
import comfy.utils
import torch
from torch import Tensor, nn

from ...checkpoint.gguf_file import GGUF_SUFFIX, is_gguf, open_file
from ...checkpoint.in_memory import InMemoryFile
from ...checkpoint.layer_metadata import INT8_NAME, METADATA_PART, metadata_tensor
from ...checkpoint.model import ModelFile
from ...checkpoint.pipeline import Action, LayerJob, on_disk, plan_steps
from ...checkpoint.reader import CPU, TensorFile
from ...checkpoint.stored import Scaled, Stored, read_again
from ...errors import OctavoError, collect_warnings, first_line, is_out_of_memory, quoted, warn_once
from ...quant.formats import AS_SAVED, Weight
from ...quant.plan import Options, count_reasons
from ..model.linear import Layer, is_quantized
from ..model.quantize import make_room, quantize_clip
from ..model.state import ModelState
from ..model.swap import fill_placeholders
from ..protocols import Clip, Patcher
from ..ui.progress import tracked
from .encoder_gaps import close_gaps
from .encoder_outline import EncoderOutline, build_encoder, outline_encoder, stand_in, type_arguments
from .mapping import is_safetensors, mapping

_ON_OUR_KERNELS = (Action.KEEP, Action.QUANTIZE)


class OctavoHostError(OctavoError):
    """An error inside ComfyUI, with the file's name added."""


@contextmanager
def _naming_the_file(path: str | Path, doing: str, remedy: str) -> Iterator[None]:
    """ComfyUI meets a damaged file, or a missing tensor or tokenizer, with whatever error comes first."""
    try:
        yield
    except (OctavoError, MemoryError, comfy.model_management.InterruptProcessingException):
        raise
    except Exception as error:
        if is_out_of_memory(error):
            raise
        cause = f"{type(error).__name__}: {quoted(' '.join(str(error).split()))}"
        raise OctavoHostError(f"ComfyUI cannot {doing} {quoted(path)} ({cause}). {remedy}") from error


def building(path: str | Path, clip_type: str) -> AbstractContextManager[None]:
    remedy = "A tensor or the tokenizer may be missing or mis-shaped: check the type, or update ComfyUI."
    return _naming_the_file(path, f"build a {quoted(clip_type)} text encoder from", remedy)


def _open(path: str) -> tuple[TensorFile, dict[str, Any]]:
    """The file's tensors, and what else it holds: a pickle may have its tokenizer as bytes."""
    if is_safetensors(path) or path.lower().endswith(GGUF_SUFFIX) or is_gguf(path):
        return open_file(path), {}
    with _naming_the_file(path, "read", "Download it again, or get a safetensors file of the text encoder."):
        contents = comfy.utils.load_torch_file(path, safe_load=True)
        tensors = {key: value for key, value in contents.items() if isinstance(value, Tensor)}
    warn_once(f"{quoted(Path(path).name)} is a pickle, so it is read whole first. A safetensors file needs less RAM.")
    return InMemoryFile(path, tensors), {key: value for key, value in contents.items() if key not in tensors}


def _placeholder(shape: tuple[int, ...]) -> dict[str, Tensor]:
    """A layer that takes no memory. It is int8, because ComfyUI would cast, and so copy, a float one."""
    return {
        "weight": torch.zeros((), dtype=torch.int8).expand(shape),
        "weight_scale": torch.ones(()),
        METADATA_PART: metadata_tensor({"format": INT8_NAME}),
    }


class _EncoderLoad:
    """One file's way to a CLIP. Steps go by the modules' names, as plans and `keep_float` do."""

    def __init__(
        self, model: ModelFile, tensors: dict[str, Any], outline: EncoderOutline, clip_type: str, options: Options
    ) -> None:
        self.model, self.tensors, self.outline = model, tensors, outline
        self.clip_type, self.options = clip_type, options
        used = [name for name in self.model.layers if name not in self.outline.unused]
        # A layer that is not the weight of exactly one module gets a name that none can have.
        self.names = {self.outline.modules.get(name, f"/{name}"): name for name in used}
        stored = {module: self.model.layers[name] for module, name in self.names.items()}
        for module, shape in self.outline.linears.items():
            stored.setdefault(module, Stored(file=model.file, key=module, parts=(), shape=shape, label="float"))
        self.tables = {module for module in self.outline.embeddings if self._host_looks_up(stored.get(module))}
        self.steps = plan_steps(
            {m: s for m, s in stored.items() if m not in self.tables}, self.outline.linears, options
        )

    def _host_looks_up(self, table: Stored | None) -> bool:
        """Whether ComfyUI's own loader would keep this embedding table in eight bits, and read it correctly."""
        if not isinstance(table, Scaled) or table.plain or table.problems or self.model.float_only:
            return False
        return table.format is not None and table.format.stock

    def _for_host(self, module: str) -> dict[str, Tensor]:
        """What ComfyUI gets for a layer, by what follows the layer's name."""
        stored = self.model.layers[self.names[module]]
        if module in self.tables:
            return on_disk(stored.weight(CPU), weight_only=False)
        if self.steps[module].action in _ON_OUR_KERNELS:
            return _placeholder(stored.shape)
        tensors = self.steps[module].run(CPU, self.outline.dtypes.get(module, torch.bfloat16))
        assert not isinstance(tensors, Weight), "only our kernels' layers are Weights"
        return tensors

    def _build(self, devices: dict[str, torch.device]) -> Clip:
        """ComfyUI's CLIP, complete but for our layers. The state dict is freed before any of those is read."""
        state = dict(self.tensors)
        state |= {f"{name}.weight": stand_in(self.model.layers[name]) for name in self.outline.unused}
        for module, name in tracked(list(self.names.items())):
            state |= {f"{name}.{part}": tensor for part, tensor in self._for_host(module).items()}
        with building(self.model.file.path, self.clip_type):
            clip = build_encoder([state], self.clip_type, {**devices, "initial_device": CPU})
        self._check_handed_over(clip.cond_stage_model)
        close_gaps(clip.cond_stage_model, self.outline.filled, self.outline.missing, self.model.file)
        return clip

    def _check_handed_over(self, encoder: nn.Module) -> None:
        """A module that ignores its metadata takes the codes for values, and says nothing."""
        handed = [module for module, step in self.steps.items() if step.action is Action.HAND_OVER]
        modules = dict(encoder.named_modules())
        for module in (*handed, *self.tables):
            if module not in modules or not is_quantized(modules[module]):
                stored = self.model.layers[self.names[module]]
                cause = f"is {quoted(stored.label)}, which ComfyUI does not decode in this part of a text encoder"
                raise stored.file.error_for(stored.key, cause, "Use the float original.")

    def _layer(self, module: str, step: LayerJob, parent: Patcher) -> Layer:
        device = parent.load_device
        if module not in self.names:  # ComfyUI made its weight, as when it splits a fused q, k and v
            assert step.format is not None, "a step that quantizes has a format"
            values = parent.model.get_submodule(module).weight.to(device).float()
            return Layer(step.format.quantize(values).to(CPU), step.weight_only)
        weight = step.run(device, torch.float32)
        assert isinstance(weight, Weight), "our kernels' layers are Weights"
        if step.action is Action.KEEP and not step.weight_only:
            weight = step.stored.for_device(weight, device)
        return Layer(weight, step.weight_only)

    def _state(self) -> ModelState:
        file = self.model.file
        steps = {module: self.steps[module] for module in self.outline.linears}
        originals = {}
        if not isinstance(file, InMemoryFile):  # which would stay in memory
            originals = {m: step.stored for m, step in steps.items() if m in self.names and not step.stored.rounded}
        unused = sum(self.model.layers[name].nbytes for name in self.outline.unused)
        return ModelState(
            source=lambda module: read_again(originals.get(module)),
            reasons={module: step.reason for module, step in steps.items() if step.action not in _ON_OUR_KERNELS},
            source_bytes=sum(entry.nbytes for entry in file.entries.values()) - unused,
        )

    def clip(self, devices: dict[str, torch.device]) -> Clip:
        with mapping(self.model.file, self.steps.values()):
            return self._quantized(self._build(devices))

    def _quantized(self, clip: Clip) -> Clip:
        state = self._state()
        ours = {module: step for module, step in self.steps.items() if step.action in _ON_OUR_KERNELS}
        if not ours and self.options.precision != AS_SAVED:
            warn_once(f"no layer was quantized ({count_reasons(state.reasons.values())}).")
        make_room((self.outline.linears[module] for module in ours), clip.patcher.load_device)
        layers = {module: self._layer(module, ours[module], clip.patcher) for module in tracked(ours)}
        clip.patcher = fill_placeholders(clip.patcher, layers, state)
        clip.cond_stage_model = clip.patcher.model
        return clip


def stock_reads(model: ModelFile) -> bool:
    """Whether it is one float file, which ComfyUI cannot misread."""
    all_float = all(layer.plain for layer in model.layers.values())
    return all_float and len(model.file.paths) <= 1 and not model.problems()


def _through_stock(path: str, clip_type: str, options: Options, devices: dict[str, torch.device], why: str) -> Clip:
    """For an encoder that ComfyUI cannot build without its weights."""
    with building(path, clip_type):
        clip = comfy.sd.load_clip([path], model_options=devices, **type_arguments(clip_type))
    if options.precision == AS_SAVED:
        return clip
    warn_once(f"{quoted(Path(path).name)} was loaded in float and then quantized, which takes more RAM ({why}).")
    return quantize_clip(clip, options)


@collect_warnings()
def load_clip(path: str, clip_type: str, options: Options, on_cpu: bool = False) -> Clip:
    """The text encoder of any file that ComfyUI's Load CLIP takes. `clip_type` is one of that node's types."""
    devices = {"load_device": CPU, "offload_device": CPU} if on_cpu else {}
    file, tensors = _open(path)
    model = ModelFile(file, comfy.quant_ops.QUANT_ALGOS.keys(), whole=True)
    tensors |= {name: model.read_tensor(name) for name in model.tensors}
    try:
        with building(path, clip_type):
            outline = outline_encoder(model, tensors, clip_type)
    except OctavoHostError as error:
        if not stock_reads(model):
            raise
        return _through_stock(path, clip_type, options, devices, first_line(error.__cause__ or error))
    model.say_repairs()
    return _EncoderLoad(model, tensors, outline, clip_type, options).clip(devices)
