// The card in the canvas's corner, on which times are shown. There is one at a time.

document.head.append(element("link", { rel: "stylesheet", href: new URL("octavo.css", import.meta.url) }));

/** Strings among the children are shown as plain text. */
export function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children.filter(Boolean));
  return made;
}

export const button = (label, onclick) => element("button", { className: "octavo-button", onclick }, label);

export const hideCard = () => document.querySelector(".octavo-card")?.remove();

export function showCard(title, ...children) {
  const close = element("button", { className: "octavo-close", ariaLabel: "Close", onclick: hideCard }, "×");
  const head = element("header", {}, element("strong", {}, title), close);
  hideCard();
  const card = element("section", { className: "octavo-card", role: "status" }, head, ...children);
  (document.querySelector(".graph-canvas-panel") ?? document.body).append(card);
}

/** A bar and its key, from the server's summary of a run. `share` is how much of the full width it takes. */
export function stagesOf({ stages }, share = 1) {
  const [bar, key] = [element("div", { className: "octavo-bar" }), element("ul", { className: "octavo-stages" })];
  bar.style.width = `${100 * share}%`;
  for (const { name, seconds, text } of stages) {
    const className = `octavo-stage-${name.toLowerCase()}`;
    bar.append(element("i", { className, style: `flex-grow: ${1000 * seconds}` }));
    key.append(element("li", {}, element("i", { className }), `${name} ${text}`));
  }
  return element("div", {}, bar, key);
}

export const verdictOf = ({ outcome, words }) => element("p", { className: `octavo-verdict ${outcome}` }, words);
