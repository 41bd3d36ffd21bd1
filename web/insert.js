// Putting a new node into the links that leave another.
import { allGraphs } from "./graphs.js";

const [GAP, STEP, REACH] = [30, 40, 60];
const TALLER = 1.35; // room for the same nodes in ComfyUI's other node style

function boxOf({ pos, size }) {
  const title = LiteGraph.NODE_TITLE_HEIGHT;
  return [pos[0] - GAP, pos[1] - title - GAP, pos[0] + size[0], pos[1] + Math.min(size[1] * TALLER, size[1] + 80)];
}

/** The free position that is nearest to the right of `source`. */
function freePosition(graph, source, size) {
  const { nodes, inputNode, outputNode } = graph;
  const taken = [...nodes, inputNode, outputNode].filter(Boolean).map(boxOf);
  const offsets = [];
  for (let x = -REACH; x <= REACH; x++) for (let y = -REACH; y <= REACH; y++) offsets.push([x * STEP, y * STEP]);
  offsets.sort((a, b) => Math.hypot(...a) - Math.hypot(...b));
  const positions = offsets.map(([x, y]) => [source.pos[0] + source.size[0] + STEP + x, source.pos[1] + y]);
  const isFree = (pos) => {
    const [left, top, right, bottom] = boxOf({ pos, size });
    return taken.every((box) => right <= box[0] || box[2] <= left || bottom <= box[1] || box[3] <= top);
  };
  return positions.find(isFree) ?? positions[0];
}

/** A saved workflow's link counter may be below its ids, and a new link would then replace an old one.
 * Subgraphs share the counter. ComfyUI raises the nodes' counter itself, as it loads them. */
function raiseLinkCounter(graph) {
  const ids = allGraphs().flatMap(({ links }) => [...links.keys()]);
  graph.state.lastLinkId = ids.reduce((last, id) => Math.max(last, id), graph.state.lastLinkId);
}

/** Add a node of this type, which takes over these links from an output or a subgraph's input. Returns it. */
export function insertAfter({ graph, node: source, slot }, links, type) {
  const node = LiteGraph.createNode(type);
  node.pos = freePosition(graph, source, node.size);
  graph.add(node);
  raiseLinkCounter(graph);
  // A reroute point has one source, so the links that move give up those that they share with links that stay.
  const staying = [...graph.links.values()].filter((link) => !links.includes(link));
  const pointsOf = (link) => graph.getReroute(link.parentId)?.getReroutes() ?? [];
  const taken = new Set(staying.flatMap(pointsOf));
  for (const link of links) {
    const point = pointsOf(link).some((each) => taken.has(each)) ? undefined : link.parentId;
    if (link.targetIsIoNode) graph.outputs[link.target_slot].connect(node.outputs[0], node, point);
    else node.connect(0, graph.getNodeById(link.target_id), link.target_slot, point);
  }
  if (source === graph.inputNode) graph.inputs[slot].connect(node.inputs[0], node);
  else source.connect(slot, node, 0);
  return node;
}
