"""Deferred operators give what torch gives, whatever a network does with views and in-place operators."""

import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from comfyui_octavo.errors import collect_warnings
from comfyui_octavo.fusion.pixels import registry
from comfyui_octavo.fusion.pixels.deferred import Work, is_pending
from comfyui_octavo.fusion.pixels.fuser import ConvFuser
from comfyui_octavo.fusion.pixels.mode import Deferring
from comfyui_octavo.runtime import conv
from support import DEVICE, snr

CHANNELS = 8


@pytest.fixture(autouse=True)
def _as_in_comfyui():
    with torch.inference_mode(), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


def randn(*shape):
    return torch.randn(shape).to(DEVICE)


def rms(x):
    return x / torch.sqrt(torch.mean(x**2, dim=1, keepdim=True) + 0.1)


def rms_of_changed(x):
    root = torch.sqrt(torch.mean(x**2, dim=1, keepdim=True) + 0.1)
    return x.mul_(1.5) / root


def operators():
    """Each takes two videos of the same height and width, and gives a third."""
    weight, bias, vector = randn(CHANNELS, CHANNELS, 1, 3, 3) / 8, randn(CHANNELS), randn(2, CHANNELS, 1, 1, 1)

    def convolve(x, padding=0, stride=1):
        return F.conv3d(x, weight, bias, (1, stride, stride), (0, padding, padding))

    def alike(x, y):
        frames = min(x.shape[2], y.shape[2])
        return x[:, :, :frames], y[:, :, -frames:]

    return {
        "convolve": lambda x, y: convolve(x, 1),
        "one tap": lambda x, y: F.conv3d(x, weight[..., :1, :1] * 3, bias),
        "buffer": lambda x, y: x.new_empty(y.shape).copy_(y),
        "reflect": lambda x, y: convolve(F.pad(x, (1, 1, 1, 1, 0, 0), mode="reflect")),
        "replicate": lambda x, y: convolve(F.pad(x, (2, 0, 1, 1, 1, 1), mode="replicate"))[:, :, :5],
        "zeros": lambda x, y: convolve(F.pad(x, (0, 2, 1, 1))),
        "upsample": lambda x, y: convolve(F.interpolate(x, scale_factor=(1.0, 2.0, 2.0)), 1, 2),
        "group norm": lambda x, y: F.group_norm(x, 2, bias, bias),
        "normalize": lambda x, y: F.normalize(x, dim=1) * 3.0,
        "normalize rows": lambda x, y: F.normalize(x, dim=3),
        "rms": lambda x, y: rms(x),
        "rms of another": lambda x, y: x / torch.sqrt(torch.mean(x.flip(3) ** 2, dim=1, keepdim=True) + 0.1),
        "rms of changed": lambda x, y: rms_of_changed(x),
        "silu": lambda x, y: F.silu(x),
        "silu_": lambda x, y: F.silu(x, inplace=True),
        "times": lambda x, y: vector * x,
        "times_": lambda x, y: x.mul_(vector[0]),
        "plus": lambda x, y: x + vector + 0,
        "plus_": lambda x, y: x.add_(vector),
        "residual": lambda x, y: torch.add(*alike(x, y)),
        "residual_": lambda x, y: torch.Tensor.add_(*alike(x, y.clone())),
        "scaled residual": lambda x, y: torch.add(*alike(x, y), alpha=0.5),
        "last": lambda x, y: x[:, :, -2:, :, :],
        "chunk": lambda x, y: x.chunk(2, dim=2)[0],
        "split": lambda x, y: torch.split(x, [1, x.shape[2] - 1], dim=2)[0].repeat(1, 1, 2, 1, 1),
        "cat": lambda x, y: torch.cat([x[:, :, :3], y[:, :, :0], y[:, :, -2:]], 2),
        "clone": lambda x, y: x.clone(),
        "dropout": lambda x, y: F.dropout(x, 0.5, training=False).to(y.device),
        "other view": lambda x, y: x.transpose(3, 4).transpose(3, 4),
        "tanh_": lambda x, y: x.tanh_(),
        "row_": lambda x, y: x.__setitem__((..., 0), 0.25) or x,
        "out": lambda x, y: torch.sin(x.flip(4), out=x),
        "vector_": lambda x, y: [vector.neg_(), bias.neg_(), x][-1],
        "stack": lambda x, y: torch.stack(alike(x * 1.0, y + 0), 3).flatten(2, 3)[:, :, :4],
    }


