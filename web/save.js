// Save Model's prefix takes %date:yyyy-MM-dd% and %Node.widget%. ComfyUI expands them only for its own save nodes,
// and offers extensions no way to do it but a deprecated one.
import { app } from "../../scripts/app.js";
import { allNodes } from "./graphs.js";

const DATE = "date:";
const NOT_IN_FILE_NAMES = /[/\\?<>:*|"\x00-\x1F\x7F]/g;

function formatDate(pattern, now) {
  const time = { h: now.getHours(), m: now.getMinutes(), s: now.getSeconds() };
  const fields = { M: now.getMonth() + 1, d: now.getDate(), ...time };
  return pattern.replace(/yyyy|yy|([Mdhms])\1?/g, (field, letter) =>
    letter ? String(fields[letter]).padStart(field.length, "0") : String(now.getFullYear()).slice(-field.length),
  );
}

/** The value of "Node.widget", if there is one. A node goes by its name for search and replace, or else its title. */
function widgetText(reference) {
  const [name, widgetName, ...rest] = reference.split(".");
  const nodes = rest.length ? [] : allNodes();
  const named = nodes.find((node) => node.properties?.["Node name for S&R"] === name);
  const node = named ?? nodes.find(({ title }) => title === name);
  const widget = node?.widgets?.find((each) => each.name === widgetName);
  return widget && String(widget.value ?? "").replace(NOT_IN_FILE_NAMES, "_");
}

/** What is not known here stays, since the server expands some more, such as %year%. */
function expand(prefix) {
  return prefix.replace(/%([^%]+)%/g, (whole, text) =>
    text.startsWith(DATE) ? formatDate(text.slice(DATE.length), new Date()) : (widgetText(text) ?? whole),
  );
}

app.registerExtension({
  name: "octavo.save",
  nodeCreated(node) {
    if (node.comfyClass !== "OctavoSaveModel") return;
    const prefix = node.widgets.find((widget) => widget.name === "filename_prefix");
    prefix.serializeValue = () => (typeof prefix.value === "string" ? expand(prefix.value) : prefix.value);
  },
});
