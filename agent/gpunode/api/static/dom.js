// Elements from data. A string only ever becomes a text node, whoever wrote it.

/** `h("p.note", {title}, "text", [more])`. Attributes are optional; null and false are left out. */
export function h(selector, ...content) {
  const [tag, ...classes] = selector.split(".");
  const element = ["svg", "path"].includes(tag)
    ? document.createElementNS("http://www.w3.org/2000/svg", tag)
    : document.createElement(tag);
  element.classList.add(...classes);
  const attributes = content[0]?.constructor === Object ? content.shift() : {};
  for (const [name, value] of Object.entries(attributes)) setAttribute(element, name, value);
  element.append(...content.flat(Infinity).filter((child) => child != null && child !== false));
  return element;
}

/** Changes only what differs, so that a selection, the focus and scroll positions stay. */
export function show(target, ...content) {
  matchChildren(target, h("div", ...content));
}

export function section(id, title, note, ...content) {
  const heading = h("div.heading", h("h2", title), h("span.quiet", note));
  return h("section", { id }, heading, h("div.panel", ...content));
}

/** `columns` maps each heading to the function that gives a row's cell. */
export function table(columns, rows) {
  const entries = Object.entries(columns);
  const head = h("tr", entries.map(([name]) => h("th", name)));
  const line = (row) =>
    h("tr", entries.map(([name, cell]) => h("td", { "data-label": name }, cell(row))));
  return h("table.records", h("thead", head), h("tbody", rows.map(line)));
}

function setAttribute(element, name, value) {
  if (value == null) return;
  // The page's policy refuses a style attribute, but not the same through the object model.
  if (name === "style") element.style.cssText = value;
  else element.setAttribute(name, value);
}

function matchChildren(target, wanted) {
  const [old, fresh] = [[...target.childNodes], [...wanted.childNodes]];
  fresh.forEach((node, n) => (n < old.length ? match(old[n], node) : target.append(node)));
  for (const node of old.slice(fresh.length)) node.remove();
}

function match(node, wanted) {
  if (node.isEqualNode(wanted)) return;
  if (node.nodeName !== wanted.nodeName || node instanceof Text) return node.replaceWith(wanted);
  for (const name of node.getAttributeNames()) {
    if (!wanted.hasAttribute(name)) node.removeAttribute(name);
  }
  for (const { name, value } of wanted.attributes) setAttribute(node, name, value);
  matchChildren(node, wanted);
}