def run_program(seed):
    torch.manual_seed(seed)
    chance, table = random.Random(seed), operators()
    alive = [table["convolve"](randn(2, CHANNELS, 4, 3, 4), None), randn(2, CHANNELS, 3, 3, 4)]
    for name in chance.choices(sorted(table), k=14):
        alive.append(table[name](chance.choice(alive[-3:]), chance.choice(alive)))
        if len(alive) > 4:
            del alive[chance.randrange(4)]
    return [x.flatten().clone() for x in alive]


def test_random_programs_of_views_and_writes():
    passes = 0
    for seed in range(150):
        work = Work(DEVICE)
        with Deferring(work):
            results = run_program(seed)
        passes += work.counts["pixel passes"]
        assert snr(torch.cat(results), torch.cat(run_program(seed))) > 80, seed
    assert passes > 1000


def test_all_between_two_convolutions_is_one_pass():
    x, weight, vector, work = randn(2, 8, 5, 6), randn(8, 8, 3, 3), randn(2, 8, 1, 1), Work(DEVICE)

    def network():
        y = F.group_norm(F.conv2d(x, weight, vector[0].flatten()) + vector, 4, vector[1].flatten())
        y = F.interpolate(F.silu(y * (1 + vector) + vector), scale_factor=2.0)
        return F.conv2d(F.pad(y, (1, 1, 1, 1), mode="reflect"), weight)

    with Deferring(work):
        result = network()
    assert work.counts == {"float convolutions": 2, "pixel passes": 1} and not work.left_to_torch
    assert snr(result.value(), network()) > 90


@pytest.mark.parametrize(("padding", "passes"), [(1, 0), (0, 1)])
def test_a_convolution_that_can_reads_the_picture_before_its_upsampling(padding, passes):
    x, weight, work = randn(2, 8, 5, 6), randn(4, 8, 3, 3), Work(DEVICE)

    def network():
        return F.conv2d(F.interpolate(x, scale_factor=2.0), weight, padding=padding)

    with Deferring(work):
        result = network()
    assert work.counts["pixel passes"] == passes and snr(result.value(), network()) > 90


def test_a_cache_of_frames_does_not_hold_the_rest():
    weight, work = randn(8, 8, 1, 1, 1), Work(DEVICE)
    with Deferring(work):
        x = F.silu(F.conv3d(randn(1, 8, 16, 4, 4), weight))
        cache, x = x[:, :, -2:], F.conv3d(x, weight)
        F.conv3d(x, weight)
    assert is_pending(cache)
    assert cache.slots[0].frame.buffer.tensor.untyped_storage().nbytes() == 2 * 8 * 4 * 4 * 4


def test_copies_that_change_a_shape_stay_in_channels_last():
    x = conv.channels_last(randn(1, 16, 2, 3, 4))

    def network():
        spread = x.reshape(1, 2, 2, 2, 2, 2, 3, 4).permute(0, 1, 5, 2, 6, 3, 7, 4).reshape(1, 2, 4, 6, 8)
        return spread, x.repeat(1, 2, 1, 1, 1), torch.stack((x, -x), 3).reshape(1, 16, 4, 3, 4)

    with Deferring(Work(DEVICE)):
        results = network()
    assert all(torch.equal(*pair) and pair[0].stride(1) == 1 for pair in zip(results, network(), strict=True))


