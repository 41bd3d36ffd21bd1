// The command "Accelerate this workflow". The server says which inputs get which node, and this finds the links.
import { app } from "../../scripts/app.js";
import { editAsAdvised } from "./editing.js";
import { allPlaces, trace } from "./flatten.js";
import { linkInto, nodeOf } from "./graphs.js";
import { insertInto } from "./insert.js";
import { toast, warnIfNoGain } from "./notices.js";

const SHARED = "A subgraph is used in several places that need different nodes, so part of that could not be added.";

function isLinked([id, name]) {
  const node = nodeOf(id);
  return node?.inputs?.some((input) => input.name === name && linkInto(node, input));
}

/** For each input with a link: its `hops`, and what it is to get, as text. `isReader` if it needs that. */
function routesFor(insertions) {
  const wishes = new Map();
  for (const { type, values, source, readers, followers } of insertions) {
    const wish = JSON.stringify({ type, values });
    // Use Everywhere may give the prompt links that the workflow lacks. The node then goes before its broadcaster.
    const needy = readers.some(isLinked) ? readers : followers;
    for (const use of [...readers, ...followers]) {
      wishes.set(String([use, source]), { wish, isReader: needy.includes(use) });
    }
  }
  const routeTo = (place, input) => {
    const { hops, source } = trace(place, input);
    return { hops, ...wishes.get(String([place.id, input.name, source])) };
  };
  return allPlaces().flatMap((place) => (place.node.inputs ?? []).map((input) => routeTo(place, input)));
}

/** The links that can take a node, with its description: all that they lead to, wherever their subgraph is used, is to
 * get the same. */
function freeLinks(routes) {
  const wishes = new Map();
  for (const { hops, wish } of routes) {
    for (const { link } of hops) wishes.set(link, !wishes.has(link) || wishes.get(link) === wish ? wish : undefined);
  }
  return new Map([...wishes].filter(([, wish]) => wish));
}

/** For each reader, the first hop that can take its node, if there is one. */
function firstFreeHops(readers, free) {
  for (;;) {
    const chosen = readers.map(({ hops }) => hops.find(({ link, isOn }) => isOn && free.has(link)));
    const isChosen = ({ link }) => chosen.some((hop) => hop?.link === link);
    // Where another use of a subgraph puts the node inside, a second one before it would be too many.
    const doubled = readers.map(({ hops }) => hops.filter(isChosen)).find((hops) => hops.length > 1);
    if (!doubled) return chosen;
    free.delete(doubled[0].link);
  }
}

function addNodes({ insertions, lines }) {
  const routes = routesFor(insertions);
  const [readers, free] = [routes.filter(({ isReader }) => isReader), freeLinks(routes)];
  const [hops, graphs] = [firstFreeHops(readers, free), []];
  for (const { graph, link } of hops.filter(Boolean)) {
    const wish = free.get(link);
    if (!wish) continue; // it went with an earlier link from the same output
    const isSibling = (other) => other.origin_id === link.origin_id && other.origin_slot === link.origin_slot;
    const links = [...graph.links.values()].filter((other) => free.get(other) === wish && isSibling(other));
    const { type, values } = JSON.parse(wish);
    for (const widget of insertInto(graph, links, type).widgets) widget.value = values[widget.name] ?? widget.value;
    for (const each of links) free.delete(each);
    graphs.push(graph);
  }
  return { graphs, lines: hops.every(Boolean) ? lines : [...lines, SHARED] };
}

export async function accelerateWorkflow() {
  const { graphs, lines } = await editAsAdvised("/octavo/placement", addNodes);
  if (!lines.length) return toast("warn", "Octavo changed nothing", "This workflow has no connected model loader.");
  if (graphs.some((graph) => graph !== app.rootGraph)) lines.push("Look inside the subgraph for what was added.");
  if (graphs.length) toast("success", "Octavo added its nodes", [...lines, "Ctrl+Z undoes it."].join("\n"));
  else toast("info", "Octavo changed nothing", lines.join("\n"));
  warnIfNoGain();
}
