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

/** The nodes that stand for a subgraph. There are none for the workflow's own graph. */
export const instancesOf = (graph) => allNodes().filter((node) => node.subgraph === graph);

/** Whether a node runs: neither it nor the subgraph around it is muted or bypassed. */
export function isOn(node) {
  return node.mode === LiteGraph.ALWAYS && (node.graph === app.rootGraph || instancesOf(node.graph).some(isOn));
}

/** The link that ComfyUI sends for an input. A subgraph's own `getInputLink` answers for its outputs instead. */
export function linkInto(node, input) {
  const slot = node.inputs?.indexOf(input) ?? -1;
  return slot < 0 ? null : LiteGraph.LGraphNode.prototype.getInputLink.call(node, slot);
}

/** A widget's values. A subgraph's own widget overrides the one inside it, in each place that uses the subgraph. */
export function valuesOf(node, name) {
  const input = node.inputs?.find(({ widget }) => widget?.name === name);
  const outer = linkInto(node, input)?.resolve(node.graph).subgraphInput;
  const overrides = outer ? instancesOf(node.graph).flatMap((instance) => valuesOf(instance, outer.name)) : [];
  const own = (node.widgets ?? []).filter((widget) => widget.name === name).map((widget) => widget.value);
  return [...new Set(overrides.length ? overrides : own)];
}
