"""The node that quantizes a model to suit the user's own prompt."""

from typing import Any

from comfy_api.latest import io

from ..calibration import Settings
from ..errors import log, quoted
from ..host.files.recipes import check_recipe_name, save_recipe
from ..host.measure.calibrate import CALIBRATION_STEPS, calibrate_model, recipe_of
from ..host.protocols import Conditioning, Patcher
from ..host.ui.screen import notify
from ..quant.plan import Options
from .inputs import CATEGORY, quantize_inputs, required


class OctavoCalibrate(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="OctavoCalibrate",
            display_name="Calibrate Model (Octavo)",
            category=CATEGORY,
            description="Quantizes a model with less loss, by measuring it on your own prompt. "
            "It takes as long as a few hundred sampling steps, and keeps plain quantization if that turns out better.",
            inputs=[
                io.Model.Input("model", tooltip="A float model, or else an fp8 or int8 one. LoRAs on it are merged."),
                io.Conditioning.Input("positive", tooltip="A prompt like those that you will use."),
                io.Conditioning.Input("negative", tooltip="The negative prompt. As in KSampler, cfg 1 skips it."),
                io.Latent.Input("latent_image", tooltip="A latent as for KSampler. A smaller one is quicker."),
                *quantize_inputs(),
                io.Float.Input(
                    "budget",
                    default=Settings.budget,
                    min=0,
                    max=1,
                    step=0.01,
                    optional=True,
                    tooltip="The share of the weights that may stay in float or run weight-only: 0.05 is 5%.",
                ),
                io.Float.Input(
                    "cfg", default=1.0, min=0, max=100, step=0.1, optional=True, tooltip="The cfg that you sample with."
                ),
                io.Int.Input(
                    "steps",
                    default=CALIBRATION_STEPS,
                    min=1,
                    max=100,
                    optional=True,
                    advanced=True,
                    tooltip="How many steps, spread over the noise schedule, to gather statistics from.",
                ),
                io.Boolean.Input(
                    "smooth",
                    default=Settings.smooth,
                    optional=True,
                    tooltip="Balance each layer's input channels. It lowers the error at no cost in speed. A file for "
                    "ComfyUI's own loader cannot hold it: turn it off to calibrate for one with less time and RAM.",
                ),
                io.String.Input(
                    "recipe_name",
                    default="",
                    optional=True,
                    advanced=True,
                    tooltip="If given, the plan is saved under this name in output/octavo_recipes, for the loaders.",
                ),
                io.Float.Input(
                    "size_gb",
                    default=0.0,
                    min=0,
                    max=1000,
                    step=0.01,
                    round=False,
                    optional=True,
                    tooltip="0 is off. Otherwise precision is ignored: each layer gets 4, 6 or 8 bits or stays in "
                    "float, by how much it harms the output, so that the model takes at most this many GB.",
                ),
            ],
            outputs=[io.Model.Output(tooltip="The quantized model.")],
        )

    @classmethod
    def execute(
        cls,
        model: Patcher,
        positive: Conditioning,
        negative: Conditioning,
        latent_image: dict[str, Any],
        precision: str,
        activations: str = "quantized",
        keep_float: str = "",
        budget: float = Settings.budget,
        cfg: float = 1.0,
        steps: int = CALIBRATION_STEPS,
        smooth: bool = Settings.smooth,
        recipe_name: str = "",
        size_gb: float = 0.0,
    ) -> io.NodeOutput:
        model = required(model, "model")
        if recipe_name:
            check_recipe_name(recipe_name)  # before the minutes of work
        options, settings = Options(precision, activations, keep_float), Settings(budget, smooth)
        calibrated = calibrate_model(model, positive, negative, latent_image, options, settings, steps, cfg, size_gb)
        if recipe_name:
            path = save_recipe(recipe_of(calibrated), recipe_name)
            log.info("Octavo: saved the recipe as %s.", quoted(path))
            where = f"output/{path.parent.name}/{path.name}"
            notify("success", "Octavo saved the recipe", f"{where}\nPress R to refresh the loaders' lists.")
        return io.NodeOutput(calibrated)


NODES = [OctavoCalibrate]
