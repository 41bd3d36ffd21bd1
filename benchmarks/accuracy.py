"""End-to-end SNR of the 8-bit precisions, Q8_0 and calibration, on the demo model and three trained transformers.

Needs `pip install transformers scikit-image`, and downloads 1.2 GB of models from Hugging Face on its first run.
"""

import argparse
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from importlib.resources import files
from pathlib import Path
from pydoc_data.topics import topics
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from comfyui_octavo import demo
from comfyui_octavo.calibration import Run, Settings, SizeLimit, Subject, calibrate
from comfyui_octavo.checkpoint.layer import Layer
from comfyui_octavo.host.locate import start_comfyui
from comfyui_octavo.quant.formats import AS_SAVED, PRECISIONS, Int8, format_for
from comfyui_octavo.quant.plan import Options, plan_layers
from comfyui_octavo.runtime.accuracy import relative_error, sampled_powers
from comfyui_octavo.units import decibels

STOCK = "stock int8 ConvRot"
TRANSFORMERS = {
    "t5": "google-t5/t5-base",
    "dinov2": "facebook/dinov2-small",
    "smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct",
}
FIT_PHOTOS = (
    "astronaut.png coffee.png rocket.jpg ihc.png camera.png brick.png hubble_deep_field.jpg motorcycle_left.png"
)
HELD_OUT_PHOTOS = "chelsea.png coins.png retina.jpg"
TEST_PHOTOS = "clock_motion.png moon.png cell.png page.png grass.png gravel.png microaneurysms.png text.png"

Forward = Callable[[str, Tensor], Tensor]  # a Linear's output, from its name and its input


class Case(NamedTuple):
    subject: Subject
    names: list[str]  # the layers that Octavo quantizes
    tests: list[Run]  # on inputs that calibration never sees
    calibrated: Callable[[Settings, str, float], Iterator[list[Tensor]]]
    """The tests' outputs as made, then as saved for stock. It takes a precision, and a mix's bits a weight or 0."""


def outputs(case: Case, forward: Forward, names: Any) -> list[Tensor]:
    with case.subject.standing_in(names, lambda name, x, _: forward(name, x)):
        return [test() for test in case.tests]


def shapes(subject: Subject) -> dict[str, tuple[int, int]]:
    return {name: (module.out_features, module.in_features) for name, module in subject.modules.items()}


def mix_of(subject: Subject, names: list[str], bits: float) -> SizeLimit:
    """Room for so many bits a weight, and for what a layer has besides: its rows' scales and its smoothing."""
    planned = {name: shape for name, shape in shapes(subject).items() if name in names}
    nbytes = sum(rows * columns * bits / 8 + 4 * rows + 2 * columns for rows, columns in planned.values())
    return SizeLimit(int(nbytes), planned, {name: subject.weight(name).nbytes for name in names})


def photos(names: str, side: int = 224) -> list[dict[str, Tensor]]:
    """scikit-image's sample photographs."""
    images = (Image.open(str(files("skimage") / "data" / name)).convert("RGB") for name in names.split())
    pixels = (torch.tensor(np.array(image.resize((side, side)))).movedim(2, 0)[None] / 255 for image in images)
    return [{"pixel_values": (values - 0.45) / 0.226} for values in pixels]


def passages(repository: str) -> tuple[list[Any], list[Any], list[Any]]:
    """128 tokens each. To calibrate: Python's language reference. To test: other topics of it, and a licence."""
    from transformers import AutoTokenizer

    reference = [text for _, text in sorted(topics.items()) if len(text) > 2500]
    licence = (Path(__file__).parents[1] / "LICENSE").read_text()
    texts = [*reference[:20], *reference[-4:], *(licence[start:] for start in range(0, 8000, 2000))]
    tokenizer = AutoTokenizer.from_pretrained(repository)
    encoded = (tokenizer(" ".join(text.split())[200:], truncation=True, max_length=128) for text in texts)
    inputs = [{"input_ids": torch.tensor([item.input_ids])} for item in encoded]
    return inputs[:16], inputs[16:20], inputs[20:]


