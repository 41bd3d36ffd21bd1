"""The node that puts a text encoder's quantized layers on our kernels."""

from comfy_api.latest import io, ui

from ..host.model.encoder_takeover import take_over_clip, takeover_lines
from ..host.protocols import Clip
from ..quant.formats import AS_SAVED
from ..quant.plan import Options
from .inputs import CATEGORY, encoder_activations_input, required


class OctavoAccelerateCLIP(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="OctavoAccelerateCLIP",
            display_name="Accelerate Text Encoder (Octavo)",
            category=CATEGORY,
            description="Runs a text encoder's quantized layers on Octavo's kernels, and shows which it took. "
            "Float layers stay as they are.",
            inputs=[
                io.Clip.Input("clip", tooltip="From any loader, with its LoRAs or before them."),
                encoder_activations_input(),
            ],
            outputs=[io.Clip.Output(tooltip="The same text encoder, over the same weights.")],
        )

    @classmethod
    def execute(cls, clip: Clip, activations: str = "float") -> io.NodeOutput:
        result = take_over_clip(required(clip, "clip"), Options(AS_SAVED, activations).weight_only)
        return io.NodeOutput(result, ui=ui.PreviewText("\n".join(takeover_lines(clip.patcher, result.patcher))))


NODES = [OctavoAccelerateCLIP]
