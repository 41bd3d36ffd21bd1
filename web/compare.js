// The command "Compare with ComfyUI": the open workflow without and with Octavo, with both times and both pictures.
import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";
import { button, element, hideCard, showCard, stagesOf, verdictOf } from "./card.js";
import { runs } from "./runs.js";
import { get, post } from "./requests.js";

const TITLE = "Compare with ComfyUI";
const STEPS = ["ComfyUI alone, to warm up", "ComfyUI alone, timed", "With Octavo, to warm up", "With Octavo, timed"];
const VIDEO = /\.(mp4|webm|mkv|mov)$/i;
const POLL_MS = 2000; // in case a message is lost

const queued = new Set(); // the prompt ids of every comparison
let [queueing, isBusy] = [Promise.resolve(), false];

/** A run may end before the request that queued it is answered. */
export const isOfAComparison = (id) => queueing.then(() => queued.has(id));

async function cancel(ids) {
  await post("/queue", { delete: ids });
  for (const prompt_id of ids) await post("/interrupt", { prompt_id });
}

async function queueAll(sides, workflow, ids) {
  const preview = app.extensionManager.setting.get("Comfy.Execution.PreviewMethod") ?? "default";
  for (const { prompt, accelerate } of sides) {
    const extra_data = { octavo: { accelerate }, extra_pnginfo: { workflow } };
    if (preview !== "default") extra_data.preview_method = preview;
    const { prompt_id } = await post("/prompt", { client_id: api.clientId, prompt, extra_data });
    ids.push(prompt_id);
    queued.add(prompt_id);
  }
}

function queueChange() {
  return new Promise((resolve) => {
    api.addEventListener("status", resolve, { once: true });
    setTimeout(resolve, POLL_MS);
  });
}

/** Show the progress until these runs have left the queue, or one has failed. */
async function follow(ids) {
  const stop = button("Cancel", () => cancel(ids));
  for (let shown; !ids.some((id) => runs.get(id)?.succeeded === false); ) {
    const change = queueChange();
    const { queue_running, queue_pending } = await get("/queue");
    const step = ids.findIndex((id) => [...queue_running, ...queue_pending].some((item) => item[1] === id));
    if (step < 0) return;
    if (step !== shown) showCard(TITLE, element("p", {}, `Run ${step + 1} of ${ids.length}: ${STEPS[step]}.`), stop);
    shown = step;
    await change;
  }
}

/** The first picture or video of the same node in each run. One that is saved comes before a preview. */
function picturesOf(entries) {
  const fileIn = ({ outputs }, node) => (outputs[node]?.images ?? outputs[node]?.gifs)?.[0];
  const shared = Object.keys(entries[0].outputs).filter((node) => entries.every((entry) => fileIn(entry, node)));
  const node = shared.findLast((each) => fileIn(entries[0], each).type === "output") ?? shared.at(-1);
  return entries.map((entry) => {
    if (!node) return undefined;
    const { filename, subfolder = "", type } = fileIn(entry, node);
    const src = api.apiURL(`/view?${new URLSearchParams({ filename, subfolder, type })}`);
    if (VIDEO.test(filename)) return element("video", { src, controls: true, loop: true, muted: true, autoplay: true });
    return element("a", { href: src, target: "_blank" }, element("img", { src, alt: filename }));
  });
}

async function showResult(timed) {
  const entries = await Promise.all(timed.map(async (id) => (await get(`/history/${id}`))[id]));
  if (!entries.every((entry) => entry?.status.completed)) return hideCard(); // ComfyUI has said why
  const summarize = (id) => post("/octavo/summary", { prompt_id: id, against: timed[0] });
  const [summaries, pictures] = [await Promise.all(timed.map(summarize)), picturesOf(entries)];
  const longest = Math.max(...summaries.map(({ seconds }) => seconds));
  const sides = ["ComfyUI alone", "With Octavo"].map((name, side) => {
    const caption = element("figcaption", {}, `${name}: `, element("strong", {}, summaries[side].total));
    return element("figure", {}, caption, pictures[side], stagesOf(summaries[side], summaries[side].seconds / longest));
  });
  showCard(TITLE, verdictOf(summaries[1]), element("div", { className: "octavo-sides" }, ...sides));
}

/** `rerun` lists the nodes that are to run each time. Without it, all do that run a model. */
export async function compareWorkflow(rerun) {
  if (isBusy) throw Error("A comparison is running already.");
  const ids = [];
  isBusy = true;
  try {
    const { output: prompt, workflow } = await app.graphToPrompt();
    const { runs: sides } = await post("/octavo/comparison", { prompt, rerun });
    const sending = queueAll(sides, workflow, ids);
    queueing = sending.catch(() => {});
    await sending;
    await follow(ids);
    await post("/queue", { delete: ids }); // those after one that failed
    await showResult([ids[1], ids[3]]);
  } catch (error) {
    hideCard();
    await cancel(ids);
    throw error;
  } finally {
    isBusy = false;
  }
}
