// After a run with Octavo: where its time went, and the seconds saved or lost if the server knows them.
import { app } from "../../scripts/app.js";
import { button, element, hideCard, showCard, stagesOf, verdictOf } from "./card.js";
import { runs, whenRunEnds } from "./runs.js";
import { compareWorkflow, isOfAComparison } from "./compare.js";
import { reporting } from "./notices.js";
import { post } from "./requests.js";

const [SETTING, NAME] = ["Octavo.ShowTimes", "Show the times after each run"];

let detailsAreOpen = false;

function detailsOf({ texts }) {
  if (!texts.size) return undefined;
  const text = [...texts.values()].join("\n\n");
  const warnings = text.match(/^Warning: /gm)?.length;
  const label = element("summary", {}, warnings ? "Warnings, and what Octavo did" : "What Octavo did");
  const ontoggle = ({ target }) => (detailsAreOpen = target.open);
  return element("details", { open: detailsAreOpen, ontoggle }, label, element("pre", {}, text));
}

async function showTimes(id) {
  const run = runs.get(id);
  if (!app.extensionManager.setting.get(SETTING) || (await isOfAComparison(id))) return;
  const summary = run.succeeded && (await post("/octavo/summary", { prompt_id: id }));
  if (!summary?.is_ours || !summary.runs_a_model) return hideCard();
  const compare = reporting(() => compareWorkflow(summary.rerun));
  const offer = summary.outcome === "unknown" && button("Compare with ComfyUI", compare);
  showCard(`${summary.total} with Octavo`, stagesOf(summary), verdictOf(summary), offer, detailsOf(run));
}

let latest = Promise.resolve(); // in turn, so that the last run's card is the one that stays
whenRunEnds.add((id) => (latest = latest.then(() => showTimes(id)).catch(hideCard)));

app.registerExtension({
  name: "octavo.times",
  settings: [{ id: SETTING, name: NAME, category: ["Octavo", "Octavo", NAME], type: "boolean", defaultValue: true }],
});
