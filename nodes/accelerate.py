"""The node that fuses what surrounds the Linears."""

from comfy_api.latest import io

from ..host.measure.monitor import accelerate_and_monitor
from ..host.protocols import Patcher
from ..host.ui.screen import current_node
from ..quant.formats import AS_SAVED
from .automatic import may_be_automatic
from .inputs import CATEGORY, required


class OctavoAccelerate(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="OctavoAccelerate",
            display_name="Accelerate (Octavo)",
            category=CATEGORY,
            description="Makes each sampling step faster, and shows what it did and the time a step. It needs no "
            "torch.compile. What another node has patched runs as before.",
            not_idempotent=True,  # the model reports to this node, so another node must not get it from the cache
            inputs=[
                io.Model.Input("model", tooltip="From any loader, with its LoRAs or before them."),
                io.Boolean.Input(
                    "fuse_blocks",
                    default=True,
                    optional=True,
                    tooltip="Do each block's norms, activations, gates and residuals inside the 8-bit kernels.",
                ),
                io.Combo.Input(
                    "attention",
                    options=["fastest", "unchanged", "8-bit"],
                    default="fastest",
                    optional=True,
                    tooltip="fastest times cuDNN against ComfyUI's attention once and keeps the quicker; both are "
                    "exact. 8-bit is faster still, most of all on video, and each block that it would harm stays "
                    "exact. An attention node or flag of your own always wins.",
                ),
                io.Combo.Input(
                    "precision",
                    options=[AS_SAVED, "int8"],
                    default=AS_SAVED,
                    optional=True,
                    tooltip="int8 runs any file on int8 tensor cores, which are the quickest on most GPUs: 16-bit, "
                    "fp8, MXFP8, NVFP4 or GGUF. as_saved keeps each layer's own format, so a 16-bit model gets only "
                    "the faster attention.",
                ),
            ],
            outputs=[io.Model.Output(tooltip="The same model, run faster.")],
        )

    @classmethod
    @may_be_automatic("model")
    def execute(
        cls, model: Patcher, fuse_blocks: bool = True, attention: str = "fastest", precision: str = AS_SAVED
    ) -> io.NodeOutput:
        model = required(model, "model")
        return io.NodeOutput(accelerate_and_monitor(model, fuse_blocks, attention, current_node(), precision))


NODES = [OctavoAccelerate]
