"""The node that shows how two batches of images differ."""

from comfy_api.latest import io, ui
from torch import Tensor

from ..report.compare import compare
from .inputs import CATEGORY, required

_AMPLIFY = 8.0


class OctavoCompare(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="OctavoCompare",
            display_name="Compare Images (Octavo)",
            category=CATEGORY,
            description="Shows two batches of images side by side, with their difference, PSNR and SSIM.",
            is_output_node=True,
            inputs=[
                io.Image.Input("reference", tooltip="What the float model drew: one image, or one for each image."),
                io.Image.Input("image", tooltip="What the quantized model drew from the same seed, at the same size."),
                io.Float.Input(
                    "amplify",
                    default=_AMPLIFY,
                    min=1,
                    max=256,
                    step=1,
                    optional=True,
                    tooltip="What the difference is multiplied by in the picture. The figures do not change.",
                ),
            ],
            outputs=[
                io.Image.Output(tooltip="For each pair: the reference, the image and their difference."),
                io.String.Output(tooltip="PSNR and SSIM, of the batch and of each image."),
            ],
        )

    @classmethod
    def execute(cls, reference: Tensor, image: Tensor, amplify: float = _AMPLIFY) -> io.NodeOutput:
        sheets, text = compare(required(reference, "reference"), required(image, "image"), amplify)
        return io.NodeOutput(
            sheets, text, ui=ui.PreviewImage(sheets, cls=cls).as_dict() | ui.PreviewText(text).as_dict()
        )


NODES = [OctavoCompare]
