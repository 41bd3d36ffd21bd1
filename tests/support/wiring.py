"""Reading where Octavo's nodes are in a prompt."""

ACCELERATE, QUANTIZE = "OctavoAccelerate", "OctavoQuantizeModel"
ADDED = {ACCELERATE: "model", "OctavoAccelerateCLIP": "clip", "OctavoAccelerateVAE": "vae"}  # and their inputs


def ours(prompt):
    return sorted(node["class_type"] for node in prompt.values() if node.get("class_type", "").startswith("Octavo"))


def settings(prompt):
    """Each Accelerate's precision and attention."""
    inputs = [node["inputs"] for node in prompt.values() if node.get("class_type") == ACCELERATE]
    return [(each["precision"], each["attention"]) for each in inputs]


def without_accelerate(prompt):
    def source(value):
        kind = isinstance(value, list) and prompt.get(value[0], {}).get("class_type")
        return source(prompt[value[0]]["inputs"][ADDED[kind]]) if kind in ADDED else value

    return {
        key: node | {"inputs": {name: source(value) for name, value in node["inputs"].items()}}
        for key, node in prompt.items()
        if node.get("class_type") not in ADDED
    }


def readers(prompt, key):
    return sorted(node["class_type"] for node in prompt.values() if [key, 0] in node["inputs"].values())
