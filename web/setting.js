// The setting "Accelerate every workflow", which the server reads at each prompt, and exempting a workflow from it.
import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";
import { asOneStep } from "./editing.js";
import { toast, warnIfNoGain } from "./notices.js";
import { post } from "./requests.js";
import { runs } from "./runs.js";

const [SETTING, NAME] = ["Octavo.AccelerateEveryWorkflow", "Accelerate every workflow"];

export const isOn = () => app.extensionManager.setting.get(SETTING);
export const isExempt = () => Boolean(app.rootGraph.extra?.octavo?.exempt);

export async function toggleSetting() {
  await app.extensionManager.setting.set(SETTING, !isOn());
  const detail = isOn() ? "Press Run as usual. Your workflows are not changed." : "Workflows run as they are wired.";
  toast("info", `${NAME} is ${isOn() ? "on" : "off"}`, detail);
}

/** The mark is saved with the workflow, and means nothing to a ComfyUI without Octavo. */
export function toggleExemption() {
  asOneStep(() => {
    if (isExempt()) delete app.rootGraph.extra.octavo;
    else (app.rootGraph.extra ??= {}).octavo = { exempt: true };
  });
  if (isExempt()) toast("info", "This workflow is exempt", `"${NAME}" leaves it alone. Choose this again to end that.`);
  else toast("info", "This workflow is no longer exempt", `It is accelerated while "${NAME}" is on.`);
}

// Nothing on the canvas shows that the node that failed may have had our model.
api.addEventListener("execution_error", ({ detail: { prompt_id } }) => {
  const advice = 'To see whether it is the cause, choose "Exempt this workflow from Octavo" and run again.';
  if (isOn() && runs.get(prompt_id)?.usedAdded) toast("info", "Octavo took part in this run", advice);
});

/** Tell the server whose settings go with this page's prompts. A server that has restarted is told again. */
function introduce() {
  const send = () => api.clientId && post("/octavo/client", { client_id: api.clientId }).catch(console.warn);
  api.addEventListener("status", send, { once: true }); // it brings the id
  send();
}

app.registerExtension({
  name: "octavo.setting",
  settings: [
    {
      id: SETTING,
      name: NAME,
      category: ["Octavo", "Octavo", NAME],
      tooltip:
        "Runs each workflow as if Octavo's nodes were in it, also from the API. The workflow is not changed, so it " +
        "opens anywhere. One that has Octavo nodes of its own is left as it is.",
      type: "boolean",
      defaultValue: false,
      onChange: (isNowOn, was) => isNowOn && was === false && warnIfNoGain(),
    },
  ],
  setup() {
    introduce();
    api.addEventListener("reconnected", introduce);
  },
});
