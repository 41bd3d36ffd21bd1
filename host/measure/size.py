"""From the size that a model's file may have to the bytes that its quantized layers may take."""

import json
import math
from collections.abc import Mapping

from ...calibration import SizeLimit
from ...errors import OctavoError
from ..model.state import source_metadata
from ..protocols import Patcher
from ..targets import DIFFUSION

_TENSOR_HEADER = 256  # bytes, at most, of a tensor's entry in the file's header
_LAYER_HEADER = 1536  # and of a quantized layer's further entries and its metadata


def size_limit(model: Patcher, shapes: Mapping[str, tuple[int, int]], size_gb: float) -> SizeLimit:
    """`shapes` are the layers to quantize. A size that cannot be met is refused."""
    layers, rest = dict.fromkeys(shapes, 0), len(json.dumps(source_metadata(model))) + _LAYER_HEADER * len(shapes)
    for key, tensor in DIFFUSION.network(model.model).state_dict(prefix=DIFFUSION.prefix).items():
        name, _, part = key.rpartition(".")
        rest += _TENSOR_HEADER
        if name in layers and part.startswith("weight"):
            layers[name] += tensor.nbytes
        elif name in layers and tensor.element_size() == 1:  # an fp8 bias goes to the dtype that the layer computes in
            rest += 4 * tensor.nbytes
        else:
            rest += tensor.nbytes
    for name, (rows, columns) in shapes.items():  # a layer that is left in fp8 may be saved as int8
        layers[name] = max(layers[name], rows * (columns + 4))
    limit = SizeLimit(round(size_gb * 1e9) - rest, shapes, layers)
    if limit.nbytes < limit.smallest:
        smallest = limit.smallest + rest
        step = 1e7 if smallest > 1e9 else 1e5
        raise OctavoError(
            f"This model cannot fit size_gb {size_gb:g}. The smallest that it can fit is "
            f"{math.ceil(smallest / step) * step / 1e9:g}, with its layers in w4a8."
        )
    return limit
