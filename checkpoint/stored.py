"""A layer's weight as a file holds it: described from the header, and read on demand."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from ..errors import OctavoError, quoted
from ..kernels.encoding import decode, rotate
from ..quant.formats import Format, Weight
from .layer_metadata import METADATA_PART, RawMetadata, metadata_tensor
from .reader import CPU, DAMAGED, TensorFile

# The lowest bit pattern that is not a finite number, without its sign bit.
_NOT_FINITE = {torch.float8_e4m3fn: 0x7F, torch.float8_e5m2: 0x7C, torch.float16: 0x7C00, torch.bfloat16: 0x7F80}


def _largest_bits(tensor: Tensor) -> tuple[int, int]:
    """The largest bit pattern, as a signed and as an unsigned integer. Off the CPU the values must be single bytes."""
    if not tensor.is_cpu:
        return int(tensor.view(torch.int8).amax()), int(tensor.view(torch.uint8).amax())
    # In numpy, because torch would start a team of threads for each of the loader's.
    bits = tensor.view(torch.int8 if tensor.dtype.itemsize == 1 else torch.int16).numpy()
    return int(bits.max()), int(bits.view(f"u{bits.itemsize}").max())


def is_finite(tensor: Tensor) -> bool:
    """Without a temporary as large as the values in float."""
    if not tensor.numel() or not tensor.is_floating_point():
        return True
    size, is_plain_ram = tensor.dtype.itemsize, type(tensor) is Tensor and tensor.is_cpu
    if size > 2 or (size == 2 and not is_plain_ram):
        return bool(torch.stack(torch.aminmax(tensor)).isfinite().all())
    signed, unsigned = _largest_bits(tensor)  # the largest positive value, and the largest negative one if any
    if tensor.dtype not in _NOT_FINITE:  # E8M0
        return unsigned < 0xFF
    first, sign = _NOT_FINITE[tensor.dtype], 1 << (8 * size - 1)
    return signed < first and unsigned < (first | sign)


@dataclass(kw_only=True)
class Stored:
    """A float weight, and what every other kind answers to."""

    file: TensorFile
    key: str  # the layer's name in the file
    parts: tuple[str, ...] = ("weight",)  # the tensors that it is made from, by what follows `key`
    shape: tuple[int, ...]
    label: str  # the format, for people
    rounded: bool = False  # whether it is held in eight bits or fewer
    plain: bool = True  # whether `weight` alone is its values
    format: Format | None = None  # how our kernels can run the stored values
    smooth_part: str | None = None
    host_metadata: RawMetadata | None = None  # how ComfyUI can run them, where our kernels cannot
    weight_only: bool = False
    problems: list[str] = field(default_factory=list)  # why stock ComfyUI would not read it correctly

    @property
    def nbytes(self) -> int:
        return sum(self.file.entries[f"{self.key}.{part}"].nbytes for part in self.parts)

    @property
    def padded(self) -> bool:
        return False

    def read(self, part: str, device: torch.device = CPU, dtype: torch.dtype | None = None) -> Tensor:
        """One of its tensors, known to be finite. `dtype` says what its bytes really are."""
        tensor = self.file.read(f"{self.key}.{part}", device)
        tensor = tensor if dtype is None else tensor.view(dtype)
        self._check_finite(part, tensor)
        return tensor

    def share(self, part: str, dtype: torch.dtype | None = None) -> Tensor:
        """As `read`, for a tensor that will be kept as it is: over the file's own pages, if those are mapped."""
        key = f"{self.key}.{part}"
        if key not in self.file.mapped:
            return self.read(part, CPU, dtype)
        tensor = self.file.mapped[key]
        tensor = tensor if dtype is None else tensor.view(dtype)
        if tensor.is_floating_point():
            # Not through the map: dynamic VRAM never touches it, and each page that we did would count against RAM.
            for piece in self.file.pieces(key):
                self._check_finite(part, piece.view(tensor.dtype))
        return tensor

    def _check_finite(self, part: str, tensor: Tensor) -> None:
        if not is_finite(tensor):
            cause = f"has values in {quoted(part)} that are not finite (NaN or infinity)"
            raise self.file.error_for(self.key, cause, DAMAGED)

    def smooth(self, device: torch.device) -> Tensor | None:
        """What the layer's input is multiplied by."""
        if self.smooth_part is None:
            return None
        factors = self.read(self.smooth_part, device).flatten()
        if not bool(factors.all()):
            raise self.file.error_for(self.key, f"has a zero in {quoted(self.smooth_part)}")
        return 1 / factors.float() if self.smooth_part == "hadanorm_sigma" else factors

    def values(self, device: torch.device) -> Tensor:
        """The weight of a plain float layer that does the same."""
        if self.file.entries[f"{self.key}.weight"].dtype == torch.float64:  # which no kernel takes
            return self.read("weight").float().to(device)
        return self.read("weight", device)

    def weight(self, device: torch.device) -> Weight:
        """The stored values, if it has a `format`. The codes may be the file's own pages: do not write to them."""
        raise NotImplementedError

    def for_device(self, weight: Weight, device: torch.device) -> Weight:
        """Its `weight` on the CPU, in the form that runs best on a device."""
        return weight.format.for_device(weight, device)

    def for_host(self) -> dict[str, Tensor]:
        """The native tensors, by what follows the layer's name, if it has a `host_metadata`."""
        raise NotImplementedError


