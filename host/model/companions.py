"""Other nodes' models that run with ours. Octavo changes none of them."""

from collections.abc import Iterable, Iterator, Mapping
from itertools import chain
from typing import Any

from ..protocols import Patcher


def controls(conds: Mapping[str, Iterable[Mapping[str, Any]]]) -> Iterator[Any]:
    """The ControlNets and their kin in a guider's conditioning. One may come more than once."""
    for cond in chain(*conds.values()):
        control = cond.get("control")
        while control is not None:
            yield control
            control = control.previous_controlnet


def companions(patcher: Patcher, conds: Mapping[str, Any]) -> list[str]:
    """The class name of each: the conditioning's ControlNets, and patches' models, such as Z-Image Fun's blocks."""
    models = [getattr(control, "control_model", None) or control for control in controls(conds)]
    models += [each.model for each in patcher.model_patches_models()]
    return [type(model).__name__ for model in {id(model): model for model in models}.values()]
