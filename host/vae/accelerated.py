"""OctavoAccelerateVAE: a VAE whose own methods run with our work in place, and only for as long as they run.

It shares its parent's model and patcher, unless the decoder's Linears become ours. ComfyUI's code still loads the
model, estimates its memory, batches, and falls back to tiles.
"""

import contextlib
import copy
import functools
import time
from collections.abc import Callable, Collection, Iterator
from typing import Any

import comfy.sd
from torch import Tensor

from ...errors import collect_warnings, log
from ...fusion.trace.shadow import is_own_method
from ...quant.formats import AS_SAVED
from ...units import duration
from ..accelerate import has_kernels
from ..accelerate.filters import Filters, int8_convolutions, room_for_filters
from ..accelerate.watch import is_hooked
from ..protocols import Vae
from ..replacing import replacing
from ..targets import VAE_DECODER, target_of
from ..ui.screen import show_text
from .fused import FusedVAE
from .output import BufferedModel, can_transfer
from .pictures import Unforeseen
from .transformer import TransformerDecoder, is_transformer, with_our_linears
from .trial import Verdict, judge, piece_of, repays_a_trial

_Stock: Any = comfy.sd.VAE
_METHODS = ("decode", "decode_tiled", "encode", "encode_tiled")
_PATCHED = "another node has replaced its decode or encode"


def _why_left(vae: Any) -> str | None:
    """Why a VAE runs as before."""
    if type(vae) not in (_Stock, AcceleratedVAE):
        return f"it is another extension's {type(vae).__name__}"
    model = vae.first_stage_model
    if model is None:
        return "its file holds no VAE"
    if vars(vae).keys() & _METHODS or not all(is_own_method(model, name) for name in _METHODS):
        return _PATCHED
    if vae.patcher.object_patches:  # ComfyUI applies them as it loads, and would take our method for the original
        return "another node has patched its model"
    if vae.latent_dim not in (2, 3) or vae.extra_1d_channel is not None or vae.output_channels not in (3, 4):
        return "it does not make pictures"
    if type(model).__module__.startswith("comfy.taesd"):
        return "a tiny autoencoder has nothing to fuse"
    if target_of(model) is not VAE_DECODER or not isinstance(vae.spacial_compression_decode(), int):
        return "Octavo does not know its kind of decoder"
    return None if has_kernels(vae.device) else "Triton's kernels do not run on this device"


class _Work:
    """What an accelerated VAE knows about its model, and how the latest decode and encode went."""

    def __init__(self, vae: Any, precision: str, node: str | None) -> None:
        self.model, self.device, self.precision, self.node = vae.first_stage_model, vae.device, precision, node
        self.fused = FusedVAE(self.model, vae.spacial_compression_decode())
        self.transformer = TransformerDecoder(self.model, self.device) if is_transformer(self.model.decoder) else None
        self.convolutions = {} if precision == AS_SAVED else int8_convolutions(self.model.decoder)
        self.can_transfer = True
        self.verdict: Verdict | None = None
        self.is_too_small = False  # the latest picture, for int8
        self.timings: dict[str, str] = {}

    def status(self) -> list[str]:
        if not self.timings:
            return ["Nothing has been decoded or encoded yet."]
        lines = [*self.timings.values()]
        lines += self.verdict.lines("Linear" if self.transformer else "convolution") if self.verdict else []
        if self.is_too_small:
            lines.append("int8: not used, because on this GPU so small a picture would not repay the trial")
        lines += self.transformer.status() if self.transformer and "Decoded" in self.timings else []
        return [*lines, *self.fused.summary()]

    @contextlib.contextmanager
    def reported(self, verb: str, size: list[int]) -> Iterator[None]:
        """`size` has the shape of the pictures by the end."""
        start = time.perf_counter()
        with collect_warnings() as warnings:
            yield
        *counts, height, width, _ = size
        pictures = " x ".join(map(str, [*(count for count in counts if count > 1), width, height]))
        self.timings[verb] = f"{verb} {pictures} in {duration(time.perf_counter() - start)}"
        if self.node is not None:
            show_text(self.node, "\n".join([*self.status(), *(f"Warning: {warning}" for warning in warnings)]))


