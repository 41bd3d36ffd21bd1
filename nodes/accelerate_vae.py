"""The node that makes a VAE decode and encode faster."""

from comfy_api.latest import io, ui

from ..host.protocols import Vae
from ..host.ui.screen import current_node
from ..quant.formats import AS_SAVED
from .automatic import may_be_automatic
from .inputs import CATEGORY, required


class OctavoAccelerateVAE(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="OctavoAccelerateVAE",
            display_name="Accelerate VAE (Octavo)",
            category=CATEGORY,
            description="Makes decoding and encoding faster, and shows what it did and the time taken. A VAE that it "
            "cannot improve runs as before.",
            not_idempotent=True,  # the VAE reports to this node, so another node must not get it from the cache
            inputs=[
                io.Vae.Input("vae", tooltip="From any loader."),
                io.Combo.Input(
                    "precision",
                    options=[AS_SAVED, "int8"],
                    default=AS_SAVED,
                    optional=True,
                    tooltip="as_saved gives the same picture, apart from rounding. int8 decodes on int8 tensor cores, "
                    "wherever a trial on a piece of your latent stays close to that. Encoding is always as saved.",
                ),
            ],
            outputs=[io.Vae.Output(tooltip="The same VAE, over the same weights.")],
        )

    @classmethod
    @may_be_automatic("vae")
    def execute(cls, vae: Vae, precision: str = AS_SAVED) -> io.NodeOutput:
        from ..host.vae.accelerated import accelerate_vae, status  # it imports the host's model code

        result = accelerate_vae(required(vae, "vae"), precision, current_node())
        if result is not vae:  # it reports after each decode. Text from here would come back on every cached run.
            return io.NodeOutput(result)
        return io.NodeOutput(result, ui=ui.PreviewText("\n".join(status(result))))


NODES = [OctavoAccelerateVAE]
