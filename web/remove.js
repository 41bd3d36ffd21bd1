// The command "Remove Octavo from this workflow". The server says what takes each node's place.
import { connect, editAsAdvised, originOf, targetOf } from "./editing.js";
import { allPlaces } from "./flatten.js";
import { allNodes, isOurs, linkInto } from "./graphs.js";
import { toast } from "./notices.js";
import { isExempt, isOn } from "./setting.js";

const STILL_ON = '"Accelerate every workflow" is on. To run this workflow without Octavo, exempt it.';

const inputNamed = (node, name) => node.inputs.find((input) => input.name === name);
const widgetNamed = (node, name) => node.widgets?.find((widget) => widget.name === name);

/** A saved workflow may hold links that their inputs no longer know of, so each is checked at its far end. */
function linksFrom(node, slot) {
  const { graph } = node;
  const leaves = (link) => String(link.origin_id) === String(node.id) && link.origin_slot === slot;
  const isLive = (link) => {
    if (link.targetIsIoNode) return graph.outputs[link.target_slot]?.getLinks()[0] === link;
    const target = graph.getNodeById(link.target_id);
    return target?.inputs?.some((input) => linkInto(target, input) === link);
  };
  return [...graph.links.values()].filter((link) => leaves(link) && isLive(link));
}

const allLinksFrom = (node) => (node.outputs ?? []).flatMap((_, slot) => linksFrom(node, slot));

/** ComfyUI has no link from a subgraph's input straight to its output, so that one needs a Reroute. */
function rerouted(node, source) {
  const reroute = LiteGraph.createNode("Reroute");
  reroute.pos = [...node.pos];
  node.graph.add(reroute);
  connect(node.graph, source, { node: reroute, slot: 0 });
  return { node: reroute, slot: 0 };
}

function bridge(node, { input }) {
  const [{ graph }, into, links] = [node, linkInto(node, inputNamed(node, input)), linksFrom(node, 0)];
  if (!into) return;
  const isStraight = into.originIsIoNode && links.some((link) => link.targetIsIoNode);
  const source = isStraight ? rerouted(node, originOf(graph, into)) : originOf(graph, into);
  for (const link of links) connect(graph, source, targetOf(graph, link), link.parentId);
}

function replace(node, { type, renames, values }) {
  const [{ graph }, stock] = [node, LiteGraph.createNode(type)];
  const title = node.title === node.constructor.title ? stock.title : node.title;
  Object.assign(stock, { title, pos: [...node.pos], mode: node.mode, color: node.color, bgcolor: node.bgcolor });
  stock.flags = { ...node.flags }; // collapsed, pinned
  if (node.properties.models) stock.properties.models = node.properties.models; // from which ComfyUI offers downloads
  graph.add(stock);
  for (const [name, value] of Object.entries(values)) widgetNamed(stock, name).value = value;
  for (const [name, old] of Object.entries(renames).filter(([name]) => widgetNamed(stock, name))) {
    widgetNamed(stock, name).value = widgetNamed(node, old).value;
    const link = linkInto(node, inputNamed(node, old));
    if (link) connect(graph, originOf(graph, link), { node: stock, slot: stock.findInputSlot(name) });
  }
  for (const link of allLinksFrom(node)) {
    connect(graph, { node: stock, slot: link.origin_slot }, targetOf(graph, link), link.parentId);
  }
}

/** Also from the subgraph node, the widgets that only set this node. */
function takeOut(node) {
  const { graph } = node;
  const links = node.inputs.filter(({ widget }) => widget).map((input) => linkInto(node, input));
  const entries = new Set(links.filter((link) => link?.originIsIoNode).map((link) => graph.inputs[link.origin_slot]));
  graph.remove(node);
  for (const entry of entries) if (!entry.getLinks().length) graph.removeInput(entry);
}

/** A subgraph node's widget is reset when the link behind it changes. Returns a function that puts the values back. */
function rememberSubgraphWidgets() {
  const valuesOf = (node) => (node.widgets ?? []).map(({ name, value }) => ({ node, name, value }));
  const kept = allNodes().flatMap((node) => (node.subgraph ? valuesOf(node) : []));
  return () => {
    for (const { node, name, value } of kept) {
      const widget = widgetNamed(node, name);
      if (widget && widget.value !== value) widget.value = value;
    }
  };
}

/** One step for each node. In a subgraph that is used twice, it stays unless both places agree. */
function stepsByNode(steps) {
  const byNode = new Map();
  for (const { id, node } of allPlaces().filter(({ id }) => steps[id])) {
    const [step, other] = [steps[id], byNode.get(node) ?? steps[id]];
    const clash = { action: "keep", why: "the uses of its subgraph would need different loaders" };
    const agreed = JSON.stringify(step) === JSON.stringify(other) ? step : clash;
    byNode.set(node, [other, step].find(({ action }) => action === "keep") ?? agreed);
  }
  return byNode;
}

function lossOf({ graph, title }, link) {
  if (!link.targetIsIoNode) return `${targetOf(graph, link).node.title} has lost its input from ${title}.`;
  return `${graph.name} has lost its output from ${title}.`;
}

function removeNodes({ steps }) {
  const [removed, lines, restore] = [[], [], rememberSubgraphWidgets()];
  for (const [node, step] of stepsByNode(steps)) {
    if (step.action === "keep") {
      lines.push(`${node.title} stays: ${step.why}.`);
      continue;
    }
    if (step.action === "bridge") bridge(node, step);
    if (step.action === "replace") replace(node, step);
    for (const link of allLinksFrom(node)) lines.push(lossOf(node, link));
    removed.push(step.action === "replace" ? `${node.title}, for ComfyUI's loader` : node.title);
    takeOut(node);
  }
  restore();
  return { removed: [...new Set(removed)], lines };
}

export async function removeOctavo() {
  const { removed, lines } = await editAsAdvised("/octavo/removal", removeNodes);
  const more = isOn() && !isExempt() && !allNodes().some(isOurs) ? [STILL_ON] : [];
  if (!removed.length) {
    const why = lines.length ? lines : ["This workflow has no Octavo node."];
    return toast("info", "Octavo changed nothing", [...why, ...more].join("\n"));
  }
  const said = [`Removed: ${removed.join("; ")}.`, ...lines, ...more, "Ctrl+Z undoes it."];
  toast(lines.length ? "warn" : "success", "Octavo removed its nodes", said.join("\n"));
}
