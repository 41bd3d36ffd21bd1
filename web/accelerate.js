// The menu command "Accelerate this workflow".
import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";
import { insertAfter } from "./insert.js";
import { toast } from "./notices.js";
import { planWorkflow } from "./placement.js";
import { ACCELERATE } from "./readers.js";

const [COMMAND, LABEL] = ["Octavo.AccelerateWorkflow", "Accelerate this workflow"];
const PATIENCE_MS = 60_000; // the server may have to import Triton while it samples

function addNodes(places) {
  app.canvas.emitBeforeChange(); // one undo step
  try {
    for (const { outlet, uses, values } of places) {
      const links = uses.map((use) => use.link);
      const node = insertAfter(outlet, links, ACCELERATE);
      for (const widget of node.widgets) widget.value = values[widget.name] ?? widget.value;
    }
  } finally {
    app.canvas.emitAfterChange();
    app.canvas.setDirty(true, true);
  }
}

async function warnIfNoGain() {
  try {
    const reply = await api.fetchApi("/octavo/machine", { signal: AbortSignal.timeout(PATIENCE_MS) });
    if (!reply.ok) throw Error(reply.statusText);
    const { obstacle } = await reply.json();
    if (obstacle) toast("warn", "This machine cannot gain from int8", obstacle);
  } catch {
    toast("info", "Octavo", "The server did not say whether its GPU can gain. Accelerate will, after a run.");
  }
}

/** It never waits, so the workflow cannot change between the plan and the edit. */
function accelerateWorkflow() {
  const { places, lines } = planWorkflow();
  if (!lines.length) return toast("warn", LABEL, "This workflow has no connected diffusion model loader.");
  if (places.length) {
    addNodes(places);
    if (places.some(({ outlet }) => outlet.graph !== app.rootGraph)) lines.push("Accelerate is inside the subgraph.");
    toast("success", "Octavo added Accelerate", [...lines, "Ctrl+Z undoes it."].join("\n"));
  } else {
    toast("info", "Octavo changed nothing", lines.join("\n"));
  }
  warnIfNoGain();
}

app.registerExtension({
  name: "octavo.accelerate",
  commands: [{ id: COMMAND, label: LABEL, icon: "pi pi-bolt", function: accelerateWorkflow }],
  menuCommands: [{ path: ["Octavo"], commands: [COMMAND] }],
  getCanvasMenuItems: () => [{ content: LABEL, callback: () => app.extensionManager.command.execute(COMMAND) }],
});
