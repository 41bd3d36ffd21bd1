// Putting a new node into the links that leave another.
import { connect, originOf, targetOf } from "./editing.js";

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

let offsets; // the shortest first

/** Positions around the right of `source`, the nearest first. */
function* positionsNear({ pos, size }) {
  const steps = Array.from({ length: 2 * REACH + 1 }, (_, index) => (index - REACH) * STEP);
  const length = ([x, y]) => x * x + y * y;
  offsets ??= steps.flatMap((x) => steps.map((y) => [x, y])).sort((a, b) => length(a) - length(b));
  for (const [x, y] of offsets) yield [pos[0] + size[0] + STEP + x, pos[1] + y];
}

/** A free position near `source`. Groups are muted and moved whole, so it is in no group but those of `source`, and
 * in as many of those as have room. */
function freePosition(graph, source, size) {
  const groups = graph.groups.map(cornersOf);
  const own = groups.filter((group) => holds(group, centreOf(source)));
  const nodes = [...graph.nodes, graph.inputNode, graph.outputNode].filter(Boolean).map(boxOf);
  const taken = [...nodes, ...groups.filter((group) => !own.includes(group))];
  const isFree = (box) => taken.every((other) => areApart(box, other));
  const [offsetX, offsetY] = centreOf({ pos: [0, 0], size });
  const groupsAt = ([x, y]) => own.filter((group) => holds(group, [x + offsetX, y + offsetY])).length;
  let [[best], most] = [positionsNear(source), -1];
  for (const pos of positionsNear(source)) {
    const count = groupsAt(pos);
    if (count > most && isFree(boxOf({ pos, size }))) [best, most] = [pos, count];
    if (most === own.length) break;
  }
  return best;
}

/** Add a node of this type, which takes over these links. They all leave one output or subgraph input. Returns it. */
export function insertInto(graph, links, type) {
  const [node, source] = [LiteGraph.createNode(type), originOf(graph, links[0])];
  node.pos = freePosition(graph, source.node, node.size);
  graph.add(node);
  // A reroute point has one source, so the links that move give up those that they share with links that stay.
  const staying = [...graph.links.values()].filter((link) => !links.includes(link));
  const pointsOf = (link) => graph.getReroute(link.parentId)?.getReroutes() ?? [];
  const taken = new Set(staying.flatMap(pointsOf));
  for (const link of links) {
    const point = pointsOf(link).some((each) => taken.has(each)) ? undefined : link.parentId;
    connect(graph, { node, slot: 0 }, targetOf(graph, link), point);
  }
  connect(graph, source, { node, slot: 0 });
  return node;
}
