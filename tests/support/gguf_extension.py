"""Small stand-ins for ComfyUI-GGUF's tensors, layers and patcher."""

import torch

import support.comfy  # noqa: F401  # isort: skip  (starts ComfyUI)

import comfy.model_patcher
import comfy.ops

from support.gguf_files import TYPES, decoded, encoded


class GGMLTensor(torch.Tensor):
    """A file's bytes, which claim the shape of the values that they stand for."""

    tensor_type = tensor_shape = None

    def detach(self):
        return self

    @property
    def shape(self):
        return self.tensor_shape or self.size()

    def floats(self):
        values = decoded(self.as_subclass(torch.Tensor).cpu(), self.tensor_type.name)
        return values.view(self.shape)


class GGMLLayer(torch.nn.Module):
    def _load_from_state_dict(self, state_dict, prefix, *args):
        for part in ("weight", "bias"):
            if prefix + part in state_dict:
                setattr(self, part, torch.nn.Parameter(state_dict[prefix + part], False))


class Operations(comfy.ops.manual_cast):
    class Linear(GGMLLayer, comfy.ops.manual_cast.Linear):
        def forward(self, x):
            bias = None if self.bias is None else self.bias.floats().to(x)
            return torch.nn.functional.linear(x, self.weight.floats().to(x), bias)


class GGUFModelPatcher(comfy.model_patcher.ModelPatcher):
    def clone(self, *args, **kwargs):
        clone = super().clone(*args, **kwargs)
        clone.__class__ = GGUFModelPatcher
        return clone


def packed(tensor, type_name):
    result = torch.from_numpy(encoded(tensor, type_name)).as_subclass(GGMLTensor)
    result.tensor_type, result.tensor_shape = TYPES[type_name], tensor.shape
    return result