def transformer(key: str) -> Case:
    """The output is the last hidden state."""
    from transformers import AutoModel, T5EncoderModel

    model = (T5EncoderModel if key == "t5" else AutoModel).from_pretrained(TRANSFORMERS[key], dtype=torch.float32)
    inputs = map(photos, (FIT_PHOTOS, HELD_OUT_PHOTOS, TEST_PHOTOS)) if key == "dinov2" else passages(TRANSFORMERS[key])

    model.config.use_cache = False

    def runs(items: list[Any]) -> list[Run]:
        return [partial(lambda item: model(**item)[0], item) for item in items]

    fit_on, held_out, tests = map(runs, inputs)
    subject = Subject.of(model.eval())
    plan = plan_layers(shapes(subject), Options())

    def calibrated(settings: Settings, precision: str, bits: float) -> Iterator[list[Tensor]]:
        choices = plan_layers(shapes(subject), Options(precision))
        size = mix_of(subject, case.names, bits) if bits else None
        result = calibrate(subject, choices, fit_on, held_out, settings, torch.device("cpu"), size=size)
        layers, form = result.layers, result.stock_form
        yield outputs(case, lambda name, x: subject.output(name, x, layers[name]), layers)
        if form:
            unsmoothed = form.unsmoothed
        else:  # Save Model then rounds the smoothed layers afresh
            smoothed = {name: layer.weight for name, layer in layers.items() if layer.weight.smooth is not None}
            unsmoothed = {name: weight.format.quantize(subject.weight(name)) for name, weight in smoothed.items()}
        saved = layers | {name: layers[name]._replace(weight=weight) for name, weight in unsmoothed.items()}
        yield outputs(case, lambda name, x: subject.output(name, x, saved[name]), saved)

    case = Case(subject, [name for name, choice in plan.items() if choice.format], tests, calibrated)
    return case


def demo_model() -> Case:
    """The output is the finished picture. It is calibrated on one subject, and tested on all four with new noise."""
    start_comfyui()
    import comfy.quant_ops
    import comfy.sample
    import comfy.sd
    import folder_paths
    from comfy_extras.nodes_lotus import LotusConditioning

    from comfyui_octavo.host.files.loading import load_diffusion_model
    from comfyui_octavo.host.files.saving import save_model
    from comfyui_octavo.host.measure.calibrate import calibrate_model
    from comfyui_octavo.host.measure.size import size_limit
    from comfyui_octavo.host.model.outline import linears

    model = comfy.sd.load_diffusion_model(str(demo.MODEL), {"dtype": torch.float32})
    blank, latent = LotusConditioning.execute()[0], torch.zeros(1, 64, 64, 64)
    prompts = [[[blank[0][0], {"guidance": number + 1}]] for number in range(len(demo.SUBJECTS))]

    def tests(patcher: Any) -> list[Run]:
        def draw(seed: int) -> Tensor:
            noise, prompt = comfy.sample.prepare_noise(latent, seed), prompts[seed % len(prompts)]
            schedule = (16, 1.0, "euler", "beta", prompt, blank, latent)
            return comfy.sample.sample(patcher, noise, *schedule, disable_pbar=True, seed=seed)[:, :3]

        return [partial(draw, seed) for seed in range(100, 112)]

    def size_gb(bits: float) -> float:
        mix = mix_of(subject, names, bits)
        beside_the_layers = 1e9 - size_limit(model, mix.shapes, 1).nbytes
        return (beside_the_layers + mix.nbytes) / 1e9

    def calibrated(settings: Settings, precision: str, bits: float) -> Iterator[list[Tensor]]:
        scene = prompts[-1], blank, {"samples": latent}
        result = calibrate_model(model, *scene, Options(precision), settings, size_gb=size_gb(bits) if bits else 0)
        yield [test() for test in tests(result)]
        with tempfile.TemporaryDirectory() as folder:
            folder_paths.set_output_directory(folder)
            path = str(save_model(result, "calibrated"))
            if format_for(precision, 0).disk_name in comfy.quant_ops.QUANT_ALGOS:
                reloaded = comfy.sd.load_diffusion_model(path, {"dtype": torch.float32})
            else:
                reloaded = load_diffusion_model(path, Options(AS_SAVED))
            results = [test() for test in tests(reloaded)]
        yield results

    modules, device = linears(model), model.load_device
    subject = Subject(
        model.model, modules, lambda name: modules[name].weight.to(device), lambda name: modules[name].bias
    )
    names = [name for name, choice in plan_layers(shapes(subject), Options()).items() if choice.format]
    return Case(subject, names, tests(model), calibrated)


