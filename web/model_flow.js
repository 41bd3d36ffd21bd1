// Following a model through a workflow: along links, through subgraphs and Set and Get nodes, switched on or not.
//
// An outlet, { graph, node, slot, path }, is an output, or a subgraph's input as seen from inside. `path` lists the
// subgraph nodes that the model entered on its way there.
// A use, { from, link, node, input, role }, is an input that takes the model from an outlet. A subgraph's output has
// no `node`, and a broadcast has no `link`.
import { allNodes, instancesOf, linkInto } from "./graphs.js";
import { holdsModel, isBroadcaster, isModel, roleOf } from "./readers.js";

/** The slot itself, which has a `type`. */
export const slotOf = ({ graph, node, slot }) => (node === graph.inputNode ? graph.inputs : node.outputs)[slot];

/** The outputs of a node that may hold a model. */
export function outletsOf(node, path = []) {
  const outlets = (node.outputs ?? []).map((_, slot) => ({ graph: node.graph, node, slot, path }));
  return outlets.filter((outlet) => holdsModel(slotOf(outlet)));
}

export function usesOf(from) {
  const use = (link, node, input) => ({ from, link, node, input, role: roleOf(node, input) });
  if (isBroadcaster(from.node)) {
    const unlinked = (node) => (node.inputs ?? []).filter((input) => isModel(input) && !linkInto(node, input));
    const readers = from.graph.nodes.filter((node) => !isBroadcaster(node));
    return readers.flatMap((node) => unlinked(node).map((input) => use(undefined, node, input)));
  }
  const leaves = (link) => link.origin_slot === from.slot && String(link.origin_id) === String(from.node.id);
  // A saved workflow may hold links that their inputs no longer know of, so each is checked at its far end.
  return [...from.graph.links.values()].filter(leaves).flatMap((link) => {
    if (link.targetIsIoNode) {
      const output = from.graph.outputs[link.target_slot];
      return output?.getLinks()[0] === link ? [use(link, undefined, output)] : [];
    }
    const node = from.graph.getNodeById(link.target_id);
    const input = node?.inputs?.find((each) => linkInto(node, each) === link);
    return input ? [use(link, node, input)] : [];
  });
}

/** The outputs of the Get nodes that repeat what a Set node takes, found as ComfyUI finds them when it queues. */
function gettersOf({ from, link }) {
  const getters = allNodes().filter((node) => node.isVirtualNode && !node.subgraph && !node.inputs?.length);
  const connected = getters.flatMap((node) => outletsOf(node)).filter(({ node, slot }) => node.isOutputConnected(slot));
  const repeats = ({ node, slot }) => {
    const source = node.resolveVirtualOutput?.(slot);
    return source ? source.node === from.node && source.slot === from.slot : node.getInputLink(slot) === link;
  };
  return connected.filter(repeats).map((outlet) => ({ ...outlet, path: outlet.graph === from.graph ? from.path : [] }));
}

/** The outlets at which the model goes on after a use. */
export function outletsAfter(use) {
  const { from, link, node, input } = use;
  if (!node) {
    const instances = from.path.length ? from.path.slice(-1) : instancesOf(from.graph);
    const path = from.path.slice(0, -1);
    return instances.map((instance) => ({ graph: instance.graph, node: instance, slot: link.target_slot, path }));
  }
  if (node.subgraph) {
    const slot = node.subgraph.inputs.findIndex(({ name }) => name === input.name);
    return slot < 0 ? [] : [{ graph: node.subgraph, node: node.subgraph.inputNode, slot, path: [...from.path, node] }];
  }
  if (isBroadcaster(node)) return [{ graph: node.graph, node, slot: -1, path: from.path }];
  return [...outletsOf(node, from.path), ...(node.isVirtualNode ? gettersOf(use) : [])];
}

/** The same text for the same outlet, reached through the same subgraph nodes. */
export const keyOf = ({ graph, node, slot, path }) => [graph.id, node.id, slot, ...path.map(({ id }) => id)].join();

/** These uses and all that come after them, each once. The walk does not go on from one that `stopsAt` accepts. */
export function follow(uses, stopsAt = () => false) {
  const [found, seen] = [[...uses], new Set()];
  for (const use of found) {
    for (const outlet of stopsAt(use) ? [] : outletsAfter(use)) {
      const key = keyOf(outlet);
      if (!seen.has(key)) found.push(...usesOf(outlet));
      seen.add(key);
    }
  }
  return found;
}

/** Every use of the models that a node gives. */
export const usesAfter = (node) => follow(outletsOf(node).flatMap(usesOf));

export const isSampling = (use) => use.role === "samples";
export const reachesSampler = (use) => follow([use]).some(isSampling);