def read_again(stored: Stored | None) -> Tensor | None:
    """A layer's values, or None if its file has gone or changed."""
    try:
        return None if stored is None else stored.values(CPU)
    except OctavoError:
        return None


@dataclass(kw_only=True)
class Foreign(Stored):
    """A format that only ComfyUI can decode, such as NVFP4. Its `shape` is the packed one."""

    unpacked: tuple[int, int] | None = None  # the shape of its values, with any padding, where that is known

    def values(self, device: torch.device) -> Tensor:
        raise self.file.error_for(
            self.key, f"is {quoted(self.label)}, which Octavo cannot decode", "Quantize the float original."
        )

    def for_host(self) -> dict[str, Tensor]:
        tensors = {part: self.share(part) for part in self.parts if part != METADATA_PART}
        return {**tensors, METADATA_PART: metadata_tensor(self.host_metadata or {})}


@dataclass(kw_only=True)
class Scaled(Stored):
    """int8 or fp8 codes times float scales, perhaps rotated and smoothed."""

    code_dtype: torch.dtype
    scale_part: str | None  # None: the scale is 1
    grid: tuple[int, int] = (1, 1)  # the scales' shape
    block: tuple[int, int] | None = None  # the values that share a scale; None if they broadcast
    rotation: int = 0
    rotated_by_matrix: bool = False

    def scale(self, device: torch.device) -> Tensor:
        if self.scale_part is None:
            return torch.ones(1, 1, device=device)
        scale = self.read(self.scale_part).float().reshape(self.grid)
        scale = scale / 127 if self.scale_part == "SCB" else scale
        if not is_finite(scale * 2**16):
            raise self.file.error_for(self.key, "has scales so large that its values are not finite")
        return scale.to(device)

    def _codes(self, shared: bool) -> Tensor:
        codes = self.share("weight", self.code_dtype) if shared else self.read("weight", CPU, self.code_dtype)
        return codes.view(torch.uint8) if codes.dtype == torch.float8_e4m3fn else codes

    def values(self, device: torch.device) -> Tensor:
        codes = self._codes(shared=False).reshape(self.shape[0] if self.shape else 1, -1)
        on_cpu = codes.dtype == torch.float8_e5m2 and device.type != "cuda"  # Apple's GPUs have no float8
        values, scale = decode(codes if on_cpu else codes.to(device)).to(device), self.scale(device)
        if self.block:
            bands = zip(values.split(self.block[0]), scale, strict=True) if self.block[0] > 1 else [(values, scale)]
            for band, scales in bands:
                band *= scales.repeat_interleave(self.block[1], -1)[..., : values.shape[1]]
        else:
            values *= scale
        if self.rotated_by_matrix:
            matrix = self.read("quarot_hadamard", device).float()
            values = values.view(-1, len(matrix)) @ matrix.T
        values = rotate(values, self.rotation).view(codes.shape)
        smooth = self.smooth(device)
        return (values if smooth is None else values.mul_(smooth)).view(self.shape)

    def weight(self, device: torch.device) -> Weight:
        assert self.format is not None, "only a layer with a format has a Weight"
        scale = self.scale(device)
        scale = scale.reshape(()) if self.grid == (1, 1) else scale
        shape = (self.shape[0], self.shape[1])
        return Weight(self.format, self._codes(shared=True).to(device), scale, shape, self.smooth(device))

    def for_host(self) -> dict[str, Tensor]:
        """Of these layers, only e5m2 with one scale is the host's."""
        metadata = self.host_metadata or {}
        return {
            "weight": self._codes(shared=True),
            "weight_scale": self.scale(CPU).reshape(()),
            METADATA_PART: metadata_tensor(metadata),
        }


@dataclass(kw_only=True)
class Native(Stored):
    """A registered format that has no dialects: its `weight` and `weight_scale` are just as the format wrote them."""

    def weight(self, device: torch.device) -> Weight:
        assert self.format is not None, "only a layer with a format has a Weight"
        codes, scale = self.share("weight").to(device), self.read("weight_scale", device)
        return self.format.adopt(codes, scale, (self.shape[0], self.shape[1]))._replace(smooth=self.smooth(device))

    def values(self, device: torch.device) -> Tensor:
        return self.weight(device).dequantize()
