"""Sending a VAE's pictures through a `Transfer`, by ComfyUI's own way for models that write into a buffer."""

from collections.abc import Sequence
from typing import Any

from comfy.cli_args import args as comfy_args
from torch import Tensor

from .. import compat
from .pictures import Transfer


def can_transfer(vae: Any) -> bool:
    """ComfyUI's own `process_output` works on each value alone, on any device."""
    is_stock = getattr(vae.process_output, "__module__", None) == "comfy.sd"
    goes_to_ram = vae.output_device.type == "cpu" and vae.device.type in ("cuda", "cpu")
    return is_stock and goes_to_ram and not comfy_args.disable_pinned_memory


class BufferedModel:
    """Stands for a VAE's model during one `VAE.decode`. ComfyUI then allocates the pictures first, and only once."""

    def __init__(self, vae: Any) -> None:
        self._vae, self._model = vae, vae.first_stage_model
        self._finished: Tensor | None = None
        vars(self).update(compat.WRITES_TO_A_BUFFER)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)

    def decode_output_shape(self, shape: Sequence[int]) -> Sequence[int]:
        if compat.writes_to_a_buffer(self._model):
            return self._model.decode_output_shape(shape)
        ratios = self._vae.upscale_ratio
        ratios = ratios if isinstance(ratios, tuple) else (*[1] * (len(shape) - 4), ratios, ratios)
        sides = (ratio(n) if callable(ratio) else ratio * n for ratio, n in zip(ratios, shape[2:], strict=False))
        return shape[0], self._vae.output_channels, *sides

    def decode(self, latent: Tensor, output_buffer: Tensor | None = None, **options: Any) -> Any:
        if output_buffer is None:  # a tile
            return self._model.decode(latent, **options)
        try:
            with Transfer(output_buffer, self._vae.process_output) as region:
                if compat.writes_to_a_buffer(self._model):
                    self._model.decode(latent, output_buffer=region, **options)
                else:
                    region.copy_(self._model.decode(latent, **options))
        except Exception:
            output_buffer.untyped_storage().resize_(0)  # ComfyUI may hold it while it tries again in tiles
            raise
        self._finished = output_buffer
        return output_buffer

    def process_output(self, pictures: Tensor) -> Tensor:
        """The VAE's, for what has not been through it yet."""
        finished, self._finished = self._finished, None
        if finished is not None and pictures.is_set_to(finished):
            return pictures
        return self._vae.process_output(pictures)
