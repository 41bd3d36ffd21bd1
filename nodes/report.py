"""The node that says what quantizing did to a model."""

from typing import Any

from comfy_api.latest import io, ui

from ..host.report import report_of
from ..host.report_picture import draw_report
from .inputs import CATEGORY


class OctavoReport(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="OctavoReport",
            display_name="Report (Octavo)",
            category=CATEGORY,
            description="Shows each layer's format, path, size and error, the worst layers, and the totals.",
            is_output_node=True,
            inputs=[io.Model.Input("model", tooltip="A model from any of Octavo's nodes.")],
            outputs=[
                io.String.Output(tooltip="The totals, the worst layers, and a line for every Linear."),
                io.Image.Output(tooltip="The totals, a chart of every layer's error, and the worst layers."),
            ],
        )

    @classmethod
    def execute(cls, model: Any) -> io.NodeOutput:
        report = report_of(model)
        text, picture = report.text(), draw_report(report)[None]
        return io.NodeOutput(
            text, picture, ui=ui.PreviewImage(picture, cls=cls).as_dict() | ui.PreviewText(text).as_dict()
        )


NODES = [OctavoReport]