class _Decoding:
    """One call of a VAE's `decode` or `decode_tiled`, which may call the model's `decode` many times."""

    def __init__(self, vae: Any, work: _Work, latent: Tensor) -> None:
        self._vae, self._work = vae, work
        self._latent = latent[:, :, 0] if vae.latent_dim == 2 and latent.dim() == 5 else latent
        self._candidates = list(work.transformer.candidates if work.transformer else work.convolutions)
        self._filters: Filters | None = None
        self._decode: Callable[..., Any] | None = None
        self.stack = contextlib.ExitStack()
        work.verdict = None
        work.fused.forget("decode")
        work.is_too_small = bool(work.convolutions) and not repays_a_trial(self._pixels(), work.device)
        if work.is_too_small or (work.convolutions and is_hooked(work.model.decoder.modules())):
            self._candidates = []

    def _pixels(self) -> int:
        count = self._latent[:, 0].numel() * self._vae.spacial_compression_decode() ** 2
        is_video = self._latent.dim() == 5 and self._latent.shape[2] > 1
        return count * (self._vae.temporal_compression_decode() or 1) if is_video else count

    @contextlib.contextmanager
    def _decoder(self, in_int8: Collection[str]) -> Iterator[Callable[..., Any]]:
        work = self._work
        if work.transformer is not None:
            with work.transformer.running(in_int8):
                yield functools.partial(type(work.model).decode, work.model)
        elif in_int8:
            self._filters = self._filters or Filters(room=room_for_filters(work.device))
            self._filters.chosen = {work.convolutions[name] for name in in_int8}
            yield functools.partial(work.fused.decode, int8=self._filters)
        else:
            yield work.fused.decode

    def _judged(self, like: Tensor, options: dict[str, Any]) -> Verdict:
        piece = piece_of(self._latent, self._vae.spacial_compression_decode()).to(like)

        def picture(in_int8: Collection[str]) -> Tensor:
            with self._decoder(in_int8) as decode:
                return self._vae.process_output(decode(piece.clone(), **options).float())

        return judge(self._candidates, picture, self._work.device)

    def __call__(self, latent: Tensor, *args: Any, **kwargs: Any) -> Any:
        """The model's `decode`. The trial waits for the first call, by which time ComfyUI has loaded the model."""
        if self._decode is None:
            if self._candidates:
                options = {name: value for name, value in kwargs.items() if name != "output_buffer"}
                self._work.verdict = self._judged(latent, options)
            in_int8 = self._work.verdict.in_int8 if self._work.verdict else ()
            self._decode = self.stack.enter_context(self._decoder(in_int8))
        return self._decode(latent, *args, **kwargs)


class AcceleratedVAE(_Stock):
    """Other nodes may copy it, and give the copy another model or device."""

    octavo_work: _Work

    def _work(self) -> _Work | None:
        """None if a later node has made it a VAE that we must leave alone."""
        if _why_left(self):
            return None
        work = self.octavo_work
        if work.model is not self.first_stage_model or work.device != self.device:
            self.octavo_work = _Work(self, work.precision, work.node)
        return self.octavo_work

    def _decoded(self, method: Callable[..., Tensor], latent: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if (work := self._work()) is None:
            return method(self, latent, *args, **kwargs)
        decoding, size = _Decoding(self, work, latent), list[int]()
        with work.reported("Decoded", size), decoding.stack, replacing(work.model, "decode", decoding):
            pictures = method(self, latent, *args, **kwargs)
            size += pictures.shape
        return pictures

    def _encoded(self, method: Callable[..., Tensor], pixels: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if (work := self._work()) is None:
            return method(self, pixels, *args, **kwargs)
        work.fused.forget("encode")
        with work.reported("Encoded", list(pixels.shape)), replacing(work.model, "encode", work.fused.encode):
            return method(self, pixels, *args, **kwargs)

    def _decode_with_transfer(self, *args: Any, **kwargs: Any) -> Tensor:
        if self.octavo_work.can_transfer and can_transfer(self):
            view, model = copy.copy(self), BufferedModel(self)
            view.first_stage_model, view.process_output = model, model.process_output
            try:
                return _Stock.decode(view, *args, **kwargs)
            except Unforeseen:
                log.info("Octavo: this VAE's pictures go to RAM in ComfyUI's way.")
                self.octavo_work.can_transfer = False
        return _Stock.decode(self, *args, **kwargs)

    def decode(self, samples_in: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        method = AcceleratedVAE._decode_with_transfer if self._work() else _Stock.decode
        return self._decoded(method, samples_in, *args, **kwargs)

    def decode_tiled(self, samples: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        return self._decoded(_Stock.decode_tiled, samples, *args, **kwargs)

    def encode(self, pixel_samples: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        return self._encoded(_Stock.encode, pixel_samples, *args, **kwargs)

    def encode_tiled(self, pixel_samples: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        return self._encoded(_Stock.encode_tiled, pixel_samples, *args, **kwargs)


@collect_warnings()
def accelerate_vae(parent: Vae, precision: str = AS_SAVED, node: str | None = None) -> Vae:
    """A VAE that reports to the node with this id. It is the parent itself if we cannot improve that."""
    if _why_left(parent):
        return parent
    vae: Any = object.__new__(AcceleratedVAE)
    vars(vae).update(vars(parent))
    if is_transformer(parent.first_stage_model.decoder):
        vae.patcher = with_our_linears(parent.patcher, precision)
        if vae.patcher.model is not parent.first_stage_model:
            vae.first_stage_model, vae.size = vae.patcher.model, None
            vae.get_sd = parent.get_sd  # so that save nodes write the file that was loaded
    vae.octavo_work = _Work(vae, precision, node)
    return vae


def status(vae: Any) -> list[str]:
    """Lines for the report: how its latest decode and encode went, or why it runs as before."""
    why = _why_left(vae)
    return [f"This VAE runs as before, because {why}."] if why else vae.octavo_work.status()
