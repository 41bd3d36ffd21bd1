"""ComfyUI loads a text encoder again for each prompt, and sizing up its layers takes about as long as encoding does."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from comfy.model_patcher import ModelPatcher as _Base
else:
    _Base = object

_LAST = "octavo_load_list"  # on the model: the last question and its answer
_USUAL_OBJECTS = {"manual_cast_dtype"}  # any other object patch might replace a layer


class KeepsLoadList(_Base):
    """For all patchers of a model. Dynamic VRAM's list of its layers serves until the patches change, or something is
    unloaded (0.30).
    """

    def _load_list(self, *args: Any, **kwargs: Any) -> list[Any]:
        if not self.is_clip or not self.is_dynamic() or self.object_patches.keys() - _USUAL_OBJECTS:
            return super()._load_list(*args, **kwargs)
        question, state = (self.patches_uuid, len(self.patches), args, kwargs), self.model.__dict__
        if _LAST not in state or state[_LAST][0] != question:
            state[_LAST] = question, super()._load_list(*args, **kwargs)
        return list(state[_LAST][1])

    def partially_unload(self, *args: Any, **kwargs: Any) -> Any:
        self.model.__dict__.pop(_LAST, None)
        return super().partially_unload(*args, **kwargs)

    def unpatch_model(self, device_to: Any = None, unpatch_weights: bool = True) -> Any:
        if unpatch_weights:
            self.model.__dict__.pop(_LAST, None)
        return super().unpatch_model(device_to, unpatch_weights)
