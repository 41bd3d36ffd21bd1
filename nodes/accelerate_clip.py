"""The node that puts a text encoder's quantized layers, and a language model's blocks, on our kernels."""

from comfy_api.latest import io, ui

from ..host.model.encoder_takeover import take_over_clip, takeover_lines
from ..host.protocols import Clip
from ..host.text import accelerate_decoders
from ..quant.formats import AS_SAVED
from ..quant.plan import Options
from .automatic import may_be_automatic
from .inputs import CATEGORY, encoder_activations_input, required


class OctavoAccelerateCLIP(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="OctavoAccelerateCLIP",
            display_name="Accelerate Text Encoder (Octavo)",
            category=CATEGORY,
            description="Speeds up Generate Text, and runs a text encoder's quantized layers on Octavo's kernels. "
            "No weight is changed.",
            inputs=[
                io.Clip.Input("clip", tooltip="From any loader, with its LoRAs or before them."),
                encoder_activations_input(),
            ],
            outputs=[io.Clip.Output(tooltip="The same text encoder, over the same weights.")],
        )

    @classmethod
    @may_be_automatic("clip")
    def execute(cls, clip: Clip, activations: str = "float") -> io.NodeOutput:
        result = take_over_clip(required(clip, "clip"), Options(AS_SAVED, activations).weight_only)
        lines = takeover_lines(clip.patcher, result.patcher) + accelerate_decoders(result.patcher)
        return io.NodeOutput(result, ui=ui.PreviewText("\n".join(lines)))


NODES = [OctavoAccelerateCLIP]
