// Where Accelerate belongs in the open workflow, and how it should be set. Nothing here edits the workflow.
import { allNodes, isOn, linkInto, valuesOf } from "./graphs.js";
import {
  follow,
  isSampling,
  keyOf,
  outletsAfter,
  outletsOf,
  reachesSampler,
  slotOf,
  usesAfter,
  usesOf,
} from "./model_flow.js";
import { ACCELERATE, isModel, isOptional, QUANTIZERS } from "./readers.js";

const MODEL_FILE = /\.(safetensors|sft|gguf|ckpt|pt|pth|bin)$/i;
const SETS_PRECISION = [...QUANTIZERS, "OctavoLoadDiffusionModel", "OctavoLoadCheckpoint"];

const listed = (names) => [...new Set(names)].join(", ");
const isKeeping = (use) => use.role === "keeps";
const isQuantizer = (use) => QUANTIZERS.includes(use.node?.type);
const isAccelerate = (use) => use.node?.type === ACCELERATE;
const givesModel = (outlet) => outlet.slot >= 0 && isModel(slotOf(outlet));

function namesOf(uses) {
  return listed(uses.map(({ node, input }) => node.title + (input.name === "stock_model" ? "'s stock_model" : "")));
}

/** The connected outputs at which models start. Not those that unpack a model from a bundle, or switch between two. */
function sources() {
  const isUnused = (node, input) => isOptional(node, input) && !linkInto(node, input); // as a loader's model_override
  const takesModel = (node) => node.inputs?.some((input) => isModel(input) && !isUnused(node, input));
  const makers = allNodes().filter((node) => !node.subgraph && !node.isVirtualNode && !takesModel(node));
  const outlets = makers.flatMap((node) => outletsOf(node)).filter(givesModel);
  const reached = new Set(follow(outlets.flatMap(usesOf)).map((use) => use.node));
  return outlets.filter((outlet) => !reached.has(outlet.node) && usesOf(outlet).length > 0);
}

/** The switches between loaders that are worked by muting all but one. An Accelerate straight before one would fail
 * with its loader muted, so it goes after. Not if an Octavo node is before it, as the settings then differ. */
function loaderSwitches(starts) {
  const isSwitch = ({ node, input, role }) =>
    node && role === "indifferent" && isOptional(node, input) && node.outputs?.some(isModel);
  const switchesIn = (uses) => [...new Set(uses.filter(isSwitch).map((use) => use.node))];
  const reached = starts.flatMap((start) => switchesIn(follow(usesOf(start))));
  const ours = allNodes().filter((node) => [ACCELERATE, ...SETS_PRECISION].includes(node.type));
  const afterOurs = switchesIn(ours.flatMap(usesAfter));
  return reached.filter((node, index) => reached.indexOf(node) < index && !afterOurs.includes(node));
}

/** A loader's files, or its title if it names none or gives several models. */
function labelOf(loader) {
  const filesIn = ({ name }) => valuesOf(loader, name).filter((value) => MODEL_FILE.test(value));
  const files = (loader.widgets ?? []).map(filesIn).find((names) => names.length > 0);
  return files && loader.outputs.filter(isModel).length === 1 ? listed(files) : loader.title;
}

/** The Octavo loaders and quantizers before a use. The user has chosen a precision on them. */
function choosersBefore({ node, input }) {
  const choosers = allNodes().filter((each) => SETS_PRECISION.includes(each.type));
  return choosers.filter((each) => usesAfter(each).some((use) => use.node === node && use.input === input));
}

/** The values for an Accelerate that feeds this use, and the words for them. */
function settingsFor(use) {
  const choosers = choosersBefore(use);
  const wantsFloat = choosers.some((node) => valuesOf(node, "activations").includes("float"));
  const values = { precision: choosers.length ? "as_saved" : "int8", attention: wantsFloat ? "fastest" : "8-bit" };
  const kept = `at as_saved, which keeps the precision set on ${listed(choosers.map((node) => node.title))}`;
  const attention = wantsFloat ? "exact attention, as its activations are float" : "8-bit attention for long sequences";
  return { values, words: `${choosers.length ? kept : "at int8"}, with ${attention}` };
}

