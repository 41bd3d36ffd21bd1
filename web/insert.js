// Putting a new node into the links that leave another.
import { allGraphs } from "./graphs.js";

const [GAP, STEP, REACH] = [30, 40, 60];
const TALLER = 1.35; // room for the same nodes in ComfyUI's other node style

function boxOf({ pos, size }) {
  const title = LiteGraph.NODE_TITLE_HEIGHT;
  return [pos[0] - GAP, pos[1] - title - GAP, pos[0] + size[0], pos[1] + Math.min(size[1] * TALLER, size[1] + 80)];
}

const cornersOf = ({ pos, size }) => [pos[0], pos[1], pos[0] + size[0], pos[1] + size[1]];
const areApart = (a, b) => a[2] <= b[0] || b[2] <= a[0] || a[3] <= b[1] || b[3] <= a[1];
const holds = ([left, top, right, bottom], [x, y]) => left <= x && x < right && top <= y && y < bottom;

/** A node belongs to the groups that hold this point. */
function centreOf({ pos, size, flags }) {
  const title = LiteGraph.NODE_TITLE_HEIGHT;
  const [width, height] = flags?.collapsed ? [LiteGraph.NODE_COLLAPSED_WIDTH, 0] : size;
  return [pos[0] + width / 2, pos[1] + (height - title) / 2];
}

/** Positions around the right of `source`, the nearest first. */
function positionsNear(source) {
  const offsets = [];
  for (let x = -REACH; x <= REACH; x++) for (let y = -REACH; y <= REACH; y++) offsets.push([x * STEP, y * STEP]);
  offsets.sort((a, b) => Math.hypot(...a) - Math.hypot(...b));
  return offsets.map(([x, y]) => [source.pos[0] + source.size[0] + STEP + x, source.pos[1] + y]);
}

/** A free position near `source`. Groups are muted and moved whole, so it is in no group but those of `source`, and
 * in as many of those as have room. */
function freePosition(graph, source, size) {
  const groups = graph.groups.map(cornersOf);
  const own = groups.filter((group) => holds(group, centreOf(source)));
  const nodes = [...graph.nodes, graph.inputNode, graph.outputNode].filter(Boolean).map(boxOf);
  const taken = [...nodes, ...groups.filter((group) => !own.includes(group))];
  const isFree = (box) => taken.every((other) => areApart(box, other));
  const groupsAt = (pos) => own.filter((group) => holds(group, centreOf({ pos, size }))).length;
  const positions = positionsNear(source);
  const free = positions.filter((pos) => isFree(boxOf({ pos, size })));
  return free.reduce((best, pos) => (groupsAt(pos) > groupsAt(best) ? pos : best), free[0] ?? positions[0]);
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
