"""Using the menu commands in a browser."""

import json

from .browser import record_toasts, wait_for_toasts

START = "app.extensionManager.command.execute('Octavo.AccelerateWorkflow')"
ACTIVE_TAB = "app.extensionManager.workflow.activeWorkflow"
BUILD = """chains => {
  const made = {};
  const nodeFor = name => {
    const [type, label] = name.split("#");
    made[name] ??= app.graph.add(LiteGraph.createNode(type));
    return Object.assign(made[name], label && {title: label});
  };
  for (const chain of chains) chain.map(nodeFor).reduce((from, to) => {
    if (from.getOutputNodes(0)?.includes(to)) return to;
    const slot = Math.max(0, to.findInputSlotByType(from.outputs[0].type, false, true));
    if (!from.connect(0, to, slot)) throw Error(`cannot connect ${to.type}`);
    return to;
  });
}"""


def build(page, *chains):
    """Each chain is as "UNETLoader > KSampler". "#label" tells two nodes of a type apart."""
    page.evaluate(BUILD, [chain.split(" > ") for chain in chains])


def into_subgraph(page, *types):
    chosen = "new Set(app.graph.nodes.filter(node => types.includes(node.type)))"
    page.evaluate(f"types => {{ app.graph.convertToSubgraph({chosen}); }}", list(types))


def promote(page, **values):
    """Show these widgets of the only subgraph's first node on the subgraph node, and set them there."""
    script = """values => {
      const outer = app.graph.nodes.find(node => node.subgraph), [inner] = outer.subgraph.nodes;
      for (const [name, value] of Object.entries(values)) {
        const input = inner.inputs.find(each => each.name === name);
        outer.subgraph.addInput(name, input.type).connect(input, inner);
        outer.widgets.find(widget => widget.name === name).value = value;
      }
    }"""
    page.evaluate(script, values)


def set_mode(page, kind, mode):
    """Of the first node of a type, or of the first "subgraph": 0 runs, 2 is muted and 4 bypassed."""
    found = "app.graph.nodes.find(node => kind === (node.subgraph ? 'subgraph' : node.type))"
    page.evaluate(f"([kind, mode]) => {{ {found}.mode = mode; }}", [kind, mode])


def command(page, name, words="Octavo"):
    """Run one of our commands, and return its toast, which has these words."""
    record_toasts(page)
    page.evaluate("id => app.extensionManager.command.execute(id)", f"Octavo.{name}")
    return wait_for_toasts(page, words)[0]


def undo(page):
    """Press Ctrl+Z, and wait until the workflow has been opened as it was."""
    page.evaluate("() => { window.undone = app.rootGraph.nodes[0]; }")
    page.keyboard.press("Control+z")
    page.wait_for_function("app.rootGraph.nodes.length && app.rootGraph.nodes[0] !== undone && !app.configuringGraph")


def accelerate(page, just_before=""):
    """Run the command, straight after the script `just_before`, and return the toasts so far."""
    record_toasts(page)
    page.evaluate(f"async () => {{ {just_before}; return {START}; }}")
    page.wait_for_function("[...seenToasts.values()].some(text => /^Octavo(\\n| added| changed)/.test(text))")
    return "\n".join(wait_for_toasts(page))


def load_script(prompt):
    """Script that opens a prompt. Its nodes are there at once, but ComfyUI gives them a new tab only later."""
    return f"window.lastTab = {ACTIVE_TAB}; app.loadApiJson({json.dumps(prompt)}, crypto.randomUUID())"


def open_prompt(page, prompt):
    page.evaluate(f"() => {{ {load_script(prompt)}; }}")
    page.wait_for_function(f"{ACTIVE_TAB} !== lastTab")
