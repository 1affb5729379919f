// The URL is the only state of a view. A control reads it when it is used, not when it is drawn: until the server
// answers, the controls on the page are those of an earlier URL.

export const param = (name) => new URLSearchParams(location.search).get(name) ?? "";
export const params = (name) => new URLSearchParams(location.search).getAll(name);

/** A URL with these parameters. A list repeats its name, and an empty value is left out. */
export function url(path, values = {}, search = "") {
  const query = new URLSearchParams(search);
  for (const [name, value] of Object.entries(values)) {
    query.delete(name);
    for (const one of [value].flat()) if (one || one === 0) query.append(name, one === true ? 1 : one);
  }
  return String(query) ? `${path}?${query}` : path;
}

/** The present URL, with changes. */
export const here = (changes) => url(location.pathname, changes, location.search);

/** These parameters of the present URL. */
export const kept = (...names) => Object.fromEntries(names.map((name) => [name, params(name)]));

export const xpUrl = (sig, values) => url(`/xp/${sig}`, { grid: param("grid"), ...values });

export function go(target, { replace = false } = {}) {
  if (target === location.pathname + location.search) return;
  history[replace ? "replaceState" : "pushState"](null, "", target);
  dispatchEvent(new Event("moved"));
}

/** The attributes of a link whose target depends on the present URL. */
export function linkTo(target) {
  const renew = ({ currentTarget }) => currentTarget.setAttribute("href", target());
  return { href: target(), onpointerdown: renew, onclick: renew };
}

/** The list without the item if it has it, and else with it. */
export const flipped = (list, item) => (list.includes(item) ? list.filter((one) => one !== item) : [...list, item]);

export const set = (changes, options) => go(here(changes), options);

/** Parameters such as `zoom=NAME:VALUE`, as a map. Only the name can hold a colon. */
export function named(name) {
  const split = (text, at = text.lastIndexOf(":")) => [text.slice(0, at), text.slice(at + 1)];
  return new Map(params(name).map((text) => split(text)));
}

export function setNamed(name, key, value, options) {
  const all = named(name).set(key, value);
  set({ [name]: [...all].filter(([, one]) => one).map((pair) => pair.join(":")) }, options);
}
