// An app's output, followed as it comes.

import { ask } from "./api.js";
import { h } from "./dom.js";
import { clock } from "./format.js";
import { live } from "./live.js";
import { link } from "./places.js";

const TAIL = 500;
const MOST_LINES = 2000;
const FILTERS = { version: "Version", cluster: "Cluster", request_id: "Request id" };

export function logs(app, place, signal) {
  const chosen = Object.fromEntries(Object.keys(FILTERS).map((name) => [name, place.query[name] || undefined]));
  const find = h("input", { type: "search", placeholder: "Find in these lines", "aria-label": "Find in these lines" });
  const follow = h("input", { type: "checkbox", checked: true });
  const [feed, lines] = logFeed(app, chosen, signal, () => follow.checked, sift);

  function sift(line) {
    line.hidden = !line.textContent.toLowerCase().includes(find.value.toLowerCase());
  }
  find.addEventListener("input", () => [...lines.children].forEach(sift));

  const boxes = Object.entries(FILTERS).map(([name, label]) =>
    h("input", { name, value: chosen[name], placeholder: label, "aria-label": label, pattern: name === "version" && "\\d{1,9}" }),
  );
  const onsubmit = (event) => {
    event.preventDefault();
    location.hash = place.with(Object.fromEntries(boxes.map((box) => [box.name, box.value.trim()])));
  };
  const filtered = Object.values(chosen).some(Boolean);
  const form = h("form", { onsubmit }, boxes, h("button", "Filter"), filtered && h("a", { href: link(place.path) }, "Clear"));
  return h("section.panel", { "aria-label": "Logs" }, h(".toolbar", form, h("span.links", find, h("label", follow, " Follow"))), feed, lines);
}

/** Return an element for what there is to say about the lines, and one that holds them. */
export function logFeed(app, filters, signal, isFollowing = () => true, prepare = () => {}) {
  const lines = h(".log", { tabindex: 0, role: "log", "aria-label": "Log lines", "aria-live": "off" });
  let cursor;
  const feed = live(signal, 1, async () => {
    if (!isFollowing()) return h("p.foot", "Paused.");
    let page = await ask("ReadLogs", { app, ...filters, tail: TAIL, cursor }, signal);
    if (cursor && page.more) {
      // The app writes faster than anyone reads, so skip to the end.
      page = await ask("ReadLogs", { app, ...filters, tail: TAIL }, signal);
      lines.replaceChildren();
    }
    cursor = page.cursor;
    const atEnd = lines.scrollHeight - lines.scrollTop - lines.clientHeight < 40;
    const added = page.lines.slice(-MOST_LINES).map((line) => row(app, line));
    added.forEach(prepare);
    lines.append(...added);
    while (lines.childElementCount > MOST_LINES) lines.firstChild.remove();
    if (atEnd) lines.scrollTop = lines.scrollHeight;
    return [
      page.missing.length > 0 && h("p.foot", `Lines may be missing: no answer from ${page.missing.join(", ")}.`),
      !lines.firstChild && h("p.foot", "No lines yet. What the app prints will appear here."),
    ];
  });
  return [feed, lines];
}

function row(app, { time, cluster, node, source, stream, request_id, text }) {
  const only = (filter, title, words) => h("a.quiet", { href: link(["apps", app, "logs"], filter), title, tabindex: -1 }, words);
  return h(
    "p",
    { "data-stream": stream },
    h("time.quiet", clock(time)),
    only({ cluster }, `${source} on ${node}`, cluster),
    h("span.text", text),
    request_id && only({ request_id }, `Only request ${request_id}`, request_id.slice(0, 8)),
  );
}
