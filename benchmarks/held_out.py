"""Families that fusion was not written for, to show what a new model gets. Keep them out of the tests and patterns."""

from families import Family, Settings, Size


def _family(title: str, path: str, settings: Settings, depth: str, size: Size, pooled: int = 0) -> Family:
    return Family(title, path, settings, lambda blocks: {depth: blocks}, size, size, pooled_width=pooled)


_KANDINSKY: Settings = dict(model_dim=2560, ff_dim=10240, visual_embed_dim=64, axes_dims=(32, 48, 48))
_AURAFLOW: Settings = dict(cond_seq_dim=2048, max_seq=4096, n_double_layers=4)

HELD_OUT = {
    "ernie": _family(
        "ERNIE-Image",
        "comfy.ldm.ernie.model:ErnieImageModel",
        {},
        "num_layers",
        Size({}, 36, [(128, 64, 64)], (128, 3072)),
    ),
    "kandinsky": _family(
        "Kandinsky 5 Image Lite",
        "comfy.ldm.kandinsky5.model:Kandinsky5",
        _KANDINSKY,
        "num_visual_blocks",
        Size({}, 50, [(16, 128, 128)], (128, 3584)),
        pooled=768,
    ),
    "auraflow": _family(
        "AuraFlow",
        "comfy.ldm.aura.mmdit:MMDiT",
        _AURAFLOW,
        "n_layers",
        Size({}, 36, [(4, 128, 128)], (256, 2048)),
    ),
}
