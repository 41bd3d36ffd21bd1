"""Two batches of images side by side, with their difference, PSNR and SSIM."""

import math
from statistics import fmean

import torch
import torch.nn.functional as F
from torch import Tensor

from ..errors import OctavoError
from ..host.ui.progress import tracked
from ..units import decibels
from .drawing import FAINT, Sheet

_ALIKE = 30  # dB
_SMALLEST_PANEL = 320  # smaller images are enlarged by a whole factor, so that the captions fit


def ssim(a: Tensor, b: Tensor) -> float:
    """Mean structural similarity of [H, W, C] images: an 11-pixel Gaussian window, each channel apart."""
    a, b = a.double(), b.double()
    moments = torch.stack((a, b, a * a + b * b, a * b))
    for axis in (1, 2):
        size = min(11, moments.shape[axis])
        window = torch.softmax(-((torch.arange(size) - (size - 1) / 2).double() ** 2) / (2 * 1.5**2), 0)
        length = moments.shape[axis] - size + 1
        blurred = torch.zeros_like(moments.narrow(axis, 0, length))
        for offset, share in enumerate(window.tolist()):
            blurred.add_(moments.narrow(axis, offset, length), alpha=share)
        moments = blurred
    mean_a, mean_b, squares, product = moments
    means, cross = mean_a**2 + mean_b**2, mean_a * mean_b
    luminance = (2 * cross + 0.01**2) / (means + 0.01**2)
    structure = (2 * (product - cross) + 0.03**2) / (squares - means + 0.03**2)
    return float((luminance * structure).mean())


def _figures(error: float, similarity: float) -> str:
    if not error:
        return "Identical (PSNR inf, SSIM 1.0000)"
    words = "Hard to tell apart" if decibels(error) >= _ALIKE else "Details differ, so judge by eye"
    return f"{words} (PSNR {decibels(error):.2f} dB, SSIM {similarity:.4f})"


def _sheet(panels: dict[str, Tensor], caption: str) -> Tensor:
    height, width, _ = next(iter(panels.values())).shape
    zoom = math.ceil(_SMALLEST_PANEL / max(height, width))
    height, width = height * zoom, width * zoom
    column = max(width, _SMALLEST_PANEL)
    size = max(18, column // 28)
    gap, band = size // 2 + 2, 2 * size
    sheet = Sheet(len(panels) * (column + gap) + gap, height + 2 * band + size // 2)
    centres = [gap + index * (column + gap) + column // 2 for index in range(len(panels))]
    for centre, title in zip(centres, panels, strict=True):
        sheet.text(centre, band / 2, title, size, FAINT, "m")
    sheet.text(sheet.image.width / 2, band + height + (band + size // 2) / 2, caption, size * 5 // 4, align="m")
    picture = sheet.tensor()
    for centre, panel in zip(centres, panels.values(), strict=True):
        colours = panel[..., :3] if panel.shape[2] >= 3 else panel[..., :1]
        left = centre - width // 2
        enlarged = F.interpolate(colours.movedim(2, 0)[None], scale_factor=zoom)[0].movedim(0, 2)
        picture[band : band + height, left : left + width] = enlarged.clamp(0, 1)
    return picture


def _check(reference: Tensor, image: Tensor) -> None:
    for name, batch in (("reference", reference), ("image", image)):
        if batch.ndim != 4 or not batch.numel():
            raise OctavoError(f"{name} has shape {list(batch.shape)}. Connect a batch of at least one image.")
        if not all(bool(frame.isfinite().all()) for frame in batch):
            raise OctavoError(f"{name} holds values that are not finite. Check the model and VAE that made it.")
    if reference.shape[1:] != image.shape[1:]:
        sizes = [f"{batch.shape[2]}x{batch.shape[1]} with {batch.shape[3]} channels" for batch in (reference, image)]
        raise OctavoError(f"reference is {sizes[0]}, but image is {sizes[1]}. Make them the same size.")
    if len(reference) not in (1, len(image)):
        raise OctavoError(
            f"reference has {len(reference)} images, but image has {len(image)}. Give as many, or one reference."
        )


def compare(reference: Tensor, image: Tensor, amplify: float) -> tuple[Tensor, str]:
    """One sheet for each image, and the figures as text. Values run from 0 to 1."""
    _check(reference, image)
    sheets, errors, similarities = torch.empty(0), [], []
    for index in tracked(range(len(image))):
        a, b = reference[index % len(reference)].cpu().float(), image[index].cpu().float()
        errors.append(float((a - b).square().mean()))
        similarities.append(ssim(a, b))
        panels = {"reference": a, "image": b, f"difference x {amplify:g}": (a - b).abs() * amplify}
        sheet = _sheet(panels, _figures(errors[-1], similarities[-1]))
        if not index:
            sheets = sheet.new_empty(len(image), *sheet.shape)
        sheets[index] = sheet
    text = _figures(fmean(errors), fmean(similarities))
    if len(image) > 1:
        each = (f"{n:>3}: {_figures(*pair)}" for n, pair in enumerate(zip(errors, similarities, strict=True), 1))
        text = "\n".join([f"{text} over {len(image)} images", *each])
    return sheets, text
