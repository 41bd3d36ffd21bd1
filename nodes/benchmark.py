"""The node that times stock ComfyUI against Octavo."""

from typing import Any

from comfy_api.latest import io, ui
from comfy_execution.graph_utils import GraphBuilder

from ..host.measure.benchmark import TIMED_STEPS, benchmark
from ..host.measure.denoising import Scene
from ..host.measure.stock_graph import without_octavo
from ..host.protocols import Conditioning, Patcher
from ..report.benchmark_picture import draw_benchmark
from .inputs import CATEGORY, required


class OctavoBenchmark(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="OctavoBenchmark",
            display_name="Benchmark (Octavo)",
            category=CATEGORY,
            description="Times a few steps of your own model, prompt and size with and without Octavo, and shows "
            "the time a step, the VRAM and the loss.",
            is_output_node=True,
            enable_expand=True,
            hidden=[io.Hidden.dynprompt, io.Hidden.unique_id],
            inputs=[
                io.Model.Input("model", tooltip="The model that your sampler gets, with or without Octavo's nodes."),
                io.Conditioning.Input("positive", tooltip="Your prompt."),
                io.Conditioning.Input("negative", tooltip="The negative prompt. As in KSampler, cfg 1 skips it."),
                io.Latent.Input("latent_image", tooltip="A latent of the size that you sample at."),
                io.Float.Input(
                    "cfg", default=1.0, min=0, max=100, step=0.1, optional=True, tooltip="The cfg that you sample with."
                ),
                io.Int.Input(
                    "steps",
                    default=TIMED_STEPS,
                    min=2,
                    max=100,
                    optional=True,
                    tooltip="How many steps to time on each side.",
                ),
                io.Model.Input(
                    "stock_model",
                    optional=True,
                    tooltip="Another model to compare with, such as ComfyUI's own int8 file. Left empty, it is your "
                    "model without Octavo's nodes.",
                ),
            ],
            outputs=[
                io.String.Output(tooltip="The figures, the method and the versions, to paste into a bug report."),
                io.Image.Output(tooltip="The figures as a chart."),
            ],
        )

    @classmethod
    def fingerprint_inputs(cls, **inputs: object) -> float:
        """ComfyUI caches nothing to show for a node that expands. So it always expands, and its copy is cached."""
        return 0.0 if "stock_model" in inputs else float("nan")

    @classmethod
    def execute(
        cls,
        model: Patcher,
        positive: Conditioning,
        negative: Conditioning,
        latent_image: dict[str, Any],
        cfg: float = 1.0,
        steps: int = TIMED_STEPS,
        stock_model: Patcher | None = None,
    ) -> io.NodeOutput:
        model, scene = required(model, "model"), Scene(positive, negative, latent_image, cfg)
        if stock_model is None and "stock_model" not in cls._inputs():
            return cls._with_stock_model()
        result = benchmark(required(stock_model, "stock_model"), model, scene, steps)
        text, picture = result.text(), draw_benchmark(result)[None]
        shown = ui.PreviewImage(picture, cls=cls).as_dict() | ui.PreviewText(text).as_dict()
        return io.NodeOutput(text, picture, ui=shown)

    @classmethod
    def _inputs(cls) -> dict[str, Any]:
        """This node's values and links in the workflow."""
        return cls.hidden.dynprompt.get_node(cls.hidden.unique_id)["inputs"]

    @classmethod
    def _with_stock_model(cls) -> io.NodeOutput:
        """This node again, with the same workflow minus any of Octavo's nodes as `stock_model`."""
        inputs, graph = cls._inputs(), GraphBuilder()
        stock = without_octavo(cls.hidden.dynprompt, inputs["model"], graph)
        again = graph.node("OctavoBenchmark", "benchmark", **inputs | {"stock_model": stock})
        return io.NodeOutput(again.out(0), again.out(1), expand=graph.finalize())


NODES = [OctavoBenchmark]
