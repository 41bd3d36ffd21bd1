"""ComfyUI's own front end in headless Chromium."""

import base64
import json
import shutil
from contextlib import contextmanager

from playwright.sync_api import sync_playwright

_BROWSERS = ("chromium", "chromium-browser", "google-chrome", "C:/Program Files/Google/Chrome/Application/chrome.exe")
CHROMIUM = next(filter(None, map(shutil.which, _BROWSERS)), None)

_FLAGS = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
_TOAST = ".p-toast-message, [data-toast-kind]"  # in older and newer front ends
_SETTINGS = {
    "Comfy.TutorialCompleted": True,
    "Comfy.Minimap.Visible": False,
    "Comfy.Workflow.Persist": False,
    "Comfy.Appearance.DisableAnimations": True,  # drawn without a GPU, they are a third of a test's time
}


@contextmanager
def page_in(browser, server, user=None):
    """A page that has finished loading ComfyUI, and can reach nothing but `server`. `user` is for --multi-user."""
    with browser.new_page(viewport={"width": 1600, "height": 900}) as page:
        page.request.post(f"{server.url}/settings", data=_SETTINGS, headers={"Comfy-User": user or "default"})
        if user:
            page.add_init_script(f"localStorage['Comfy.userId'] = {json.dumps(user)}")
        page.set_default_timeout(180_000)
        page.route(lambda url: not url.startswith(server.url + "/"), lambda route: route.abort())
        page.goto(server.url)
        page.wait_for_function("window.app?.vueAppReady && window.app.extensionManager?.workflow.activeWorkflow")
        page.wait_for_selector(".p-blockui-mask", state="detached")
        yield page


@contextmanager
def open_page(server):
    """The same, in a browser of its own."""
    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=CHROMIUM, args=_FLAGS) as browser,
        page_in(browser, server) as page,
    ):
        yield page


def api_format(page):
    """The open graph, as the Run button would send it."""
    return json.loads(page.evaluate("async () => JSON.stringify((await app.graphToPrompt()).output)"))


def new_workflow(page):
    page.evaluate("app.extensionManager.command.execute('Comfy.NewBlankWorkflow')")
    page.wait_for_function("!app.graph.nodes.length")


def open_workflow(page, workflow):
    """Open a workflow in the current tab."""
    load = "graph => app.loadGraphData(JSON.parse(graph), true, true, app.extensionManager.workflow.activeWorkflow)"
    page.evaluate(f"async graph => {{ await ({load})(graph); }}", json.dumps(workflow))


def drop(page, name, kind, data):
    """Drop a file on the canvas of an empty workflow."""
    transfer = page.evaluate_handle(
        """([name, type, data]) => {
          const transfer = new DataTransfer();
          transfer.items.add(new File([Uint8Array.from(atob(data), c => c.charCodeAt(0))], name, {type}));
          return transfer;
        }""",
        [name, kind, base64.b64encode(data).decode()],
    )
    page.dispatch_event("#graph-canvas", "drop", {"dataTransfer": transfer})
    page.wait_for_function("app.graph.nodes.length && !app.configuringGraph")


def use_node_style(page, modern):
    """ComfyUI draws nodes on its canvas or, with Nodes 2.0, as page elements of other sizes."""
    page.evaluate("modern => app.extensionManager.setting.set('Comfy.VueNodes.Enabled', modern)", modern)
    page.wait_for_function("modern => LiteGraph.vueNodesMode === modern", arg=modern)


def node_boxes(page):
    """Each node's left, top, width and height as drawn, with its title, in the graph's units."""
    drawn = "document.querySelectorAll('.lg-node[data-node-id]').length"
    page.wait_for_function(f"!LiteGraph.vueNodesMode || {drawn} === app.graph.nodes.length")
    return page.evaluate(
        """async () => {
          for (let frame = 0; frame < 4; frame++) await new Promise(requestAnimationFrame);
          const title = LiteGraph.NODE_TITLE_HEIGHT;
          return Object.fromEntries(app.graph.nodes.map(({id, pos, size}) => {
            const element = document.querySelector(`.lg-node[data-node-id="${id}"]`);
            const drawn = element ? [element.offsetWidth, element.offsetHeight] : [size[0], size[1] + title];
            return [id, [pos[0], pos[1] - title, ...drawn]];
          }));
        }"""
    )


def toasts(page):
    return page.locator(_TOAST)


def record_toasts(page):
    """Clear the toasts, and from now on keep each new one's text, since a toast may go before a test looks."""
    clear_toasts(page)
    page.evaluate(
        """toast => {
          window.seenToasts = new Map();
          const note = () => document.querySelectorAll(toast).forEach(t => seenToasts.set(t, t.innerText));
          window.toastWatcher ??= new MutationObserver(note);
          toastWatcher.observe(document.body, {childList: true, subtree: true});
        }""",
        _TOAST,
    )


def wait_for_toasts(page, words=""):
    """The recorded toasts that have these words, once there is one."""
    having = "[...seenToasts.values()].filter(text => text.includes(words))"
    page.wait_for_function(f"words => {having}.length", arg=words)
    return page.evaluate(f"words => {having}", words)


def clear_toasts(page):
    page.evaluate("() => { const {toast} = app.extensionManager; (toast.dismissAll ?? toast.removeAll)(); }")
    page.wait_for_function("toast => !document.querySelector(toast)", arg=_TOAST)


def run(page):
    """Queue the open workflow, and wait until it has run and the page can queue another."""
    outcome = page.evaluate(
        """async () => {
          const ended = new Promise(resolve => {
            for (const event of ["execution_success", "execution_error", "execution_interrupted"])
              app.api.addEventListener(event, ({detail}) => resolve(detail.exception_message ?? event), {once: true});
          });
          return await app.queuePrompt(0) === false ? "refused" : ended;
        }"""
    )
    assert outcome == "execution_success"


def text_on(page, kind):
    """What the text box of the only node of this type shows."""
    box = "kind => app.graph.findNodesByType(kind)[0].widgets.find(w => w.name === 'octavo_text').element.value"
    return page.evaluate(box, kind)


def set_widget(page, kind, name, value):
    widget = "app.graph.findNodesByType(kind)[0].widgets.find(w => w.name === name)"
    page.evaluate(f"([kind, name, value]) => {widget}.value = value", [kind, name, value])
