// Toasts: the server's warnings, refusals and saved files, and what the commands did.
import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";
import { get } from "./requests.js";

const SECONDS = { info: 8, success: 20, warn: 20, error: 60 };
const [QUEUE_POLL_MS, QUEUE_PATIENCE_MS] = [100, 120_000];
const OUR_ERRORS = /\.Octavo\w*Error$/; // errors.py holds every subclass to such a name

/** `detail` is shown as plain text. */
export function toast(severity, summary, detail) {
  app.extensionManager.toast.add({ severity, summary, detail, life: SECONDS[severity] * 1000 });
}

/** The same command, which shows why it failed. */
export const reporting = (command) => async () => {
  try {
    await command();
  } catch (error) {
    toast("error", "Octavo", error.message);
  }
};

export async function warnIfNoGain() {
  const { obstacle } = await get("/octavo/machine").catch(() => ({}));
  if (obstacle) toast("warn", "This machine cannot gain from int8", obstacle);
  if (obstacle === undefined) {
    toast("info", "Octavo", "The server did not say whether its GPU can gain. Accelerate will, after a run.");
  }
}

let run;
const shown = new Set();

api.addEventListener("octavo.notice", ({ detail: { prompt_id, severity, summary, detail } }) => {
  if (run !== prompt_id) shown.clear();
  run = prompt_id;
  if (!shown.has(detail)) toast(severity, summary, detail);
  shown.add(detail);
});

// ComfyUI says only that a node threw an error. Ours may come from any node, such as a sampler that runs our model.
api.addEventListener("execution_error", ({ detail: { exception_type, exception_message } }) => {
  if (OUR_ERRORS.test(exception_type)) toast("error", "Octavo", exception_message.trim());
});

function showRefusals(nodeErrors) {
  const ours = Object.values(nodeErrors).filter((node) => node.class_type?.startsWith("Octavo"));
  for (const { type, details, extra_info } of ours.flatMap((node) => node.errors)) {
    if (type !== "custom_validation_failed") continue;
    toast("error", "Octavo", details.replace(`${extra_info.input_name} - `, ""));
  }
}

// It hides a node's reason for refusing to be queued too. No event tells of that, so its errors are watched until
// there are new ones or the workflow is queued.
let [watcher, deadline] = [undefined, 0];
api.addEventListener("promptQueued", () => (deadline = 0));
api.addEventListener("promptQueueing", () => {
  const before = app.extensionManager.lastNodeErrors;
  deadline = Date.now() + QUEUE_PATIENCE_MS;
  clearInterval(watcher);
  watcher = setInterval(() => {
    const errors = app.extensionManager.lastNodeErrors;
    const areNew = errors && errors !== before;
    if (areNew || Date.now() > deadline) clearInterval(watcher);
    if (areNew) showRefusals(errors);
  }, QUEUE_POLL_MS);
});
