"""Using the menu command "Accelerate this workflow" in a browser, and reading the prompts that it leaves."""

import json

from .browser import record_toasts, wait_for_toasts

START = "app.extensionManager.command.execute('Octavo.AccelerateWorkflow')"
ACTIVE_TAB = "app.extensionManager.workflow.activeWorkflow"
ACCELERATE, QUANTIZE = "OctavoAccelerate", "OctavoQuantizeModel"


def accelerate(page, just_before=""):
    """Run the command, straight after the script `just_before`, and return the toasts so far."""
    record_toasts(page)
    page.evaluate(f"async () => {{ {just_before}; return {START}; }}")
    page.wait_for_function("[...seenToasts.values()].some(text => /^(Octavo (added|changed)|Accelerate)/.test(text))")
    return "\n".join(wait_for_toasts(page))


def ours(prompt):
    return sorted(node["class_type"] for node in prompt.values() if node["class_type"].startswith("Octavo"))


def settings(prompt):
    """Each Accelerate's precision and attention."""
    inputs = [node["inputs"] for node in prompt.values() if node["class_type"] == ACCELERATE]
    return [(each["precision"], each["attention"]) for each in inputs]


def without_accelerate(prompt):
    def source(value):
        is_ours = isinstance(value, list) and prompt.get(value[0], {}).get("class_type") == ACCELERATE
        return source(prompt[value[0]]["inputs"]["model"]) if is_ours else value

    return {
        key: node | {"inputs": {name: source(value) for name, value in node["inputs"].items()}}
        for key, node in prompt.items()
        if node.get("class_type") != ACCELERATE
    }


def readers(prompt, key):
    return sorted(node["class_type"] for node in prompt.values() if [key, 0] in node["inputs"].values())


def load_script(prompt):
    """Script that opens a prompt. Its nodes are there at once, but ComfyUI gives them a new tab only later."""
    return f"window.lastTab = {ACTIVE_TAB}; app.loadApiJson({json.dumps(prompt)}, crypto.randomUUID())"


def open_prompt(page, prompt):
    page.evaluate(f"() => {{ {load_script(prompt)}; }}")
    page.wait_for_function(f"{ACTIVE_TAB} !== lastTab")
