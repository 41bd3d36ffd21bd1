"""The stage of a run that each node belongs to."""

from ..wiring.graph import Graph, Node
from ..wiring.roles import generates_text, may_hold, samples

STAGES = ("Loading", "Text", "Encoding", "Sampling", "Decoding", "Saving", "Other")
LOADING, TEXT, ENCODING, SAMPLING, DECODING, SAVING, OTHER = STAGES
MODEL_STAGES = (TEXT, ENCODING, SAMPLING, DECODING)
"""Those in which a model runs."""


def stage_of(node: Node) -> str:
    takes_a_model = any(may_hold(node.schema.inputs.get(name, ""), "MODEL") for name, _ in node.links())
    if takes_a_model and samples(node):
        return SAMPLING
    if generates_text(node) or (node.takes("CLIP") and node.gives("CONDITIONING")):
        return TEXT
    if node.takes("VAE") and node.gives("IMAGE", "AUDIO"):
        return DECODING
    if node.takes("VAE") and node.gives("LATENT", "CONDITIONING"):
        return ENCODING
    if node.gives("MODEL", "CLIP", "VAE") or "Loader" in node.kind:
        return LOADING
    return SAVING if getattr(node.schema.definition, "OUTPUT_NODE", False) and not node.is_ours else OTHER


def by_stage(graph: Graph, seconds: dict[str, float], total: float) -> dict[str, float]:
    """From the seconds of each node that ran. What they leave of the total is in `OTHER`."""
    sums = dict.fromkeys(STAGES, 0.0)
    for key, value in seconds.items():
        sums[stage_of(graph.nodes[key])] += value
    sums[OTHER] += max(0, total - sum(sums.values()))
    return {stage: value for stage, value in sums.items() if value}