class Network(nn.Module):
    def __init__(self, between=lambda x: x):
        super().__init__()
        self.first, self.second, self.between = (
            nn.Conv2d(32, 32, 3, padding=1),
            nn.Conv2d(32, 32, 3, padding=1),
            between,
        )
        self.to(DEVICE)

    def forward(self, x):
        return self.second(self.between(F.silu(self.first(x))))


def fused(network, x, **options):
    fuser = ConvFuser()
    with collect_warnings() as warnings:
        result = fuser.call(network, network.forward, (x,), {}, **options)
    return result, fuser.latest, warnings


def test_a_wrong_rule_is_caught_by_the_check(monkeypatch):
    silu = registry.RULES[F.silu]
    monkeypatch.setitem(registry.RULES, F.silu, silu._replace(function=lambda *a, **k: silu.function(*a, **k) * 1.1))
    network, x = Network(), randn(1, 32, 12, 9)
    result, outcome, warnings = fused(network, x)
    assert torch.equal(result, network(x)) and "differs from ComfyUI's" in outcome and len(warnings) == 1


@pytest.mark.parametrize(
    "between",
    [
        lambda x: x.view(1, -1).view(x.shape),
        lambda x: [x.transpose_(2, 3), x.transpose(2, 3)][1],
        lambda x: setattr(x, "data", x * (1.5 if x.shape[2] > 8 else 1)) or x,  # where the check cannot see it
    ],
)
def test_a_network_that_depends_on_the_layout_runs_as_written(between):
    network, x = Network(between), randn(1, 32, 12, 9)
    result, outcome, warnings = fused(network, x)
    assert torch.equal(result, network(x)) and "failed" in outcome and len(warnings) == 1


def test_a_network_that_insists_on_channels_first_is_fused_only_for_int8():
    network, x = Network(torch.Tensor.contiguous), randn(1, 32, 12, 9)
    result, outcome, warnings = fused(network, x)
    assert torch.equal(result, network(x)) and "channels first" in outcome and not warnings
    assert fused(network, x, int8=lambda module, weight: conv.quantize_filter(weight))[1]["int8 convolutions"] == 2


def test_running_out_of_memory_passes_through_and_is_not_held_against_it():
    def between(x):
        if x.shape[2] > 20:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return x

    network, fuser = Network(between), ConvFuser()
    with pytest.raises(torch.OutOfMemoryError):
        fuser.call(network, network.forward, (randn(1, 32, 30, 9),), {})
    fuser.call(network, network.forward, (randn(1, 32, 12, 9),), {})
    assert fuser.latest["float convolutions"] == 2


def test_the_check_takes_no_random_numbers():
    network, x = Network(lambda x: x + torch.randn(32, 1, 1, device=DEVICE)), randn(1, 32, 12, 9)
    torch.manual_seed(3)
    result, outcome, _ = fused(network, x)
    torch.manual_seed(3)
    assert snr(result, network(x)) > 90 and outcome["float convolutions"] == 2


def test_a_tensor_that_a_hook_kept_has_its_values():
    kept = []
    network, x = Network(lambda x: kept.append(x) or x), randn(1, 32, 12, 9)
    fused(network, x)
    assert snr(kept[-1].clone(), F.silu(network.first(x))) > 90


@pytest.mark.parametrize("is_called", [True, False])
def test_int8_is_asked_about_each_convolution_by_its_module(is_called):
    network, x, asked = Network(), randn(1, 32, 12, 9), []
    if not is_called:  # as newer ComfyUI runs a convolution in strips
        network.second.__class__ = type("Uncalled", (nn.Conv2d,), {"__call__": nn.Conv2d.forward})

    def int8(module, weight):
        asked.append(module)
        return conv.quantize_filter(weight) if module is network.second else None

    result, outcome, _ = fused(network, x, int8=int8)
    assert asked == [network.first, network.second] and outcome["int8 convolutions"] == 1
    assert 30 < snr(result, network(x)) < 60
    assert not any(module._forward_pre_hooks or module._forward_hooks for module in network.modules())
