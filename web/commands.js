// Octavo's commands, in the main menu and the canvas's.
import { app } from "../../scripts/app.js";
import { accelerateWorkflow } from "./accelerate.js";
import { compareWorkflow } from "./compare.js";
import { allNodes, isOurs } from "./graphs.js";
import { reporting } from "./notices.js";
import { removeOctavo } from "./remove.js";
import { isExempt, isOn, toggleExemption, toggleSetting } from "./setting.js";

const hasOurNodes = () => allNodes().some(isOurs);
const command = (id, label, icon, run, more) => ({
  id: `Octavo.${id}`,
  label,
  icon: `pi pi-${icon}`,
  function: reporting(() => run()),
  ...more,
});

// `active` ticks it in the main menu. The canvas's menu, which every pack adds to, has it only while `applies`.
const COMMANDS = [
  command("ToggleEveryWorkflow", "Accelerate every workflow", "forward", toggleSetting, { active: isOn }),
  command("AccelerateWorkflow", "Accelerate this workflow", "bolt", accelerateWorkflow, { applies: () => true }),
  command("CompareWorkflow", "Compare with ComfyUI", "stopwatch", compareWorkflow, { applies: () => true }),
  command("ExemptWorkflow", "Exempt this workflow from Octavo", "ban", toggleExemption, {
    applies: () => isOn() && !isExempt() && !hasOurNodes(),
  }),
  command("RemoveFromWorkflow", "Remove Octavo from this workflow", "trash", removeOctavo, { applies: hasOurNodes }),
];

app.registerExtension({
  name: "octavo.commands",
  commands: COMMANDS,
  menuCommands: [{ path: ["Octavo"], commands: COMMANDS.map(({ id }) => id) }],
  getCanvasMenuItems() {
    const item = ({ id, label }) => ({ content: label, callback: () => app.extensionManager.command.execute(id) });
    const end = { id: "Octavo.ExemptWorkflow", label: "End this workflow's exemption from Octavo" };
    return [...COMMANDS.filter(({ applies }) => applies?.()), ...(isExempt() ? [end] : [])].map(item);
  },
});
