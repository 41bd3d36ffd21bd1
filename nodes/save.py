"""The node that writes a model to a file."""

from comfy_api.latest import io

from ..errors import OctavoError
from ..host.files.file_names import checked_prefix, models_folder
from ..host.files.saved_files import lost_files, remember
from ..host.files.saving import save_model
from ..host.files.stock_form import what_is_kept
from ..host.protocols import Patcher
from ..host.ui.screen import notify
from ..units import byte_size
from .inputs import CATEGORY, required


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
                    tooltip="The start of the file's name, inside output/diffusion_models. It may hold a subfolder and "
                    "%date:yyyy-MM-dd%. A number is added to it.",
                ),
                io.Combo.Input(
                    "readable_by",
                    options=["stock", "octavo"],
                    default="stock",
                    optional=True,
                    advanced=True,
                    tooltip="stock writes a file that ComfyUI opens without Octavo, if it knows the precision. "
                    "octavo keeps a calibrated model exactly, in a file that only Octavo's loaders open.",
                ),
            ],
            is_output_node=True,
        )

    @classmethod
    def validate_inputs(cls, filename_prefix: str | None = None) -> bool | str:
        """Before any node runs. A prefix that comes from another node is None here, and is checked on saving."""
        try:
            return filename_prefix is None or bool(checked_prefix(filename_prefix))
        except OctavoError as error:
            return str(error)

    @classmethod
    def fingerprint_inputs(cls, **_: object) -> list[int]:
        """A cached result stands only while its file does."""
        return lost_files()

    @classmethod
    def execute(cls, model: Patcher, filename_prefix: str, readable_by: str = "stock") -> io.NodeOutput:
        stock = readable_by != "octavo"
        path = save_model(required(model, "model"), filename_prefix, stock)
        remember(path)
        name, kept = path.relative_to(models_folder()).as_posix(), what_is_kept(model, stock)
        where = f"output/diffusion_models/{name}, {byte_size(path.stat().st_size)}."
        notify("success", "Octavo saved the model", "\n".join([where, *kept, "Press R to refresh the loaders' lists."]))
        return io.NodeOutput(ui={"text": [name, *kept]})


NODES = [OctavoSaveModel]
