"""The node that says what quantizing did to a model."""

from comfy_api.latest import io, ui

from ..host.protocols import Patcher
from ..host.ui.screen import after_other_nodes
from ..report.layers import report_of
from ..report.layers_picture import draw_report
from .inputs import CATEGORY, required


class OctavoReport(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="OctavoReport",
            display_name="Report (Octavo)",
            category=CATEGORY,
            description="Shows the size saved, the warnings, what Accelerate did, and each layer's format and error. "
            "It runs after the samplers.",
            is_output_node=True,
            inputs=[io.Model.Input("model", tooltip="A model from any of Octavo's nodes.")],
            outputs=[
                io.String.Output(tooltip="The totals, the worst layers, and a line for every Linear."),
                io.Image.Output(tooltip="The totals, a chart of every layer's error, and the worst layers."),
            ],
        )

    @classmethod
    def fingerprint_inputs(cls, **_: object) -> float:
        """Never equal to the last one: sampling changes the report, though not the model."""
        return float("nan")  # a new object, since math.nan in a tuple equals itself

    @classmethod
    async def execute(cls, model: Patcher) -> io.NodeOutput:
        await after_other_nodes()
        report = report_of(required(model, "model"))
        text, picture = report.text(), draw_report(report)[None]
        return io.NodeOutput(
            text, picture, ui=ui.PreviewImage(picture, cls=cls).as_dict() | ui.PreviewText(text).as_dict()
        )


NODES = [OctavoReport]
