"""Accelerate VAE on two published VAEs and real photographs: the PSNR from a float32 decode of the same latent.

    python benchmarks/accuracy/trained_vaes.py --photos astronaut.png coffee.png

It needs `pip install scikit-image`, and downloads 670 MB from Hugging Face. On a CPU a photograph takes some minutes.
"""

import argparse
from collections.abc import Iterator
from importlib.resources import files
from typing import Any

import numpy as np
import torch
from huggingface_hub import hf_hub_download
from PIL import Image, ImageOps
from safetensors.torch import load_file
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from comfyui_octavo.host.locate import start_comfyui

start_comfyui()

import comfy.sd  # noqa: E402

from comfyui_octavo.host.vae.accelerated import accelerate_vae, status  # noqa: E402
from comfyui_octavo.units import decibels  # noqa: E402

REPOSITORIES = ("stabilityai/sd-vae-ft-mse", "stabilityai/sdxl-vae")
_PRODUCTS = ("conv2d", "convolution", "bmm", "matmul", "einsum", "scaled_dot_product_attention")


class ProductsInFloat32(TorchDispatchMode):
    """bf16 products as a GPU does them: summed in float32, and rounded once. Most processors take hours otherwise."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        first = next((x for x in args if isinstance(x, Tensor)), None)
        if func.overloadpacket.__name__ in _PRODUCTS and first is not None and first.is_cpu:
            return func(*tree_map_only(Tensor, Tensor.float, args), **kwargs or {}).to(first.dtype)
        return func(*args, **kwargs or {})


def photo(name: str, side: int) -> Tensor:
    image = ImageOps.fit(Image.open(str(files("skimage") / "data" / name)).convert("RGB"), (side, side))
    return torch.tensor(np.array(image))[None] / 255


def rows(repository: str, args: argparse.Namespace) -> Iterator[str]:
    path = hf_hub_download(repository, "diffusion_pytorch_model.safetensors")
    exact, parent = (comfy.sd.VAE(load_file(path), dtype=dtype) for dtype in (torch.float32, torch.bfloat16))
    vaes: dict[str, Any] = {name: parent if name == "ComfyUI" else accelerate_vae(parent, name) for name in args.only}
    for name in args.photos:
        torch.manual_seed(0)
        latent = exact.encode(photo(name, args.side))
        truth = exact.decode(latent)
        for contender, vae in vaes.items():
            with ProductsInFloat32():
                psnr = decibels(float((vae.decode(latent) - truth).square().mean()))
            notes = "" if vae is parent else "; ".join(status(vae)[1:])
            yield f"{repository}, {name}, {contender} in bf16: {psnr:.1f} dB. {notes}"


@torch.inference_mode()
def main() -> None:
    contenders = ["ComfyUI", "as_saved", "int8"]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--photos", nargs="+", default=["astronaut.png"], help="among scikit-image's samples")
    parser.add_argument("--side", type=int, default=512)
    parser.add_argument("--only", nargs="+", choices=contenders, default=contenders)
    args = parser.parse_args()
    torch.backends.cudnn.allow_tf32 = False
    for repository in REPOSITORIES:
        for row in rows(repository, args):
            print(row, flush=True)


if __name__ == "__main__":
    main()
