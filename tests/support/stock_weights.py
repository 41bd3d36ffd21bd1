"""Run as a script, with Octavo absent: saves the Linear weights that stock ComfyUI finds in each file given."""

import sys

import torch


def main(comfyui, result, *paths):
    sys.path[0] = comfyui
    from comfy.cli_args import args

    args.cpu = args.fp32_unet = True
    import comfy.sd

    found = {}
    for path in paths:
        try:
            modules = comfy.sd.load_diffusion_model(path).model.named_modules()
            found[path] = {
                name: module.weight.dequantize() for name, module in modules if hasattr(module, "in_features")
            }
        except KeyError as error:
            found[path] = f"refused {error}"
    assert "comfyui_octavo" not in sys.modules
    torch.save(found, result)


if __name__ == "__main__":
    main(*sys.argv[1:])