/** The earliest outlets from which some links lead to samplers and to no use that `comesFirst`, with those uses. */
function placesFrom(outlet, comesFirst, seen = new Set()) {
  if (seen.has(keyOf(outlet))) return [];
  seen.add(keyOf(outlet));
  // An edit inside a subgraph shows in every place that uses it, so the path is left out.
  const mayChange = (use) => !follow([{ ...use, from: { ...outlet, path: [] } }]).some(comesFirst);
  const uses = usesOf(outlet);
  const free = givesModel(outlet) ? uses.filter(mayChange) : [];
  const mixed = uses.filter((use) => !free.includes(use) && !isSampling(use) && reachesSampler(use));
  const later = mixed.flatMap(outletsAfter).flatMap((next) => placesFrom(next, comesFirst, seen));
  return free.some(reachesSampler) ? [{ outlet, uses: free, ...settingsFor(free[0]) }, ...later] : later;
}

function aboutAccelerate(use) {
  if (!isOn(use.node)) return "its Accelerate node is switched off";
  const isAsSaved = valuesOf(use.node, "precision").includes("as_saved") && !choosersBefore(use).some(isOn);
  return isAsSaved ? "its Accelerate is at as_saved; set its precision to int8 for full speed" : "already accelerated";
}

function aboutPlace({ outlet, words }, loader) {
  const where = outlet.node === outlet.graph.inputNode ? ` inside ${outlet.graph.name}` : ` after ${outlet.node.title}`;
  return `added Accelerate${outlet.node === loader ? "" : where} ${words}`;
}

/** For one source: the `places` that get Accelerate, and `words` for the user. */
function planFor(source, switches) {
  const first = usesOf(source);
  const all = follow(first);
  const [samplers, keepers] = [all.filter(isSampling), all.filter((use) => isKeeping(use) && !isQuantizer(use))];
  if (!samplers.length) {
    const why = keepers.length ? `goes to ${namesOf(keepers)} and to no sampler` : "reaches no sampler";
    return { places: [], words: [`left alone, as it ${why}`] };
  }
  if (!isOn(source.node)) return { places: [], words: ["left alone, as its loader is switched off"] };

  // A sampler that the user has led past Octavo's nodes is there to compare with, so it stays as it is.
  const accelerates = all.filter((use) => isAccelerate(use) && reachesSampler(use));
  const quantizers = all.filter((use) => isQuantizer(use) && reachesSampler(use));
  const last = quantizers.filter(({ node }) => !usesAfter(node).some((use) => isQuantizer(use) && reachesSampler(use)));
  const [places, words] = [[], accelerates.map(aboutAccelerate)];
  if (!accelerates.length) {
    const starts = last.length ? last.filter(({ node }) => isOn(node)).flatMap(outletsAfter) : [source];
    const comesFirst = (use) => isKeeping(use) || (switches.includes(use.node) && reachesSampler(use));
    places.push(...starts.flatMap((outlet) => placesFrom(outlet, comesFirst)));
    words.push(...places.map((place) => aboutPlace(place, source.node)));
    words.push(...last.filter(({ node }) => !isOn(node)).map(({ node }) => `its ${node.title} node is switched off`));
  }
  if (!words.length) {
    return { places, words: [`left alone, as no place before its sampler spares ${namesOf(all.filter(isKeeping))}`] };
  }

  const links = places.flatMap(({ uses }) => uses.map((use) => use.link));
  const isCovered = (use) => isAccelerate(use) || links.includes(use.link);
  const unchanged = follow(first, isCovered).filter((use) => !isCovered(use) && !isQuantizer(use));
  const left = unchanged.filter((use) => isSampling(use) || (places.length && isKeeping(use)));
  if (left.length && (places.length || accelerates.length)) words.push(`it goes to ${namesOf(left)} as before`);
  if (places.length && !samplers.some(({ node }) => isOn(node))) words.push("its sampler is switched off");
  return { places, words };
}

/** The places for Accelerate, each { outlet, uses, values }, and a line for the user about each model. */
export function planWorkflow() {
  const [places, lines] = [new Map(), new Set()];
  const starts = sources();
  const switches = loaderSwitches(starts);
  for (const source of starts) {
    const plan = planFor(source, switches);
    for (const place of plan.places) places.set(slotOf(place.outlet), place); // two models may share one
    lines.add(`${labelOf(source.node)}: ${[...new Set(plan.words)].join("; ")}.`);
  }
  return { places: [...places.values()], lines: [...lines] };
}
