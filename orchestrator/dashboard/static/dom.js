// Building and updating elements. Text only ever becomes a text node, so nothing that users wrote is read as markup.

const nodes = (children) =>
  children
    .flat(Infinity)
    .filter((child) => child instanceof Node || (typeof child === "string" && child))
    .map((child) => (child instanceof Node ? child : new Text(child)));

/** An element, such as h("a.quiet", {href}, "text"). Children that are neither nodes nor strings are left out. */
export function h(tag, ...rest) {
  const [name, ...classes] = tag.split(".");
  const element = document.createElement(name);
  const attributes = rest[0]?.constructor === Object ? rest.shift() : {};
  element.live = {};
  for (const [key, value] of Object.entries(attributes)) {
    if (key.startsWith("on") || key === "value" || key === "checked") element.live[key] = value;
    else if (key === "class") classes.push(value);
    else if (value !== false && value != null) element.setAttribute(key, value === true ? "" : value);
  }
  if (classes.some(Boolean)) element.className = classes.filter(Boolean).join(" ");
  element.append(...nodes(rest));
  return Object.assign(element, element.live);
}

function morph(old, next) {
  if (old.nodeName !== next.nodeName) return old.replaceWith(next);
  if (old instanceof Text) {
    if (old.data !== next.data) old.data = next.data;
    return;
  }
  for (const name of old.getAttributeNames()) {
    if (!next.hasAttribute(name) && name !== "open") old.removeAttribute(name);
  }
  for (const { name, value } of next.attributes) {
    if (old.getAttribute(name) !== value) old.setAttribute(name, value);
  }
  fill(old, ...next.childNodes);
  for (const key of Object.keys(old.live)) if (key.startsWith("on")) old[key] = null;
  for (const [key, value] of Object.entries(next.live)) {
    const isBeingTyped = key === "value" && old.nodeName === "INPUT" && old.live.value === value;
    if (!isBeingTyped && old[key] !== value) old[key] = value;
  }
  old.live = next.live;
}

/** Make an element's children like these, in place, so that focus, scrolling, selection and playing audio stay. */
export function fill(parent, ...children) {
  const wanted = nodes(children);
  const present = [...parent.childNodes];
  wanted.forEach((next, index) => (present[index] ? morph(present[index], next) : parent.append(next)));
  present.slice(wanted.length).forEach((extra) => extra.remove());
}
