"""The inputs and outputs that matter of other packs' nodes that people use. ComfyUI loads this as an extension."""

MODEL, SAMPLING = ("MODEL", {}), {"steps": ("INT", {}), "sampler_name": (["euler"], {})}


class AnyType(str):
    def __ne__(self, other):
        return False


def node(required, outputs, optional=None):
    inputs = {"required": required, "optional": optional or {}}
    members = {"INPUT_TYPES": classmethod(lambda cls: inputs), "RETURN_TYPES": outputs, "FUNCTION": "never_run"}
    return type("OtherPack", (), members)


class WidgetReader:
    """Fails on metadata that has no workflow."""

    FUNCTION, RETURN_TYPES, OUTPUT_NODE = "read", (), True

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {"images": ("IMAGE", {})}, "hidden": {"metadata": "EXTRA_PNGINFO"}}

    def read(self, images, metadata):
        return {"ui": {"text": [str(metadata and len(metadata["workflow"]))]}}


class NotAModel:
    """Gives something that only its own pack's sampler understands."""

    FUNCTION, RETURN_TYPES = "load", ("MODEL",)

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {}}

    def load(self):
        return ("a model of its own kind",)


class OwnSampler:
    FUNCTION, RETURN_TYPES, OUTPUT_NODE = "sample", ("LATENT",), True

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {"model": MODEL}}

    def sample(self, model):
        return {"ui": {"text": [model]}, "result": ({},)}


NODE_CLASS_MAPPINGS = {
    "UltimateSDUpscale": node({"model": MODEL, "vae": ("VAE", {}), **SAMPLING}, ("IMAGE",)),
    "KSampler (Efficient)": node({"model": MODEL, **SAMPLING}, ("MODEL", "LATENT")),
    "ScheduledCFGGuider": node({"model": MODEL}, ("GUIDER", "SIGMAS")),
    "ToBasicPipe": node({"model": MODEL, "vae": ("VAE", {})}, ("BASIC_PIPE",)),
    "FromBasicPipe": node({"basic_pipe": ("BASIC_PIPE", {})}, ("MODEL",)),
    "FaceDetailerPipe": node({"basic_pipe": ("BASIC_PIPE", {}), **SAMPLING}, ("IMAGE",)),
    "Any Switch": node({"any_01": (AnyType("*"), {})}, (AnyType("*"),)),
    "Anything Everywhere": node({}, (), {"anything": (AnyType("*"), {})}),
    "TeaCache": node({"model": MODEL, "steps": ("INT", {})}, ("MODEL",)),
    "DepthEstimator": node({"model": MODEL}, ("IMAGE",)),
    "FirstModel": node({}, ("MODEL",), {"any_01": MODEL, "any_02": MODEL}),  # a switch, once connected
    "FullLoader": node({}, ("MODEL",), {"model_override": MODEL}),
    **{each.__name__: each for each in (WidgetReader, NotAModel, OwnSampler)},
}
