// The open workflow as a prompt, and the links in the workflow that each of the prompt's links stands for.
//
// A place, { id, node, path, isOn }, is a node inside the subgraph nodes of `path`. A node in a subgraph that is used
// twice has two places. A hop, { graph, link, isOn }, is one link on the way from an output to an input.
import { app } from "../../scripts/app.js";
import { isOurs, linkInto } from "./graphs.js";

const [MUTED, BYPASSED] = [2, 4]; // a node's modes
const MOST_HOPS = 1000; // links may form a ring

const runs = (node) => node.mode !== MUTED && node.mode !== BYPASSED;
const graphOf = (path) => path.at(-1)?.subgraph ?? app.rootGraph;
const placeOf = (node, path) => {
  const nodes = [...path, node];
  return { id: nodes.map(({ id }) => id).join(":"), node, path, isOn: nodes.every(runs) };
};

function everyPlace(path = []) {
  const inside = (node) => (node.subgraph ? everyPlace([...path, node]) : [placeOf(node, path)]);
  return graphOf(path).nodes.flatMap(inside);
}

/** The places of the nodes that the server runs, or would if they were switched on. */
export const allPlaces = () => everyPlace().filter(({ node }) => !node.isVirtualNode);

/** The input that ComfyUI passes on in place of a bypassed node's output. */
function bypassInput({ inputs, outputs }, slot, type) {
  const fits = (input) => [outputs[slot].type, type].every((other) => LiteGraph.isValidConnection(input.type, other));
  if (type === "*") return inputs[slot] ?? inputs[0];
  if (inputs[slot] && fits(inputs[slot])) return inputs[slot];
  return inputs.find((input) => input.type === type) ?? inputs.find(fits);
}

/** One step back from an output: the `link` before it with its `path`, another `output`, or nothing at the source. */
function stepBack({ node, slot, path }, type) {
  if (node.mode === BYPASSED && !isOurs(node)) {
    return { link: linkInto(node, bypassInput(node, slot, type)), path };
  }
  if (node.subgraph) return { link: node.subgraph.outputs[slot]?.getLinks()[0], path: [...path, node] };
  if (!node.isVirtualNode) return undefined;
  const source = node.resolveVirtualOutput?.(slot); // a Get node whose Set node is in another graph
  if (!source) return { link: node.getInputLink(slot), path };
  const paths = everyPlace().flatMap((place) => place.path.map((_, end) => place.path.slice(0, end + 1)));
  return { output: { ...source, path: paths.find((each) => graphOf(each) === source.node.graph) ?? [] } };
}

/** Where an input gets its value: from `source`, as a prompt writes a link, or as the `value` of a subgraph node's
 * widget. `hops` lead from there to the input. Muted nodes count as sources, and so do ours when bypassed. */
export function trace({ node, path }, input) {
  const hops = [];
  let link = linkInto(node, input);
  while (link && hops.length < MOST_HOPS) {
    hops.unshift({ graph: graphOf(path), link, isOn: path.every(runs) });
    if (link.originIsIoNode) {
      const [outer, entry] = [path.at(-1), path.at(-1).inputs[link.origin_slot]];
      [link, path] = [linkInto(outer, entry), path.slice(0, -1)];
      if (!link) return { hops, value: outer.widgets?.find(({ name }) => name === entry?.name)?.value };
      continue;
    }
    let output = { node: graphOf(path).getNodeById(link.origin_id), slot: link.origin_slot, path };
    if (!output.node) break;
    let step = stepBack(output, input.type);
    if (step?.output) [output, step] = [step.output, stepBack(step.output, input.type)];
    if (!step) {
      const { id, isOn } = placeOf(output.node, output.path);
      return { hops, source: [id, output.slot], isOn };
    }
    ({ link, path } = step);
  }
  return { hops };
}

function entryOfSwitchedOff({ node }) {
  const widgets = (node.widgets ?? []).filter(({ value }) => ["string", "number", "boolean"].includes(typeof value));
  const inputs = Object.fromEntries(widgets.map(({ name, value }) => [name, value]));
  return { class_type: node.comfyClass ?? node.type, inputs, _meta: { title: node.title, octavo_off: true } };
}

/** The prompt that Run would send, with the muted and bypassed nodes as well, which are marked. */
export async function flatten() {
  const { output: prompt } = await app.graphToPrompt();
  for (const place of allPlaces()) {
    if (!place.isOn || !prompt[place.id]) prompt[place.id] = entryOfSwitchedOff(place);
    prompt[place.id].class_type ??= place.node.type; // of a node that the server lacks
    for (const input of place.node.inputs ?? []) {
      const { source, value, isOn } = trace(place, input);
      if (source && !(place.isOn && isOn)) prompt[place.id].inputs[input.name] = source;
      if (value !== undefined && !place.isOn) prompt[place.id].inputs[input.name] = value;
    }
  }
  return prompt;
}
