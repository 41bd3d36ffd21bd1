// ComfyUI shows a node's text only for its own nodes. This gives ours a text box, and a size that fits their picture.
import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";
import { nodeOf } from "./graphs.js";

// `lines` is the box's height. Without `size` the node has no picture, and the box grows with it.
const NODES = {
  OctavoAccelerate: { lines: 6, hint: "After sampling: the time a step, what was fused, and which attention ran." },
  OctavoAccelerateCLIP: { lines: 4, hint: "After a run: which layers were taken, and which were left." },
  OctavoAccelerateVAE: { lines: 4, hint: "After decoding: the time taken, and what was fused." },
  OctavoSaveModel: { lines: 7, hint: "After saving: the file's name, and what it kept." },
  OctavoBenchmark: { lines: 8, size: [620, 700], hint: "The figures, to paste into a bug report." },
  OctavoCompare: { lines: 3, size: [620, 400], hint: "PSNR and SSIM." },
  OctavoReport: { lines: 10, size: [600, 760], table: true, hint: "The totals, and a line for every layer." },
};
const [LINE, PADDING, WIDTH] = [17, 26, 340];
const NAME = "octavo_text";

function addTextBox(node, { lines, size, table, hint }) {
  const box = document.createElement("textarea");
  const height = lines * LINE + PADDING;
  Object.assign(box, { readOnly: true, placeholder: hint, wrap: table ? "off" : "soft", rows: lines });
  box.className = "comfy-multiline-input octavo-text";
  Object.assign(box.style, { fontSize: "14px", lineHeight: `${LINE}px`, fontFamily: table ? "monospace" : "inherit" });
  const options = { serialize: false, getMinHeight: () => height, ...(size && { getMaxHeight: () => height }) };
  // It is no input, so it goes into neither the prompt nor the saved workflow.
  node.addDOMWidget(NAME, NAME, box, options).serialize = false;
  node.setSize(size ?? [WIDTH, node.computeSize()[1]]);
}

// Nodes 2.0 takes each turn of the wheel for the canvas, before it reaches our box.
function keepWheel(event) {
  const box = event.target;
  if (!box.matches?.(".octavo-text") || event.ctrlKey || event.metaKey) return;
  if (box.scrollHeight > box.clientHeight || box.scrollWidth > box.clientWidth) event.stopPropagation();
}
window.addEventListener("wheel", keepWheel, { capture: true, passive: true });

function showText(node, output) {
  const box = node?.widgets?.find((widget) => widget.name === NAME)?.element;
  if (box && output?.text) box.value = output.text.join("\n");
}

const forgotten = new WeakMap(); // by node, the text that was last taken off it

/** Take the results off these nodes, and out of what ComfyUI hands back on a change of tab. */
function forget(isStale) {
  for (const [id, output] of Object.entries(app.nodeOutputs)) {
    const node = nodeOf(id);
    if (!output?.text?.length || !Object.hasOwn(NODES, node?.comfyClass ?? "") || !isStale(node)) continue;
    forgotten.set(node, output.text.join("\n"));
    output.text = [];
    showText(node, output);
  }
}

const ranThisTime = new Set();
api.addEventListener("execution_start", () => ranThisTime.clear());
for (const event of ["execution_error", "execution_interrupted"]) {
  api.addEventListener(event, ({ detail }) => {
    const isThisWorkflow = nodeOf(detail.node_id)?.comfyClass === detail.node_type;
    if (isThisWorkflow) forget((node) => !ranThisTime.has(node));
  });
}
// A workflow that ComfyUI refuses never starts, and must not look saved either.
api.addEventListener("promptQueueing", () => forget((node) => node.comfyClass === "OctavoSaveModel"));
// A cached run may end before its request is answered. Newer front ends then drop its results, so ours is put back.
api.addEventListener("executed", ({ detail: { node: id, output } }) => {
  const node = nodeOf(id);
  if (!forgotten.has(node) || forgotten.get(node) !== output?.text?.join?.("\n")) return;
  if (app.nodeOutputs[id]) app.nodeOutputs[id].text = output.text;
  showText(node, output);
});

app.registerExtension({
  name: "octavo.text",
  nodeCreated(node) {
    if (!Object.hasOwn(NODES, node.comfyClass ?? "")) return;
    addTextBox(node, NODES[node.comfyClass]);
    const executed = node.onExecuted;
    node.onExecuted = function (output) {
      executed?.call(this, output);
      ranThisTime.add(this);
      showText(this, output);
    };
  },
  // ComfyUI makes the nodes anew on a change of tab and on undo, and then hands back their outputs.
  onNodeOutputsUpdated(outputs) {
    for (const [id, output] of Object.entries(outputs)) showText(nodeOf(id), output);
  },
});
