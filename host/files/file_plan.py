"""A file's way into a model, for any target: plan its layers, have ComfyUI build around placeholders, install ours."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...checkpoint.in_memory import InMemoryFile
from ...checkpoint.layer import Layer
from ...checkpoint.layer_metadata import INT8_NAME, METADATA_PART, metadata_tensor
from ...checkpoint.pipeline import Action, LayerJob, plan_steps
from ...checkpoint.reader import CPU, TensorFile
from ...checkpoint.stored import Stored, read_again
from ...quant.formats import Weight
from ...quant.plan import Options
from ...quant.recipe import Recipe
from ..model.copying import unload
from ..model.jobs import run_jobs
from ..model.state import ModelState
from ..model.swap import derive, new_base
from ..protocols import Patcher
from ..targets import Target

_ON_OUR_KERNELS = (Action.KEEP, Action.QUANTIZE)


def _placeholder(shape: tuple[int, ...]) -> dict[str, Tensor]:
    """A layer that takes no memory. It is int8, because ComfyUI would cast, and so copy, a float one."""
    return {
        "weight": torch.zeros((), dtype=torch.int8).expand(shape),
        "weight_scale": torch.ones(()),
        METADATA_PART: metadata_tensor({"format": INT8_NAME}),
    }


class FileLayers(NamedTuple):
    """What one file gives a model."""

    file: TensorFile
    layers: Mapping[str, Stored]  # by their names in the file
    modules: Mapping[str, str]  # the module that each is the weight of
    linears: Mapping[str, tuple[int, int]]  # by module


class FilePlan:
    """A job for each layer of a model's files. Jobs go by the modules' names, as plans, recipes and `keep_float` do."""

    def __init__(
        self, target: Target, sources: Sequence[FileLayers], options: Options, recipe: Recipe | None = None
    ) -> None:
        linears = {module: shape for source in sources for module, shape in source.linears.items()}
        self._target, self._files, self._linears = target, [source.file for source in sources], linears
        self.names: dict[str, str] = {}
        stored: dict[str, Stored] = {}
        for index, (file, layers, modules, shapes) in enumerate(sources):
            # A layer that is not the weight of exactly one module gets a name that none can have.
            names = {modules.get(name, f"/{index}/{name}"): name for name in layers}
            self.names |= names
            stored |= {module: layers[name] for module, name in names.items()}
            for module, shape in shapes.items():  # ComfyUI makes some weights, as when it splits a fused q, k and v
                stored.setdefault(module, Stored(file=file, key=module, parts=(), shape=shape, label="float"))
        self.jobs = plan_steps(stored, linears, options, recipe)
        self.ours = {module: linears[module] for module, job in self.jobs.items() if job.action in _ON_OUR_KERNELS}
        self.reasons = {module: self.jobs[module].reason for module in linears if module not in self.ours}

    def _run(self, job: Callable[[str], Any], shapes: Mapping[str, tuple[int, ...]], device: torch.device) -> Any:
        reads_ahead = not self._target.spares_ram
        return run_jobs(job, shapes, device, (lambda module: self.jobs[module].working_bytes) if reads_ahead else None)

    def jobs_of(self, file: TensorFile) -> dict[str, LayerJob]:
        return {module: job for module, job in self.jobs.items() if job.stored.file is file}

    def state_dict(
        self, file: TensorFile, float_dtype: Callable[[str], torch.dtype], device: torch.device = CPU
    ) -> dict[str, Tensor]:
        """What ComfyUI gets of one file: the layers that stay its own, and a placeholder for each of ours.

        All are on the CPU. `device` is the model's, which decides how far to read ahead.
        """
        names = {module: self.names[module] for module in self.jobs_of(file) if module in self.names}
        theirs = {module: () for module in names if module not in self.ours}
        tensors = self._run(lambda module: self.jobs[module].run(CPU, float_dtype(module)), theirs, device)
        tensors |= {module: _placeholder(self.ours[module]) for module in names if module in self.ours}
        return {f"{name}.{part}": each for module, name in names.items() for part, each in tensors[module].items()}

    def _layer(self, parent: Patcher, module: str) -> Layer:
        job, device = self.jobs[module], parent.load_device
        if module not in self.names:
            assert job.format is not None, "a job that quantizes has a format"
            values = self._target.network(parent.model).get_submodule(module).weight.to(device).float()
            return Layer(job.format.quantize(values).to(CPU), job.weight_only)
        weight = job.run(device, torch.float32)
        assert isinstance(weight, Weight), "our kernels' layers are Weights"
        if job.action is Action.KEEP and (not self._target.spares_ram or not job.weight_only):
            weight = job.stored.for_device(weight, device)
        return Layer(weight, job.weight_only)

    def install(self, parent: Patcher, unused_bytes: int, metadata: Mapping[str, str] | None = None) -> Patcher:
        """The model that ComfyUI built from `state_dict`, with our layers. `unused_bytes` of the files are not its."""
        offload_device, parent.offload_device = parent.offload_device, CPU
        unload(parent)  # to the CPU, since with --highvram the placeholders would take real VRAM
        parent.offload_device = offload_device
        layers, prefix = self._run(partial(self._layer, parent), self.ours, parent.load_device), self._target.prefix
        read = ((module, self.jobs[module].stored) for module in self._linears if module in self.names)
        originals = {
            prefix + module: stored
            for module, stored in read
            if not stored.rounded and not isinstance(stored.file, InMemoryFile)  # which would stay in memory
        }
        state = ModelState(
            source=lambda name: read_again(originals.get(name)),
            metadata=dict(metadata or {}),
            reasons={prefix + module: reason for module, reason in self.reasons.items()},
            source_bytes=sum(entry.nbytes for file in self._files for entry in file.entries.values()) - unused_bytes,
        )
        return derive(parent, new_base(parent, {prefix + module: layer for module, layer in layers.items()}, state))
