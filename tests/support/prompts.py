"""ComfyUI's real node types in this process, and a short way to write prompts with them."""

import asyncio
import functools

import support.comfy  # isort: skip

import nodes as comfy_nodes

from comfyui_octavo.nodes import MODULES

from . import other_packs

EXTRAS = ("custom_sampler", "model_merging", "model_advanced", "logic", "textgen", "audio", "multigpu", "primitive")
EXTRAS += ("wan", "flux")


@functools.cache
def node_types():
    """Loading every one of ComfyUI's would take seconds."""
    before = dict(comfy_nodes.NODE_CLASS_MAPPINGS)
    for name in EXTRAS:
        path = support.comfy.COMFYUI / "comfy_extras" / f"nodes_{name}.py"
        assert asyncio.run(comfy_nodes.load_custom_node(str(path), module_parent="comfy_extras")), name
    types = dict(comfy_nodes.NODE_CLASS_MAPPINGS)
    comfy_nodes.NODE_CLASS_MAPPINGS.clear()
    comfy_nodes.NODE_CLASS_MAPPINGS.update(before)
    return (
        types | {node.__name__: node for module in MODULES for node in module.NODES} | other_packs.NODE_CLASS_MAPPINGS
    )


def _connect(prompt, source, target, input):
    groups = node_types()[prompt[target]["class_type"]].INPUT_TYPES()
    declared = {name: str(entry[0]) for name, entry in (groups["required"] | groups.get("optional", {})).items()}
    inputs, outputs = prompt[target]["inputs"], list(map(str, node_types()[prompt[source]["class_type"]].RETURN_TYPES))
    free = [input] if input else [name for name in declared if name not in inputs]
    pairs = [(name, slot) for name in free for slot in range(len(outputs))]
    exact = [(name, slot) for name, slot in pairs if declared[name] == outputs[slot]]
    loose = [(name, slot) for name, slot in pairs if any(w in declared[name] + outputs[slot] for w in ("*", "MATCH"))]
    name, slot = (exact + loose)[0]
    inputs[name] = [source, slot]


def chained(*chains, off=(), **values):
    """Each chain is as "UNETLoader > KSampler". A node's id is its name there: "#label" tells two of a type apart, and
    ".input" names the input to connect. `values` are for inputs, by type. The nodes in `off` are muted.
    """
    prompt = {}
    for chain in chains:
        previous = None
        for key, _, input in (name.partition(".") for name in chain.split(" > ")):
            kind = key.partition("#")[0]
            meta = {"title": key, "octavo_off": key in off}
            prompt.setdefault(key, {"class_type": kind, "inputs": dict(values.get(kind, {})), "_meta": meta})
            if previous:
                _connect(prompt, previous, key, input)
            previous = key
    return prompt
