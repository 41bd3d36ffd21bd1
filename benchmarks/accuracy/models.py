"""The trained models that accuracy is measured on, with their inputs."""

import tempfile
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property, partial
from importlib.resources import files
from pathlib import Path
from pydoc_data.topics import topics
from statistics import fmean
from typing import Any, Literal

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from comfyui_octavo import demo
from comfyui_octavo.calibration import Run, Settings, SizeLimit, Subject, calibrate
from comfyui_octavo.checkpoint.layer import Layer
from comfyui_octavo.host.locate import start_comfyui
from comfyui_octavo.quant.formats import AS_SAVED, format_for
from comfyui_octavo.quant.plan import Options, plan_layers
from comfyui_octavo.runtime.accuracy import relative_error
from comfyui_octavo.units import decibels

REPOSITORIES = {
    "t5": "google-t5/t5-base",
    "vit": "google/vit-base-patch16-224",
    "dinov2": "facebook/dinov2-small",
    "smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct",
}
PHOTOS = (  # scikit-image's samples: to calibrate, to check the calibration, and to test
    "astronaut.png coffee.png rocket.jpg ihc.png camera.png brick.png hubble_deep_field.jpg motorcycle_left.png",
    "chelsea.png coins.png retina.jpg",
    "clock_motion.png moon.png cell.png page.png grass.png gravel.png microaneurysms.png text.png",
)
LARGE_PHOTOS = "chelsea.png coffee.png astronaut.png rocket.jpg"
LARGE_SIDES = {"vit": 512, "dinov2": 448}  # 1,025 tokens each
BATCH = 7

Forward = Callable[[str, Tensor], Tensor]  # a Linear's output, from its name and its input
Table = dict[str, dict[str, Any]]  # cells by row and column; each model has a column
Inputs = Literal["unseen", "all", "long"]
"""A transformer's tests: those that calibration never sees, all the short ones in batches, or four of 1,024 tokens."""


def snr(result: Tensor, truth: Tensor) -> float:
    return decibels(relative_error(result, truth))


class Model:
    """A trained model and its tests: runs whose outputs are compared with the float model's."""

    def __init__(self, key: str, subject: Subject, tests: list[Run]) -> None:
        self.key, self.subject, self.tests = key, subject, tests
        self.shapes = {name: (module.out_features, module.in_features) for name, module in subject.modules.items()}
        plan = plan_layers(self.shapes, Options())
        self.weights = {name: subject.weight(name) for name, choice in plan.items() if choice.format}
        """Of the layers that Octavo quantizes."""

    @cached_property
    def truths(self) -> list[Tensor]:
        return [test() for test in self.tests]

    def outputs(self, forward: Forward, count: int | None = None, names: Iterable[str] | None = None) -> list[Tensor]:
        """Of the first `count` tests, with `forward` in place of the layers."""
        with self.subject.standing_in(self.weights if names is None else names, lambda name, x, _: forward(name, x)):
            return [test() for test in self.tests[:count]]

    def score(self, outputs: list[Tensor]) -> float:
        return fmean(snr(*pair) for pair in zip(outputs, self.truths, strict=True))

    def with_weights(self, change: Callable[[Tensor], Tensor]) -> Forward:
        """torch's own Linear, on what `change` makes of each weight."""
        weights = {name: change(weight.detach()) for name, weight in self.weights.items()}
        return lambda name, x: F.linear(x, weights[name], self.subject.bias(name))

    def with_layers(self, layers: dict[str, Layer]) -> Forward:
        return lambda name, x: self.subject.output(name, x, layers[name])

    def quantized(self, options: Options) -> Forward:
        weights = {name: format_for(options.precision, w.shape[1]).quantize(w) for name, w in self.weights.items()}
        return self.with_layers({name: Layer(weight, options.weight_only) for name, weight in weights.items()})

    def size_limit(self, bits: float) -> SizeLimit:
        """Room for so many bits a weight, and for what a layer has besides: its rows' scales and its smoothing."""
        planned = {name: shape for name, shape in self.shapes.items() if name in self.weights}
        nbytes = sum(rows * columns * bits / 8 + 4 * rows + 2 * columns for rows, columns in planned.values())
        return SizeLimit(int(nbytes), planned, {name: weight.nbytes for name, weight in self.weights.items()})

    def calibrated(self, settings: Settings, precision: str, bits: float = 0) -> Iterator[float]:
        """The score as made, then as saved for stock. `bits` a weight asks for a mix of precisions."""
        raise NotImplementedError


def photos(names: str, side: int = 224) -> list[Tensor]:
    images = (Image.open(str(files("skimage") / "data" / name)).convert("RGB") for name in names.split())
    pixels = (torch.tensor(np.array(image.resize((side, side)))).movedim(2, 0)[None] / 255 for image in images)
    return [(values - 0.45) / 0.226 for values in pixels]


def passages(key: str) -> tuple[list[Tensor], ...]:
    """Python's language reference and a licence: 128 tokens to calibrate, to check and to test, then the long ones."""
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(REPOSITORIES[key])

    def encode(text: str, start: int, tokens: int) -> Tensor:
        return torch.tensor([tokenizer(" ".join(text.split())[start:], truncation=True, max_length=tokens).input_ids])

    reference = [text for _, text in sorted(topics.items()) if len(text) > 2500]
    licence = (Path(__file__).parents[2] / "LICENSE").read_text()
    texts = [*reference[:20], *reference[-4:], *(licence[start:] for start in range(0, 8000, 2000))]
    short = [encode(text, 200, 128) for text in texts]
    return short[:16], short[16:20], short[20:], [encode(text, 0, 1024) for text in reference if len(text) > 8000][:4]


