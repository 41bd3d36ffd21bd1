// What the install lacks for Octavo's fast kernels, shown when the page opens.
import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";

app.registerExtension({
  name: "Octavo.Setup",
  async setup() {
    const { problems } = await (await api.fetchApi("/octavo/setup")).json();
    // With no `life` a toast stays until it is closed, so that its command can be copied.
    for (const detail of problems) app.extensionManager.toast.add({ severity: "warn", summary: "Octavo", detail });
  },
});
