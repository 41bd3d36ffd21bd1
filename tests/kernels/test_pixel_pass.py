"""The pixel pass and a group norm's statistics, against torch's own operators in float64."""

import pytest
import torch
import torch.nn.functional as F

from comfyui_octavo.kernels.conv.operands import (
    NO_BORDER,
    ROTATION,
    Border,
    PixelOps,
    empty_int8_pixels,
    empty_pixels,
    passed_shape,
    rotation_signs,
)
from comfyui_octavo.kernels.reference import conv_torch
from support import DEVICE, snr
from support.kernels import DTYPES, gpu, randn, triton_ops

pytestmark = pytest.mark.filterwarnings("ignore:overflow encountered in exp2")  # the interpreter's, in SiLU
both_ops = pytest.mark.parametrize("ops", [triton_ops, conv_torch], ids=["triton", "torch"])
LEAST_SNR = {torch.float32: 110, torch.float16: 66, torch.bfloat16: 48}


def picture(*shape, dtype=torch.float32):
    """Channels last, with channels of uneven size and a mean."""
    x = randn(shape[0], *shape[2:], shape[1]) + 0.5
    x[..., ::29] *= 20
    return x.to(dtype).movedim(-1, 1)


def blank(shape, dtype=torch.float32):
    return empty_pixels(shape, dtype, DEVICE).fill_(torch.nan)


def exact(x, work, border=NO_BORDER):
    def vector(values, absent):
        return absent if values is None else values.double().reshape(-1, x.shape[1], 1, 1, 1)

    y = x.double() + vector(work.bias, 0) + (0 if work.residual is None else work.residual.double())
    if work.norm == "group":
        y = F.group_norm(y.contiguous(), work.groups, eps=work.eps)
    elif work.norm == "l2":
        y = F.normalize(y, dim=1, eps=work.eps)
    elif work.norm:
        y = getattr(F, f"{work.norm}_norm")(y.movedim(1, -1), y.shape[1:2], eps=work.eps).movedim(-1, 1)
    y = y * work.factor * vector(work.gain, 1) + vector(work.offset, 0)
    y = y * (1 + vector(work.scale, 0)) + vector(work.shift, 0)
    y = F.interpolate(F.silu(y) if work.silu else y, scale_factor=work.upsample)
    return F.pad(y, (*border[:4], 0, 0), "constant" if border.mode == "zeros" else border.mode)


def everything(x, norm, **more):
    batch, channels = x.shape[:2]
    gain, offset = (randn(channels, 1, 1, dtype=x.dtype) for _ in range(2))
    bias, scale, shift = randn(batch, 3, channels, dtype=x.dtype).unbind(1)
    residual = picture(*x.shape, dtype=x.dtype)
    return PixelOps(bias, residual, norm, 0.25, 32, 1.5, gain, offset, scale, shift, True, **more)


def unrotated(pixels):
    values = (pixels.codes.double() * pixels.scale).movedim(1, -1)
    rotation = rotation_signs(DEVICE, torch.float64) / ROTATION**0.5
    return (values.reshape(-1, ROTATION) @ rotation.T).view(values.shape).movedim(-1, 1)


@both_ops
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("norm", "channels"), [("group", 320), ("l2", 96), ("rms", 3), ("layer", 224), (None, 20)])
def test_every_operation(ops, dtype, norm, channels):
    x = picture(2, channels, 2, 3, 5, dtype=dtype)
    work, out = everything(x, norm), blank(x.shape, dtype)
    ops.pixel_pass(x, work, out, NO_BORDER)
    assert snr(out, exact(x, work)) > LEAST_SNR[dtype]


@pytest.mark.parametrize("name", ["bias", "residual", "factor", "gain", "offset", "scale", "shift", "silu"])
def test_each_operation_alone(name):
    x, out = picture(2, 32, 1, 2, 3), blank((2, 32, 1, 2, 3))
    work = PixelOps(**{name: getattr(everything(x, None), name)})
    triton_ops.pixel_pass(x, work, out, NO_BORDER)
    assert snr(out, exact(x, work)) > 110


@both_ops
@pytest.mark.parametrize("upsample", [(1, 1, 1), (2, 3, 2)])
@pytest.mark.parametrize("mode", ["zeros", "replicate", "reflect"])
def test_a_border_and_upsampling_into_later_frames_of_a_buffer(ops, mode, upsample):
    x, border = picture(2, 32, 3, 4, 7)[:, :, 1:], Border(1, 2, 3, 0, mode)
    work = everything(x, "rms", upsample=upsample)
    truth = exact(x, work, border)
    buffer = blank((2, 32, truth.shape[2] + 2, *truth.shape[3:]))
    ops.pixel_pass(x, work, buffer[:, :, 2:], border)
    assert snr(buffer[:, :, 2:], truth) > 110
    assert buffer[:, :, :2].isnan().all()


