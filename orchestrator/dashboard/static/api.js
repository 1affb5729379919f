// Asking the server, once or again and again.

import { here, url } from "./address.js";

const POLL_MS = 2000;
export const meta = (name) => document.querySelector(`meta[name=orch-${name}]`).content;

/** Storage belongs to this port alone, unlike a cookie. A browser may have it switched off. */
export function stored(name, value) {
  try {
    if (value) localStorage.setItem(name, value);
    return localStorage.getItem(name) ?? "";
  } catch {
    return value ?? "";
  }
}

const firstKey = stored("key", meta("key"));
const key = () => stored("key") || firstKey; // Another tab may have been given a newer one.
if (location.search.includes("token=")) history.replaceState(null, "", here({ token: null }));

/** For an element's `src`. */
export const fileUrl = (path, values) => url(`/api/${path}`, { ...values, key: key() });

function connection(problem) {
  const banner = document.getElementById("banner");
  const pulse = document.getElementById("pulse");
  const word = problem ? "offline" : "live";
  if (pulse.className !== word) pulse.textContent = pulse.className = word;
  if (banner.textContent !== problem) banner.textContent = problem;
  banner.hidden = !problem;
}

/** The answer's text, or null if there was none. */
export async function ask(path, values, signal) {
  try {
    const response = await fetch(url(`/api/${path}`, values), { headers: { "x-orch-key": key() }, signal });
    const text = await response.text();
    connection(response.status === 401 ? text : "");
    if (response.status === 401) return null;
    return response.ok ? text : JSON.stringify({ error: `The server failed (${response.status}). See its terminal.` });
  } catch {
    if (!signal?.aborted) {
      connection("The server doesn't answer, so this page is not updating. Check orch ui and the ssh tunnel.");
    }
    return null;
  }
}

const feeds = new Set();

/**
 * Keep asking while the view is open and the tab is visible. `request` gives [path, values] from the present URL.
 * `show` gets each new answer, which has `error` if it was refused, and the same one again when the URL
 * changes in a way that the request doesn't. An answer with `more` is followed up at once.
 */
export function feed(request, show) {
  let timer, controller, asked, text;

  async function poll() {
    stop();
    const { signal } = (controller = new AbortController());
    const wanted = request();
    if (document.hidden && text) return;
    const answer = await ask(...wanted, signal);
    if (signal.aborted) return;
    const data = JSON.parse(answer);
    timer = setTimeout(poll, data?.more ? 0 : POLL_MS);
    if (!data) return;
    document.body.classList.remove("busy");
    if (answer === text && asked === JSON.stringify(wanted)) return;
    [text, asked] = [answer, JSON.stringify(wanted)];
    show(data);
  }

  function moved() {
    if (asked === JSON.stringify(request())) show(JSON.parse(text));
    else document.body.classList.add("busy");
    poll();
  }

  function stop() {
    clearTimeout(timer);
    controller?.abort();
  }

  feeds.add({ poll, moved, stop });
  moved();
}

export const moveFeeds = () => feeds.forEach((one) => one.moved());

export function stopFeeds() {
  feeds.forEach((one) => one.stop());
  feeds.clear();
}

document.addEventListener("visibilitychange", () => document.hidden || feeds.forEach((one) => one.poll()));