class Transformer(Model):
    """The output is the last hidden state."""

    def __init__(self, key: str, inputs: Inputs) -> None:
        from transformers import AutoModel, T5EncoderModel

        model = (T5EncoderModel if key == "t5" else AutoModel).from_pretrained(REPOSITORIES[key], dtype=torch.float32)
        model.config.use_cache = False
        options = {"interpolate_pos_encoding": True} if (key, inputs) == ("vit", "long") else {}

        def runs(items: Iterable[Tensor]) -> list[Run]:
            return [partial(lambda x: model(x, **options)[0], x) for x in items]

        if key in LARGE_SIDES:
            fit_on, held_out, unseen, long = *map(photos, PHOTOS), photos(LARGE_PHOTOS, LARGE_SIDES[key])
        else:
            fit_on, held_out, unseen, long = passages(key)
        tests = {"unseen": unseen, "all": list(torch.cat(fit_on + held_out + unseen).split(BATCH)), "long": long}
        super().__init__(key, Subject.of(model.eval()), runs(tests[inputs]))
        self.fit_on, self.held_out = runs(fit_on), runs(held_out)

    def calibrated(self, settings: Settings, precision: str, bits: float = 0) -> Iterator[float]:
        choices, size = plan_layers(self.shapes, Options(precision)), self.size_limit(bits) if bits else None
        result = calibrate(self.subject, choices, self.fit_on, self.held_out, settings, torch.device("cpu"), size=size)
        layers = result.layers
        yield self.score(self.outputs(self.with_layers(layers), names=layers))
        if result.stock_form:
            unsmoothed = result.stock_form.unsmoothed
        else:  # Save Model then rounds the smoothed layers afresh
            smoothed = {name: layer.weight for name, layer in layers.items() if layer.weight.smooth is not None}
            unsmoothed = {name: weight.format.quantize(self.subject.weight(name)) for name, weight in smoothed.items()}
        saved = layers | {name: layers[name]._replace(weight=weight) for name, weight in unsmoothed.items()}
        yield self.score(self.outputs(self.with_layers(saved), names=saved))


class Demo(Model):
    """The output is the finished picture. It is calibrated on one subject, and tested on all four with new noise."""

    def __init__(self, inputs: Inputs) -> None:
        start_comfyui()
        from comfy.cli_args import args

        args.use_pytorch_cross_attention = inputs == "long"  # those are for attention, and a CPU gets ComfyUI's own
        import comfy.sd
        from comfy_extras.nodes_lotus import LotusConditioning

        from comfyui_octavo.host.model.outline import linears

        self.patcher = comfy.sd.load_diffusion_model(str(demo.MODEL), {"dtype": torch.float32})
        self.blank, self.latent = LotusConditioning.execute()[0], torch.zeros(1, 64, 64, 64)
        self.prompts = [[[self.blank[0][0], {"guidance": number + 1}]] for number in range(len(demo.SUBJECTS))]
        modules, device = linears(self.patcher), self.patcher.load_device
        subject = Subject(
            self.patcher.model, modules, lambda name: modules[name].weight.to(device), lambda name: modules[name].bias
        )
        super().__init__("demo", subject, self.drawings(self.patcher))

    def drawings(self, patcher: Any) -> list[Run]:
        import comfy.sample

        def draw(seed: int) -> Tensor:
            noise, prompt = comfy.sample.prepare_noise(self.latent, seed), self.prompts[seed % len(self.prompts)]
            schedule = (16, 1.0, "euler", "beta", prompt, self.blank, self.latent)
            return comfy.sample.sample(patcher, noise, *schedule, disable_pbar=True, seed=seed)[:, :3]

        return [partial(draw, seed) for seed in range(100, 112)]

    def calibrated(self, settings: Settings, precision: str, bits: float = 0) -> Iterator[float]:
        import comfy.quant_ops
        import comfy.sd
        import folder_paths

        from comfyui_octavo.host.files.loading import load_diffusion_model
        from comfyui_octavo.host.files.saving import save_model
        from comfyui_octavo.host.measure.calibrate import calibrate_model
        from comfyui_octavo.host.measure.size import size_limit

        size_gb, scene = 0.0, (self.prompts[-1], self.blank, {"samples": self.latent})
        if bits:
            mix = self.size_limit(bits)
            beside_the_layers = 1e9 - size_limit(self.patcher, mix.shapes, 1).nbytes
            size_gb = (beside_the_layers + mix.nbytes) / 1e9
        result = calibrate_model(self.patcher, *scene, Options(precision), settings, size_gb=size_gb)
        yield self.score([draw() for draw in self.drawings(result)])
        with tempfile.TemporaryDirectory() as folder:
            folder_paths.set_output_directory(folder)
            path = str(save_model(result, "calibrated"))
            if format_for(precision, 0).disk_name in comfy.quant_ops.QUANT_ALGOS:
                reloaded = comfy.sd.load_diffusion_model(path, {"dtype": torch.float32})
            else:
                reloaded = load_diffusion_model(path, Options(AS_SAVED))
            yield self.score([draw() for draw in self.drawings(reloaded)])
