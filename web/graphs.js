// Finding nodes in a workflow and its subgraphs.
import { app } from "../../scripts/app.js";

/** The open workflow's graph, and each subgraph that it uses. */
export function allGraphs(graph = app.rootGraph, found = new Set()) {
  found.add(graph);
  for (const node of graph.nodes) if (node.subgraph && !found.has(node.subgraph)) allGraphs(node.subgraph, found);
  return [...found];
}

/** The node that the server calls `id`. "57:3" is node 3 inside the subgraph of node 57. */
export function nodeOf(id) {
  const path = String(id).split(":");
  const last = path.pop();
  const inside = (graph, step) => graph?.getNodeById(step)?.subgraph ?? app.rootGraph.subgraphs.get(step);
  return path.reduce(inside, app.rootGraph)?.getNodeById(last);
}

export const allNodes = () => allGraphs().flatMap((graph) => graph.nodes);

export const isOurs = (node) => Boolean(node.type?.startsWith("Octavo"));

/** The link that ComfyUI sends for an input. A subgraph's own `getInputLink` answers for its outputs instead. */
export function linkInto(node, input) {
  const slot = node.inputs?.indexOf(input) ?? -1;
  return slot < 0 ? null : LiteGraph.LGraphNode.prototype.getInputLink.call(node, slot);
}
