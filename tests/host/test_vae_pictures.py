"""Decoded pictures on their way to RAM."""

import pytest
import torch

from support import DEVICE, comfy  # noqa: F401  # isort: skip  (starts ComfyUI)

from comfyui_octavo.host.vae import pictures
from comfyui_octavo.host.vae.pictures import Transfer, Unforeseen


@pytest.fixture(autouse=True)
def _small_stages(monkeypatch):
    monkeypatch.setattr(pictures, "STAGE_BYTES", 1024)


def finish(values):
    return values.add_(1).div_(2).clamp_(0, 1)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("shape", [(2, 3, 7, 5, 9), (1, 3, 7, 37, 41), (1, 3, 7, 2, 700)])
def test_frames_arrive_as_comfyui_would_compute_them(shape, dtype):
    frames = torch.randn(shape).bfloat16()
    source = frames.to(DEVICE, memory_format=torch.channels_last_3d, copy=True)
    result = torch.full(shape, torch.nan, dtype=dtype)
    with Transfer(result, finish) as region:
        for part in (slice(0, 1), slice(1, 1), slice(1, 5), slice(5, None)):
            region[:, :, part].copy_(source[:, :, part])
            source[:, :, part] = 9  # the model may use its tensor again at once
    assert torch.equal(result, finish(frames.to(dtype)))


def test_a_later_write_wins():
    result = torch.empty(4, 100)
    with Transfer(result, lambda _: None) as region:
        for value in range(50):
            region[1:3] = torch.full((2, 100), float(value), device=DEVICE)
    assert (result[1:3] == 49).all()


@pytest.mark.parametrize(
    "use",
    [
        lambda region: region[:1].mul_(2),
        lambda region: torch.ones(2, 3) + region,
        lambda region: region[[0, 1]],
        lambda region: region.copy_(torch.ones(3, 2)),
    ],
)
def test_any_other_use_is_refused(use):
    with pytest.raises(Unforeseen), Transfer(torch.empty(2, 3), finish) as region:
        use(region)
