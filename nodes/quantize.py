"""Nodes that quantize what another node has loaded."""

from comfy_api.latest import io

from ..host.model.quantize import quantize_clip, quantize_model
from ..host.protocols import Clip, Patcher
from ..quant.plan import Options
from .inputs import CATEGORY, encoder_inputs, quantize_inputs, required


class OctavoQuantizeModel(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="OctavoQuantizeModel",
            display_name="Quantize Model (Octavo)",
            category=CATEGORY,
            description="Makes a quantized copy of a loaded model. The original stays in RAM: the loaders avoid that.",
            inputs=[
                io.Model.Input("model", tooltip="Any diffusion model. LoRAs on it are merged before rounding."),
                *quantize_inputs(),
            ],
            outputs=[io.Model.Output(tooltip="The quantized model.")],
        )

    @classmethod
    def execute(
        cls, model: Patcher, precision: str, activations: str = "quantized", keep_float: str = ""
    ) -> io.NodeOutput:
        return io.NodeOutput(quantize_model(required(model, "model"), Options(precision, activations, keep_float)))


class OctavoQuantizeCLIP(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="OctavoQuantizeCLIP",
            display_name="Quantize Text Encoder (Octavo)",
            category=CATEGORY,
            description="Halves a text encoder's memory. It runs once a prompt, so only its weights are quantized.",
            inputs=[io.Clip.Input("clip", tooltip="A text encoder, from any loader."), *encoder_inputs()],
            outputs=[io.Clip.Output(tooltip="The quantized text encoder.")],
        )

    @classmethod
    def execute(cls, clip: Clip, precision: str, activations: str = "float", keep_float: str = "") -> io.NodeOutput:
        return io.NodeOutput(quantize_clip(required(clip, "clip"), Options(precision, activations, keep_float)))


NODES = [OctavoQuantizeModel, OctavoQuantizeCLIP]