@both_ops
@pytest.mark.parametrize(
    ("channels", "mode"), [(96, "zeros"), (128, "reflect"), (320, "replicate"), (960, "zeros"), (2560, "zeros")]
)
def test_int8_is_as_fine_for_a_dim_pixel_as_for_a_bright_one(ops, channels, mode):
    x, border, work = picture(2, channels, 1, 2, 3), Border(1, 1, 1, 1, mode), PixelOps(upsample=(1, 1, 2))
    x *= torch.logspace(-6, 6, 3, device=DEVICE)  # beyond float16 at both ends
    out = empty_int8_pixels(passed_shape(x.shape, work, border), DEVICE)
    ops.pixel_pass(x, work, out, border)
    truth = exact(x, work, border)
    assert ((unrotated(out) - truth).norm(dim=1) <= 0.016 * truth.norm(dim=1)).all()
    assert torch.equal(out.codes.abs().amax(1) == 127, truth.any(1))


@both_ops
def test_a_nan_reaches_its_own_pixels_scale(ops):
    x, out = picture(1, 96, 1, 2, 3), empty_int8_pixels((1, 96, 1, 2, 3), DEVICE)
    x[0, 40, 0, 1, 1] = torch.nan
    ops.pixel_pass(x, PixelOps(), out, NO_BORDER)
    assert out.scale.isnan().flatten().tolist() == [False] * 4 + [True, False]


@pytest.mark.parametrize("norm", ["group", "rms"])
@pytest.mark.parametrize(
    "arranged",
    [
        lambda x: x.contiguous(),
        lambda x: torch.cat([x, x], 1).contiguous(memory_format=torch.channels_last_3d)[:, 32:],
        lambda x: F.pad(x, (0, 0, 0, 0, 0, 0, 1, 2)).contiguous(memory_format=torch.channels_last_3d)[:, 1:-2],
        lambda x: F.pad(x, (0, 0, 1, 0)).contiguous(memory_format=torch.channels_last_3d)[:, :, :, 1:],
        lambda x: F.pad(x, (1, 0)).contiguous(memory_format=torch.channels_last_3d)[..., 1:],
    ],
    ids=["channels first", "some channels", "unaligned channels", "some rows", "some columns"],
)
def test_any_strides_and_in_place(norm, arranged):
    x = picture(2, 32, 2, 3, 5)
    work = everything(x, norm)
    truth = exact(x, work)
    x, residual = arranged(x), arranged(work.residual)
    triton_ops.pixel_pass(x, work._replace(residual=residual), x, NO_BORDER)
    assert snr(x, truth) > 110


@both_ops
@pytest.mark.parametrize("sides", [(1, 1, 1), (1, 5, 1), (3, 1, 1), (1, 23, 29)])
def test_group_statistics_survive_a_large_mean_in_float16(ops, sides):
    x = (randn(2, *sides, 96) * 64 + 30000).half().movedim(-1, 1)
    work = PixelOps(norm="group", groups=8, eps=1e-6)
    out = blank(x.shape)
    ops.pixel_pass(x, work, out, NO_BORDER)
    assert snr(out, exact(x, work)) > 70


@gpu
def test_group_statistics_of_a_large_picture_are_the_same_each_time():
    x, work = picture(1, 128, 1, 500, 700, dtype=torch.bfloat16), PixelOps(norm="group", groups=32, eps=1e-6)
    first, second = blank(x.shape), blank(x.shape)
    for out in (first, second):
        triton_ops.pixel_pass(x, work, out, NO_BORDER)
    assert torch.equal(first, second) and snr(first, exact(x, work)) > 100


@gpu
def test_a_picture_of_more_than_two_billion_values():
    frame = picture(1, 128, 1, 256, 256, dtype=torch.bfloat16)
    x, work = frame.expand(-1, -1, 258, -1, -1), PixelOps(norm="group", groups=32, silu=True)
    x = empty_pixels(x.shape, x.dtype, DEVICE).copy_(x)
    triton_ops.pixel_pass(x, work, x, NO_BORDER)
    assert snr(x[:, :, -1:], exact(frame, work)) > 48
