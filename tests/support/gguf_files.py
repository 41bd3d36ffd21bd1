"""GGUF files as ComfyUI-GGUF and llama.cpp write them, made with the gguf package, which also says what they hold."""

import re

import gguf
import numpy as np
import torch

from comfyui_octavo.quant.formats.gguf import Gguf

TYPES = gguf.GGMLQuantizationType


def encoded(tensor, type_name):
    """A matrix's bytes in a GGUF type. The package cannot make the K and IQ types, whose blocks are random instead."""
    try:
        return gguf.quants.quantize(tensor.float().numpy(), TYPES[type_name])
    except NotImplementedError:
        codes = Gguf(type_name, tensor.shape[1]).example(tensor.float()).codes
        return codes.view(torch.uint8).reshape(len(tensor), -1).numpy()


def decoded(data, type_name):
    return torch.from_numpy(gguf.quants.dequantize(np.asarray(data), TYPES[type_name]).copy())


def in_blocks(name, tensor):
    """The tensors that the quantizing tools pick."""
    return tensor.ndim == 2 and min(tensor.shape) >= 128 and bool(re.search(r"\.\d+\.[^.]+\.", name))


def write_gguf(path, state, type_name="Q4_0", architecture="flux", fields=None, chosen=in_blocks, rest="F32"):
    """Returns the float32 state dict that the file holds. `fields` are added by their Python types."""
    writer, exact = gguf.GGUFWriter(path, architecture), {}
    for key, value in (fields or {}).items():
        kind = gguf.GGUFValueType.get_type(value)
        writer.add_key_value(key, value, gguf.GGUFValueType.ARRAY if isinstance(value, bytes) else kind)
    for name, tensor in state.items():
        kind = type_name if chosen(name, tensor) else rest
        block = gguf.GGML_QUANT_SIZES[TYPES[kind]][0]
        stored = tensor
        if tensor.shape[-1] % block:
            stored = tensor.reshape(-1, 256)
            writer.add_array(f"comfy.gguf.orig_shape.{name}", list(tensor.shape))
        data = encoded(stored, kind)
        writer.add_tensor(name, data, raw_dtype=TYPES[kind])
        exact[name] = decoded(data, kind).reshape(tensor.shape)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return exact
