"""The node that writes a model to a file."""

from comfy_api.latest import io, ui

from ..host.saving import save_model
from .inputs import CATEGORY


class OctavoSaveModel(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="OctavoSaveModel",
            display_name="Save Model (Octavo)",
            category=CATEGORY,
            description="Saves the diffusion model, with its LoRAs baked in, where the loaders list it.",
            inputs=[
                io.Model.Input("model", tooltip="The model to save, quantized or not."),
                io.String.Input(
                    "filename_prefix",
                    default="octavo",
                    tooltip="The start of the file's name, inside output/diffusion_models. A number is added to it.",
                ),
                io.Combo.Input(
                    "readable_by",
                    options=["stock", "octavo"],
                    default="stock",
                    optional=True,
                    advanced=True,
                    tooltip="stock writes a file that ComfyUI opens without Octavo. octavo also keeps a calibrated "
                    "model's smoothing; stock ComfyUI then refuses the file.",
                ),
            ],
            is_output_node=True,
        )

    @classmethod
    def execute(cls, model: object, filename_prefix: str, readable_by: str = "stock") -> io.NodeOutput:
        return io.NodeOutput(ui=ui.PreviewText(save_model(model, filename_prefix, readable_by != "octavo").name))


NODES = [OctavoSaveModel]
