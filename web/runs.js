// This page's runs, from the server's messages.
import { api } from "../../scripts/api.js";
import { nodeOf } from "./graphs.js";

const KEPT = 64; // runs
const ADDED = /octavo_added_/; // in the id of a node that the setting added

/** By prompt id: { texts, succeeded, usedAdded }. `texts` are those of our Accelerate nodes, which may be out of sight.
 * `succeeded` is undefined until the end. `usedAdded` says that a node which the setting added has given its result. */
export const runs = new Map();
export const whenRunEnds = new Set(); // each is called with the prompt's id

api.addEventListener("execution_start", ({ detail: { prompt_id } }) => {
  runs.set(prompt_id, { texts: new Map() });
  if (runs.size > KEPT) runs.delete(runs.keys().next().value);
});

api.addEventListener("executed", ({ detail: { prompt_id, node: id, output } }) => {
  const isOurs = ADDED.test(id) || nodeOf(id)?.comfyClass?.startsWith("OctavoAccelerate");
  if (isOurs && output?.text?.length) runs.get(prompt_id)?.texts.set(id, output.text.join("\n"));
});

for (const [event, list] of Object.entries({ execution_cached: "nodes", execution_error: "executed" })) {
  api.addEventListener(event, ({ detail }) => {
    const run = runs.get(detail.prompt_id);
    if (run) run.usedAdded ||= detail[list]?.some((id) => ADDED.test(id));
  });
}

for (const event of ["execution_success", "execution_error", "execution_interrupted"]) {
  api.addEventListener(event, ({ detail: { prompt_id } }) => {
    if (!runs.has(prompt_id)) return; // another page's, or it began before this page opened
    runs.get(prompt_id).succeeded = event === "execution_success";
    for (const listener of whenRunEnds) listener(prompt_id);
  });
}
