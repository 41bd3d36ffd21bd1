// The front end shows no text from an extension's nodes, so say which file Save Model wrote.
import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";

api.addEventListener("executed", ({ detail: { display_node, output } }) => {
  if (app.graph.getNodeById(display_node)?.type === "OctavoSaveModel") {
    const detail = `output/diffusion_models: ${output.text[0]}`;
    app.extensionManager.toast.add({ severity: "success", summary: "Octavo saved the model", detail, life: 15000 });
  }
});
