"""What Accelerate does for a UNet beyond its transformer blocks: fused convolutions, and a CUDA graph of all of it."""

import functools
from collections.abc import Callable, Hashable, Iterator
from types import MethodType
from typing import Any

import torch
from comfy.ldm.modules.attention import SpatialTransformer
from comfy.ldm.modules.diffusionmodules.openaimodel import Downsample, ResBlock, UNetModel, Upsample
from comfy.patcher_extension import WrappersMP
from torch import Tensor, nn

from ...fusion.pixels.fuser import ConvFuser
from ...kernels.hardware import gpu_of
from .attention import OVERRIDE, Override
from .blocks import Runner
from .filters import Filters, int8_convolutions
from .graphs import PATCHED, Graphs, can_capture
from .watch import is_hooked

_KEY = "octavo_graph"
_OPTIONS_ARGUMENT = 5  # of the UNet's forward
_MOST_PIXELS = 512  # of the latent, for each multiprocessor. With more, the GPU is slower than Python.
_FEWEST_STEPS = 6  # that repay a capture
_INT8_CONVOLUTIONS = (86, 89, 90, 120)  # RTX 30 and 40, Hopper, RTX 50
_BLOCK_PATCHES = ("block_patch", "block_patch_after_skip", "block_after_patch", "timestep_embed_patch")

conv_fuser = ConvFuser()
"""One for the process, so that a model's parts are checked once."""


def is_unet(network: nn.Module) -> bool:
    """SD1.5's, SDXL's and their kin's. Its forward does the same at every step, which other families' need not."""
    return type(network) is UNetModel and not network.use_temporal_resblocks


def _gains_from_int8(device: torch.device) -> bool:
    """Hopper has a convolution of its own. The portable one needs int8 at well over bf16's rate, as on a GeForce."""
    return device.type == "cpu" or gpu_of(device).sm in _INT8_CONVOLUTIONS


def _is_paced_by_python(x: Tensor) -> bool:
    return x.is_cuda and x[:, 0].numel() <= _MOST_PIXELS * gpu_of(x.device).sms


def _why_no_graph(x: Tensor, options: dict[str, Any], patcher: Any) -> str | None:
    """The reasons that lie in the workflow, and not in the state of the memory."""
    patches = (*options.get("patches", {}).values(), *options.get("patches_replace", {}).values())
    if any(patches) or not isinstance(options.get(OVERRIDE), Override | None):
        return PATCHED
    if patcher is None or patcher.hook_patches:
        return "hooks may change the weights"
    if not _is_paced_by_python(x):
        return "this GPU is kept busy without one"
    if len(options.get("sample_sigmas", ())) <= _FEWEST_STEPS:
        return f"under {_FEWEST_STEPS} steps would not repay it"
    return None


def _convolutional_parts(network: nn.Module) -> Iterator[nn.Module]:
    """A transformer wants the channels last, so its norm then saves it a copy."""
    for module in network.modules():
        if type(module) in (ResBlock, Upsample, Downsample):
            yield module
        elif type(module) is SpatialTransformer:
            yield module.get_submodule("norm")


class _Convolutions:
    """The runner of one UNet's convolutional parts.

    Their weights are rounded at each call. That costs little, keeps no VRAM, and follows every hook and patch.
    """

    def __init__(self, network: nn.Module) -> None:
        self.parts = list(_convolutional_parts(network))
        self.filters = Filters(int8_convolutions(network).values())
        self.channels_first = False  # of results: another node's patch may take views that only this layout has

    def run(self, module: nn.Module, patch: Callable[..., Any] | None, /, *args: Any, **kwargs: Any) -> Any:
        forward = patch or MethodType(type(module).forward, module)
        if patch is not None or is_hooked(module.modules()):
            return forward(*args, **kwargs)
        sized = {**kwargs, "output_shape": None} if "output_shape" in kwargs else None  # the check's input is smaller
        result = conv_fuser.call(module, forward, args, kwargs, self.filters, check_kwargs=sized)
        return result.contiguous() if self.channels_first else result

    def status(self) -> str:
        return f"Convolutions: {len(self.filters.used)} in int8"


class UnetRun:
    """One sampling run's work on UNets. `finish` frees the VRAM that it holds."""

    def __init__(self, in_int8: bool, verdicts: Callable[[], Hashable], is_check_due: Callable[[], bool]) -> None:
        """`verdicts` says what has earned 8 bits so far. A step at which that is checked runs without a graph."""
        self._in_int8, self._verdicts, self._is_check_due = in_int8, verdicts, is_check_due
        self._graphs = Graphs()
        self._convolutions: dict[nn.Module, _Convolutions] = {}
        self._lines: list[str] = []

    def finish(self) -> None:
        self._lines = self.status()
        self._convolutions = {}
        self._graphs.release()

    def status(self) -> list[str]:
        """Lines for the report."""
        convolutions = dict.fromkeys(each.status() for each in self._convolutions.values())
        return self._lines or [*convolutions, *self._graphs.status()]

    def runners(
        self, network: nn.Module, patcher: Any, x: Tensor, options: dict[str, Any]
    ) -> list[tuple[Runner, nn.Module]]:
        """Fused convolutions cost Python more than ComfyUI's do, so a fast GPU gains from them only in a graph."""
        if not self._in_int8 or not _gains_from_int8(x.device):
            return []
        is_patched = self._graphs.watches.of(network).is_patched()
        if _is_paced_by_python(x) and (is_patched or _why_no_graph(x, options, patcher)):
            return []
        if network not in self._convolutions:
            self._convolutions[network] = _Convolutions(network)
        runner = self._convolutions[network]
        runner.channels_first = is_patched or any(name.endswith(_BLOCK_PATCHES) for name in options.get("patches", ()))
        return [(runner, part) for part in runner.parts]

    def with_graph(self, options: dict[str, Any], patcher: Any, device: torch.device) -> dict[str, Any]:
        """The options with our `diffusion_model` wrapper, inside all others."""
        if not can_capture(device):
            return options
        wrappers = options.get("wrappers", {})
        innermost = {**wrappers.get(WrappersMP.DIFFUSION_MODEL, {}), _KEY: [functools.partial(self._forward, patcher)]}
        return {**options, "wrappers": {**wrappers, WrappersMP.DIFFUSION_MODEL: innermost}}

    def _forward(self, patcher: Any, executor: Any, *args: Any, **kwargs: Any) -> Any:
        *given, options = args
        is_usual = len(given) == _OPTIONS_ARGUMENT and executor.idx + 1 == len(executor.wrappers)
        if why := _why_no_graph(given[0], options, patcher) if is_usual else PATCHED:
            self._graphs.skip(why)
            return executor(*args, **kwargs)
        network = executor.class_obj

        def forward(given: list[Any], kwargs: dict[str, Any]) -> Tensor:
            return executor(*given, options, **kwargs)

        def settings() -> Hashable:
            return self._verdicts(), self._convolutions.get(network)

        return self._graphs.call(network, forward, (given, kwargs), settings, self._is_check_due())
