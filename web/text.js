// ComfyUI shows a node's text only for its own nodes. This shows Report's and Compare's under their pictures.
import { app } from "../../scripts/app.js";

const NODES = ["OctavoReport", "OctavoCompare"];
const HEIGHT = 140;

function textBox(node) {
  const existing = node.widgets?.find((widget) => widget.name === "octavo_text");
  if (existing) return existing.element;
  const box = document.createElement("textarea");
  Object.assign(box, { readOnly: true, wrap: "off", className: "comfy-multiline-input octavo-text" });
  box.style.fontFamily = "monospace";
  const size = { getMinHeight: () => HEIGHT, getMaxHeight: () => HEIGHT };
  // It is no input, so it goes into neither the prompt nor the saved workflow.
  node.addDOMWidget("octavo_text", "octavo_text", box, { ...size, serialize: false }).serialize = false;
  return box;
}

app.registerExtension({
  name: "octavo.text",
  nodeCreated(node) {
    if (!NODES.includes(node.comfyClass)) return;
    const executed = node.onExecuted;
    node.onExecuted = function (output) {
      executed?.call(this, output);
      if (output.text) textBox(this).value = output.text.join("\n");
    };
  },
});