def stock(case: Case) -> Forward:
    """comfy-kitchen's own quantizer and Linear, on the same layers and with the same rotation groups."""
    from comfy_kitchen.tensor import QuantizedTensor

    def quantize(weight: Tensor) -> Tensor:
        group = Int8.rotated(weight.shape[1]).group
        settings = {"per_channel": True, "convrot": bool(group), "convrot_groupsize": group}
        return QuantizedTensor.from_float(weight.detach(), "TensorWiseINT8Layout", **settings)

    weights = {name: quantize(case.subject.weight(name)) for name in case.names}
    return lambda name, x: F.linear(x, weights[name], case.subject.bias(name))


def q8_0(case: Case) -> Forward:
    """GGUF's Q8_0: a float16 scale for each 32 weights, and float activations."""

    def rounded(weight: Tensor) -> Tensor:
        blocks = weight.unflatten(1, (-1, 32))
        scale = blocks.abs().amax(2, keepdim=True) / 127
        return ((blocks / scale).nan_to_num(0).round() * scale.half()).flatten(1)

    weights = {name: rounded(case.subject.weight(name)) for name in case.names}
    return lambda name, x: F.linear(x, weights[name], case.subject.bias(name))


def plain(case: Case, options: Options) -> Forward:
    formats = {name: format_for(options.precision, case.subject.modules[name].in_features) for name in case.names}
    weights = {name: format.quantize(case.subject.weight(name)) for name, format in formats.items()}
    return lambda name, x: case.subject.output(name, x, Layer(weights[name], options.weight_only))


def methods(case: Case) -> Iterator[tuple[str, list[Tensor]]]:
    yield STOCK, outputs(case, stock(case), case.names)
    for precision in (name for name in PRECISIONS if not format_for(name, 0).is_packed):
        yield f"`{precision}`", outputs(case, plain(case, Options(precision)), case.names)
    yield "`int8`, weight-only", outputs(case, plain(case, Options(activations="float")), case.names)
    yield "Q8_0, weight-only", outputs(case, q8_0(case), case.names)
    yield from zip(("calibrated", "calibrated, saved for stock"), case.calibrated(Settings(), "int8", 0), strict=True)
    yield "calibrated, `smooth` off", next(case.calibrated(Settings(smooth=False), "int8", 0))


def sampling_misses(case: Case) -> list[float]:
    """For each int8 layer, the dB between its sampled error and the full computation, on its first call."""
    quantized, misses = plain(case, Options()), {}

    def forward(name: str, x: Tensor) -> Tensor:
        y, weight, bias = quantized(name, x), case.subject.weight(name), case.subject.bias(name)
        if name not in misses and weight.any():  # the demo has layers of zeros, with no error to sample
            full = (y - F.linear(x, weight, bias)).square().sum()
            misses[name] = abs(decibels(float(sampled_powers(x, weight, bias, y)[0] / full)))
        return y

    outputs(case._replace(tests=case.tests[:1]), forward, case.names)
    return list(misses.values())


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    known = ["demo", *TRANSFORMERS]
    parser.add_argument("--models", nargs="+", choices=known, default=known)
    keys = parser.parse_args().models
    table: dict[str, list[float]] = {}
    misses = []
    for key in keys:
        case = demo_model() if key == "demo" else transformer(key)
        truths = [test() for test in case.tests]
        misses += sampling_misses(case)
        for label, results in methods(case):
            snr = fmean(decibels(relative_error(*pair)) for pair in zip(results, truths, strict=True))
            table.setdefault(label, []).append(snr)
            print(f"{key}: {label}: {snr:.2f} dB", flush=True)
    print(f"\n| SNR, dB | {' | '.join(keys)} | mean gain on stock |\n|---|{'---:|' * (len(keys) + 1)}")
    for label, row in table.items():
        print(f"| {label} | {' | '.join(f'{snr:.1f}' for snr in row)} | {fmean(row) - fmean(table[STOCK]):+.1f} |")
    print(
        f"\nSampled error is within 0.5 dB of the full computation on {sum(miss <= 0.5 for miss in misses)} of "
        f"{len(misses)} int8 layers; the 95th percentile is {np.percentile(misses, 95):.2f} dB."
    )


if __name__ == "__main__":
    main()
