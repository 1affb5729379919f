// A log that follows its file. Only the bytes after the last offset are asked for.

import { kept, param, set } from "./address.js";
import { ask, feed } from "./api.js";
import { fill, h } from "./dom.js";
import { whole } from "./format.js";
import { button, problem, select, toggle } from "./widgets.js";

const MAX_CHARACTERS = 1_000_000;

/** A progress bar rewrites its line, so only what follows the last carriage return stays. */
const asOnATerminal = (text) =>
  text
    .split("\n")
    .map((line) => line.split("\r").findLast(Boolean) ?? "")
    .join("\n");

export function logsTab(parent, sig) {
  const [tools, notes] = [h("div.bar.tools"), h("div")];
  const log = h("pre.card.log", { tabindex: 0, "aria-label": "Log" });
  parent.append(tools, notes, log);
  let chunks = [];
  let last;
  const isAtEnd = () => log.scrollHeight - log.scrollTop - log.clientHeight < 30;
  const held = () => chunks.reduce((sum, { text }) => sum + text.length, 0);

  function print() {
    const text = asOnATerminal(chunks.map((chunk) => chunk.text).join(""));
    const shown = log.firstChild ?? log.appendChild(new Text());
    if (text.startsWith(shown.data)) shown.appendData(text.slice(shown.length)); // This keeps what is selected.
    else shown.data = text;
    const why = last.attempts.length ? "Nothing has been printed yet." : "It has not been submitted.";
    log.dataset.empty = text ? "" : why;
  }

  async function earlier() {
    const [first] = chunks;
    const chunk = JSON.parse(await ask("log", { sig, attempt: first.attempt, rank: first.rank, before: first.start }));
    if (!chunk || chunk.error || chunks[0] !== first) return;
    const fromEnd = log.scrollHeight - log.scrollTop;
    chunks.unshift(chunk);
    print();
    log.scrollTop = log.scrollHeight - fromEnd;
    showTools();
  }

  function showTools() {
    const { attempts, attempt, ranks, rank, size } = last;
    const start = chunks[0]?.start ?? 0;
    const rankNames = [...new Set([...ranks, rank])].map((one) => [one, one === "job" ? "the job's own output" : one]);
    const isFull = held() > MAX_CHARACTERS;
    fill(
      tools,
      attempts.length > 0 && [
        select("Attempt", attempt, attempts.map((one) => [one, one]), (one) => set({ attempt: one, rank: null })),
        select("Rank", rank, rankNames, (one) => set({ rank: one })),
        toggle("Wrap lines", "wrap"),
        start > 0 && (isFull ? h("span.quiet", "orch logs prints the rest") : button("Load earlier", earlier)),
        h("span.quiet.right", start > 0 && `The last ${whole(size - start)} of `, `${whole(size)} bytes`),
        isAtEnd() ? h("span.quiet", "Following") : button("Follow", () => (log.scrollTop = log.scrollHeight)),
      ],
    );
  }

  log.onscroll = () => last && showTools();
  feed(
    () => ["log", { sig, ...kept("attempt", "rank"), source: last?.source, after: last?.end }],
    (chunk) => {
      fill(notes, problem(chunk.error));
      if (chunk.error) return;
      const isRepeat = chunk.source === last?.source && chunk.start === last.start && chunk.end === last.end;
      const goesOn = isRepeat || (chunk.source === last?.source && chunk.start === last.end);
      const follows = !goesOn || isAtEnd();
      if (!goesOn) chunks = [];
      if (!isRepeat && chunk.end > chunk.start) chunks.push(chunk);
      while (held() > (follows ? 1.1 : 3) * MAX_CHARACTERS) chunks.shift();
      last = chunk;
      log.classList.toggle("wrap", !!param("wrap"));
      print();
      if (follows) log.scrollTop = log.scrollHeight;
      showTools();
    },
  );
}
