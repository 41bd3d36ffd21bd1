// Changing the open workflow as the server advises, in one step that undo takes back.
//
// An end of a link is { node, slot }. At a subgraph's own input or output, `node` is its inputNode or outputNode.
import { app } from "../../scripts/app.js";
import { flatten } from "./flatten.js";
import { allGraphs } from "./graphs.js";
import { post } from "./requests.js";

export function originOf(graph, link) {
  return { node: link.originIsIoNode ? graph.inputNode : graph.getNodeById(link.origin_id), slot: link.origin_slot };
}

export function targetOf(graph, link) {
  return { node: link.targetIsIoNode ? graph.outputNode : graph.getNodeById(link.target_id), slot: link.target_slot };
}

/** The new link takes the place of the one that `to` had, and goes through the reroute point with the id `point`. */
export function connect(graph, from, to, point) {
  if (from.node === graph.inputNode) graph.inputs[from.slot].connect(to.node.inputs[to.slot], to.node, point);
  else if (to.node === graph.outputNode) graph.outputs[to.slot].connect(from.node.outputs[from.slot], from.node, point);
  else from.node.connect(from.slot, to.node, to.slot, point);
}

/** A saved workflow's link counter may be below its ids, and a new link would then replace an old one.
 * Subgraphs share the counter. ComfyUI raises the nodes' counter itself, as it loads them. */
function raiseLinkCounter() {
  const [{ state }, ids] = [app.rootGraph, allGraphs().flatMap(({ links }) => [...links.keys()])];
  state.lastLinkId = ids.reduce((last, id) => Math.max(last, id), state.lastLinkId);
}

/** Run `change` as one undo step, and return its result. */
export function asOneStep(change) {
  app.canvas.emitBeforeChange();
  try {
    raiseLinkCounter();
    return change();
  } finally {
    app.canvas.emitAfterChange();
    app.canvas.setDirty(true, true);
  }
}

/** What an answer of the server rests on. Opening a workflow, or undoing, makes its nodes and links anew. */
const structure = () =>
  allGraphs().flatMap(({ nodes, links }) => [...nodes, ...nodes.map(({ mode }) => mode), ...links.values()]);

let latest = Promise.resolve();

/** Send the workflow to `path`, and have `change` carry out the answer. Commands take turns, so each sees the last. */
export function editAsAdvised(path, change) {
  const edit = async () => {
    const before = structure();
    const [answer, after] = [await post(path, { prompt: await flatten() }), structure()];
    if (before.length !== after.length || before.some((each, index) => each !== after[index])) {
      throw Error("The workflow changed while the server looked at it. Choose the command again.");
    }
    return asOneStep(() => change(answer));
  };
  return (latest = latest.then(edit, edit));
}
