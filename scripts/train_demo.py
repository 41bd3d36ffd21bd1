"""Train the demo's toy diffusion model, and save it in a form that ComfyUI's stock loaders detect.

    python scripts/train_demo.py --seconds 60 --out demo/octavo_demo.safetensors

The file is a very narrow HunyuanImage 2.1, the one family whose patch size, width and depth ComfyUI all reads
from the weights. It works on pixels, so it needs no VAE, and takes its subject from the guidance value, so it
needs no text encoder. `forward` computes what ComfyUI's class computes, in fewer launches and with gradients.
"""

import argparse
import math
import time
from pathlib import Path
from typing import cast

import torch
import torch.nn.functional as F
from demo_pictures import PAINTERS, SIZE, draw
from PIL import Image
from safetensors.torch import save_file
from torch import Tensor

from comfyui_octavo.host.locate import start_comfyui

start_comfyui()

from comfy import latent_formats, model_detection, ops  # noqa: E402
from comfy.ldm.flux.layers import timestep_embedding  # noqa: E402
from comfy.ldm.hunyuan_video.model import HunyuanVideo  # noqa: E402

WIDTH, DEPTH, PATCH = 128, 12, 4
GRID, PIXELS = SIZE // PATCH, 3 * PATCH * PATCH
TEXT_TOKENS, TEXT_WIDTH = 2, 1024  # of the stock LotusConditioning, which stands in for a prompt
QK_GAIN = 1.25
LATENT = latent_formats.HunyuanImage21()
BLOCK_WEIGHTS = ("linear1", "linear2")

Weights = dict[str, Tensor]


def initial_weights(device: torch.device) -> Weights:
    """The blocks' weights are stacked, so that the optimizer steps all blocks at once."""
    weights = {"subjects": 0.5 * torch.randn(len(PAINTERS), WIDTH), "text": torch.randn(WIDTH)}
    for name, shape, gain in (
        ("patches", (WIDTH, PIXELS), 1),
        ("time1", (WIDTH, 256), 1),
        ("time2", (WIDTH, WIDTH), 1),
        ("modulation", (DEPTH * 3 * WIDTH, WIDTH), 0.1),
        ("linear1", (DEPTH, 7 * WIDTH, WIDTH), 1),
        ("linear2", (DEPTH, WIDTH, 5 * WIDTH), 1),
        ("last_modulation", (2 * WIDTH, WIDTH), 0),
        ("last", (2 * PIXELS, WIDTH), 0),
    ):
        weights[name] = torch.randn(shape) * gain / math.sqrt(shape[-1])
        weights[name + "_bias"] = torch.zeros(shape[:-1])
    return {name: weight.to(device).requires_grad_() for name, weight in weights.items()}


def rotations(device: torch.device) -> Tensor:
    """RoPE as complex factors, shaped to multiply (batch, token, q or k, pair). Text sits at the origin."""
    places = torch.cat([torch.zeros(TEXT_TOKENS, 2), torch.cartesian_prod(*[torch.arange(float(GRID))] * 2)])
    angles = (places[:, :, None] * 256 ** -(torch.arange(32) / 32)).reshape(-1, 1, 64)
    return torch.polar(torch.ones_like(angles), angles).to(device)


def forward(weights: Weights, noisy: Tensor, sigma: Tensor, subject: Tensor, rope: Tensor) -> tuple[Tensor, Tensor]:
    """The velocity, and the clean picture for ComfyUI's latent preview."""
    dtype = torch.bfloat16 if noisy.is_cuda else torch.float32
    w = {name: weight.to(dtype) for name, weight in weights.items()}

    def linear(name: str, x: Tensor) -> Tensor:
        return F.linear(x, w[name], w[name + "_bias"])

    def modulated(x: Tensor, shift: Tensor, scale: Tensor) -> Tensor:
        return torch.addcmul(shift, F.layer_norm(x, (WIDTH,), eps=1e-6), 1 + scale)

    when = linear("time2", F.silu(linear("time1", timestep_embedding(sigma, 256).to(dtype))))
    vector = F.silu(when + F.one_hot(subject, len(PAINTERS)).to(dtype) @ w["subjects"])[:, None]
    modulations = linear("modulation", vector).chunk(3 * DEPTH, -1)
    x = linear("patches", F.pixel_unshuffle(noisy, PATCH).flatten(2).mT.to(dtype))
    x = torch.cat([w["text"].expand(len(x), TEXT_TOKENS, WIDTH), x], 1)
    blocks = zip(*(w[name + part].unbind() for name in BLOCK_WEIGHTS for part in ("", "_bias")), strict=True)
    for index, (weight1, bias1, weight2, bias2) in enumerate(blocks):
        shift, scale, gate = modulations[3 * index : 3 * index + 3]
        qk, v, hidden = F.linear(modulated(x, shift, scale), weight1, bias1).split([2 * WIDTH, WIDTH, 4 * WIDTH], -1)
        qk = F.rms_norm(qk.unflatten(-1, (2, WIDTH)), (WIDTH,), eps=1e-6).float().contiguous()
        qk = torch.view_as_real(torch.view_as_complex(qk.unflatten(-1, (-1, 2))) * rope).flatten(-2).to(dtype)
        q, k = qk.unbind(2)
        seen = F.scaled_dot_product_attention(q[:, None], k[:, None], v[:, None], scale=QK_GAIN**2 / WIDTH**0.5)
        both = torch.cat([seen.squeeze(1), F.gelu(hidden, approximate="tanh")], -1)
        x = torch.addcmul(x, F.linear(both, weight2, bias2), gate)
    x = linear("last", modulated(x[:, TEXT_TOKENS:], *linear("last_modulation", vector).chunk(2, -1)))
    velocity, clean = F.pixel_shuffle(x.mT.unflatten(2, (GRID, GRID)).float(), PATCH).chunk(2, 1)
    return velocity, clean


