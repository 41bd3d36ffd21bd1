"""The node that fuses what surrounds the Linears."""

from typing import Any

from comfy_api.latest import io

from .inputs import CATEGORY


class OctavoAccelerate(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="OctavoAccelerate",
            display_name="Accelerate (Octavo)",
            category=CATEGORY,
            description="Speeds up a quantized model's whole step without torch.compile. A block that another node "
            "has patched, or whose fused result differs from ComfyUI's, runs as before.",
            inputs=[
                io.Model.Input("model", tooltip="A model that Octavo quantized. Any other gets only the attention."),
                io.Boolean.Input(
                    "fuse_blocks",
                    default=True,
                    optional=True,
                    tooltip="Do norms, activations, gates and residuals inside the 8-bit kernels. For the Flux "
                    "family (Flux.1, Flux.2, Klein, Chroma) and Wan.",
                ),
                io.Combo.Input(
                    "attention",
                    options=["fastest", "unchanged"],
                    default="fastest",
                    optional=True,
                    tooltip="fastest times cuDNN against ComfyUI's attention once and keeps the quicker; both are "
                    "exact. An attention node or flag of your own always wins.",
                ),
            ],
            outputs=[io.Model.Output(tooltip="The same weights, run faster.")],
        )

    @classmethod
    def execute(cls, model: Any, fuse_blocks: bool = True, attention: str = "fastest") -> io.NodeOutput:
        from ..host.fused import accelerate  # it imports the host's model code, which must not stop the other nodes

        return io.NodeOutput(accelerate(model, fuse_blocks, attention == "fastest"))


NODES = [OctavoAccelerate]
