"""The loaders, which quantize while they read."""

import os

import folder_paths
from comfy_api.latest import io

from ..host.files import loading
from ..host.files.listing import model_names
from ..host.files.recipes import NO_RECIPE, recipe_names, recipe_path
from ..quant.plan import Options
from ..quant.recipe import Recipe
from .inputs import CATEGORY, quantize_inputs

_MODEL_TIP = "The quantized model."


def _inputs(name: str, folder: str) -> list[io.Input]:
    return [
        io.Combo.Input(name, options=model_names(folder), tooltip="A safetensors or GGUF file, float or quantized."),
        *quantize_inputs(loader=True),
        io.Combo.Input(
            "recipe",
            options=recipe_names(),
            default=NO_RECIPE,
            optional=True,
            advanced=True,
            tooltip="A plan that OctavoCalibrate saved for this model. It decides the layers that it lists.",
        ),
    ]


def _recipe(name: str) -> Recipe | None:
    path = recipe_path(name)
    return None if path is None else Recipe.read(path)


def fingerprint(folder: str, name: str | None, recipe: str | None = None) -> str:
    """Files get replaced and recipes edited under the same name. An input that is linked comes as None."""
    paths = (name and folder_paths.get_full_path(folder, name), recipe in recipe_names() and recipe_path(str(recipe)))
    return str([os.stat(path).st_mtime_ns for path in paths if path])


class OctavoLoadDiffusionModel(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="OctavoLoadDiffusionModel",
            display_name="Load Diffusion Model (Octavo)",
            category=CATEGORY,
            description="Loads a diffusion model in eight bits, without ever holding it in float.",
            inputs=_inputs("unet_name", "diffusion_models"),
            outputs=[io.Model.Output(tooltip=_MODEL_TIP)],
        )

    @classmethod
    def fingerprint_inputs(cls, unet_name: str | None = None, recipe: str | None = None, **_: object) -> str:
        return fingerprint("diffusion_models", unet_name, recipe)

    @classmethod
    def execute(
        cls,
        unet_name: str,
        precision: str,
        activations: str = "quantized",
        keep_float: str = "",
        recipe: str = NO_RECIPE,
    ) -> io.NodeOutput:
        path = folder_paths.get_full_path_or_raise("diffusion_models", unet_name)
        return io.NodeOutput(
            loading.load_diffusion_model(path, Options(precision, activations, keep_float), _recipe(recipe))
        )


class OctavoLoadCheckpoint(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="OctavoLoadCheckpoint",
            display_name="Load Checkpoint (Octavo)",
            category=CATEGORY,
            description="Loads an all-in-one checkpoint with its model in eight bits. The CLIP and VAE stay as saved.",
            inputs=_inputs("ckpt_name", "checkpoints"),
            outputs=[
                io.Model.Output(tooltip=_MODEL_TIP),
                io.Clip.Output(tooltip="The text encoder, as saved."),
                io.Vae.Output(tooltip="The VAE, as saved."),
            ],
        )

    @classmethod
    def fingerprint_inputs(cls, ckpt_name: str | None = None, recipe: str | None = None, **_: object) -> str:
        return fingerprint("checkpoints", ckpt_name, recipe)

    @classmethod
    def execute(
        cls,
        ckpt_name: str,
        precision: str,
        activations: str = "quantized",
        keep_float: str = "",
        recipe: str = NO_RECIPE,
    ) -> io.NodeOutput:
        path = folder_paths.get_full_path_or_raise("checkpoints", ckpt_name)
        return io.NodeOutput(
            *loading.load_checkpoint(path, Options(precision, activations, keep_float), _recipe(recipe))
        )


NODES = [OctavoLoadDiffusionModel, OctavoLoadCheckpoint]