def orthogonalized(update: Tensor) -> Tensor:
    """Muon's Newton-Schulz iteration on a stack of matrices. torch.optim.Muon takes one matrix at a time."""
    if update.shape[1] > update.shape[2]:
        return orthogonalized(update.mT).mT
    x = update / (update.norm(dim=(1, 2), keepdim=True) + 1e-12)
    for _ in range(5):
        gram = x @ x.mT
        x = 3.4445 * x + (2.0315 * gram @ gram - 4.775 * gram) @ x
    return x


def train(seconds: float, batch: int, device: torch.device) -> Weights:
    """Flow matching for this long, with Muon in the blocks and Adam elsewhere. Returns the averaged weights."""
    start = time.monotonic()
    pictures = torch.cat([draw(s, 2 * batch, device) for _ in range(batch // 4 + 1) for s in range(len(PAINTERS))])
    subjects = torch.arange(len(pictures), device=device) // (2 * batch) % len(PAINTERS)
    weights, rope = initial_weights(device), rotations(device)
    average = {name: weight.detach().clone() for name, weight in weights.items()}
    momenta = {name: torch.zeros_like(weights[name]) for name in BLOCK_WEIGHTS}
    others = [weight for name, weight in weights.items() if name not in momenta]
    adam = torch.optim.Adam(others, betas=(0.9, 0.97), fused=device.type == "cuda")
    step = 0
    while (done := (time.monotonic() - start) / seconds) < 1:
        step += 1
        rate = min(step / 40, 1, (1 - done) / 0.7)
        chosen = torch.randint(len(pictures), (batch,), device=device)
        clean = pictures[chosen] * LATENT.scale_factor
        noise, sigma = torch.randn_like(clean), torch.sigmoid(1.0 + 1.5 * torch.randn(batch, device=device))
        noisy = torch.lerp(clean, noise, sigma.view(-1, 1, 1, 1))
        velocity, preview = forward(weights, noisy, sigma, subjects[chosen], rope)
        loss = F.mse_loss(velocity, noise - clean)
        (loss + 0.1 * F.mse_loss(preview, clean)).backward()
        torch.nn.utils.clip_grad_norm_(weights.values(), 1.0)
        adam.param_groups[0]["lr"] = 3e-3 * rate
        adam.step()
        with torch.no_grad():
            for name, momentum in momenta.items():
                weight, gradient = weights[name], cast(Tensor, weights[name].grad)
                update = orthogonalized(gradient.lerp(momentum.lerp_(gradient, 0.05), 0.95))
                weight.mul_(1 - 2e-4 * rate).sub_(
                    update, alpha=0.015 * rate * max(1, weight.shape[1] / weight.shape[2]) ** 0.5
                )
            for name, weight in weights.items():
                average[name].lerp_(weight, max(0.02, 1 / step))
                weight.grad = None
        if step % 250 == 1:
            print(f"step {step}, {done:.0%}: loss {loss.item():.4f}", flush=True)
    print(f"{step} steps of {batch} pictures")
    return average


def subject_layers(subjects: Tensor) -> Weights:
    """A guidance embedder that turns the values 1, 2, ... into these vectors.

    ComfyUI multiplies the value by 1000 in the model's dtype, so each has a float32 and a bfloat16 embedding.
    """
    values, loud = torch.arange(1.0, len(subjects) + 1), 16  # SiLU passes 0 and `loud` unchanged
    seen = torch.cat([timestep_embedding(values.to(dtype), 256).float() for dtype in (torch.float32, torch.bfloat16)])
    first = (torch.linalg.pinv(seen, rtol=0.01) @ (loud * torch.eye(len(subjects), WIDTH).repeat(2, 1))).T
    second = F.pad(subjects.T / loud, (0, WIDTH - len(subjects)))
    return {"guidance_in.in_layer.weight": first, "guidance_in.out_layer.weight": second}


def widened(last: Tensor) -> Tensor:
    """The output layer for all 64 channels of the family's latent, without which latent previews crash.

    The first three are the picture. The model never reads the rest, and steers them to what previews as it.
    """
    velocity, clean = last.reshape(2, 3, -1)
    spare = torch.linalg.pinv(torch.tensor(LATENT.latent_rgb_factors)[3:]).T / LATENT.scale_factor
    return torch.cat([velocity, -spare @ clean]).reshape(-1, *last.shape[1:])


def state_dict(weights: Weights) -> Weights:
    """The weights under ComfyUI's names. The text refiner, which the family must have, is all zeros."""
    w = {name: weight.cpu() for name, weight in weights.items()}
    patches = w["patches"].view(WIDTH, 3, PATCH, PATCH)
    state = {
        "img_in.proj.weight": F.pad(patches, (0, 0, 0, 0, 0, LATENT.latent_channels - 3)),
        "img_in.proj.bias": w["patches_bias"],
        "txt_in.input_embedder.weight": torch.zeros(WIDTH, TEXT_WIDTH),
        "txt_in.input_embedder.bias": w["text"],
        "txt_in.individual_token_refiner.blocks.0.norm1.weight": torch.zeros(WIDTH),
        **subject_layers(w["subjects"]),
    }
    for theirs, ours in (("weight", ""), ("bias", "_bias")):
        state[f"time_in.in_layer.{theirs}"] = w["time1" + ours]
        state[f"time_in.out_layer.{theirs}"] = w["time2" + ours]
        state[f"final_layer.adaLN_modulation.1.{theirs}"] = w["last_modulation" + ours]
        state[f"final_layer.linear.{theirs}"] = widened(w["last" + ours])
        for index, modulation in enumerate(w["modulation" + ours].chunk(DEPTH)):
            state[f"single_blocks.{index}.modulation.lin.{theirs}"] = modulation
            state |= {f"single_blocks.{index}.{name}.{theirs}": w[name + ours][index] for name in BLOCK_WEIGHTS}
    config = model_detection.detect_unet_config(state, "")
    for name, blank in HunyuanVideo(**config, device="meta", operations=ops.disable_weight_init).state_dict().items():
        state.setdefault(name, torch.full(blank.shape, QK_GAIN if "_norm." in name else 0.0))
    return {name: tensor.to(torch.bfloat16).contiguous() for name, tensor in state.items()}


@torch.no_grad()
def samples(weights: Weights, each: int, device: torch.device) -> Image.Image:
    """A row of pictures for each subject, by 20 Euler steps."""
    subject, rope = torch.arange(len(PAINTERS), device=device).repeat_interleave(each), rotations(device)
    x, even = torch.randn(len(subject), 3, SIZE, SIZE, device=device), torch.linspace(1, 0, 21, device=device)
    sigmas = 3 * even / (1 + 2 * even)
    for sigma, change in zip(sigmas[:-1], sigmas.diff(), strict=True):
        x += change * forward(weights, x, sigma.expand(len(x)), subject, rope)[0]
    grid = x.view(-1, each, 3, SIZE, SIZE).permute(0, 3, 1, 4, 2).reshape(-1, each * SIZE, 3)
    return Image.fromarray(((grid / LATENT.scale_factor + 1) * 127.5).clamp(0, 255).byte().cpu().numpy())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seconds", type=float, default=60, help="how long to train (default: 60, for a GPU)")
    parser.add_argument("--batch", type=int, default=160, help="pictures a step (default: 160)")
    parser.add_argument("--out", type=Path, required=True, help="the model file; samples go beside it, as a PNG")
    args = parser.parse_args()
    args.out.parent.mkdir(parents=True, exist_ok=True)
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    torch.manual_seed(0)
    torch.set_float32_matmul_precision("high")
    torch.backends.cuda.enable_cudnn_sdp(False)  # FlashAttention takes our strided q, k and v as they are
    weights = train(args.seconds, args.batch, device)
    save_file(state_dict(weights), args.out)
    samples(weights, min(args.batch, 12), device).save(args.out.with_suffix(".png"))


if __name__ == "__main__":
    main()
