// Save Model's prefix takes %date:yyyy-MM-dd% and %Node.widget%, which ComfyUI expands only for its own save nodes.
import { app } from "../../scripts/app.js";

app.registerExtension({
  name: "octavo.save",
  nodeCreated(node) {
    const expand = window.comfyAPI?.utils?.applyTextReplacements;
    if (node.comfyClass !== "OctavoSaveModel" || !expand) return;
    const prefix = node.widgets.find((widget) => widget.name === "filename_prefix");
    prefix.serializeValue = () => expand(app, prefix.value);
  },
});
