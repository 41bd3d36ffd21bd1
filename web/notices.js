// Toasts: the server's warnings and saved files, and what the menu command did.
import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";

const SECONDS = { info: 8, success: 20, warn: 20 };

/** `detail` is shown as plain text. */
export function toast(severity, summary, detail) {
  app.extensionManager.toast.add({ severity, summary, detail, life: SECONDS[severity] * 1000 });
}

let run;
const shown = new Set();

api.addEventListener("octavo.notice", ({ detail: { prompt_id, severity, summary, detail } }) => {
  if (run !== prompt_id) shown.clear();
  run = prompt_id;
  if (!shown.has(detail)) toast(severity, summary, detail);
  shown.add(detail);
});
