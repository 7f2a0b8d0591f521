// The nodes, a page at a time.

import { ask } from "./api.js";
import { h } from "./dom.js";
import { count, number, percent, size, sum } from "./format.js";
import { live } from "./live.js";
import { badge, bar, choices, empty, table } from "./widgets.js";

const PAGE = 50;
const STATES = ["ready", "suspect", "draining", "lost"];

export function nodesPage(place, signal) {
  const { pool = "", state = "", after = "", from = "" } = place.query;
  // The API lists what comes after a name. This one sorts just before every name that begins with `from`.
  const before = from && from.slice(0, -1) + String.fromCharCode(from.charCodeAt(from.length - 1) - 1) + "~";
  const list = live(signal, 3, async () => {
    const [{ totals }, page] = await Promise.all([
      ask("CountNodes", {}, signal),
      ask("ListNodes", { pool, state, after: after || before, limit: PAGE + 1 }, signal),
    ]);
    const found = page.nodes.filter((node) => node.name.startsWith(from));
    const nodes = found.slice(0, PAGE);
    const next = found.length > PAGE && h("a", { href: place.with({ after: nodes.at(-1).name }) }, "Next page");
    const first = after && h("a", { href: place.with({ after: "" }) }, "First page");
    return [
      filters(place, totals, pool, state),
      nodes.length ? nodeTable(nodes) : empty(totals.length ? "No node matches" : "No node has joined"),
      (first || next) && h("p.foot.links", first, next),
    ];
  });
  const box = h("input", { type: "search", placeholder: "Name begins with…", "aria-label": "Find nodes by name", value: from });
  const onsubmit = (event) => {
    event.preventDefault();
    location.hash = place.with({ from: box.value.trim(), after: "" });
  };
  return [h(".heading.spread", h("h1", "Nodes"), h("form", { onsubmit }, box)), h("section.panel", list)];
}

function filters(place, totals, pool, state) {
  const option = (text, field, value, chosen) => [text, place.with({ [field]: value, after: "" }), value === chosen];
  const pools = [...new Set(totals.map((total) => total.pool))];
  const inPool = totals.filter((total) => !pool || total.pool === pool);
  const many = (it) => number(sum(inPool.filter((total) => !it || total.state === it), "nodes"));
  return h(
    ".toolbar",
    choices("State", ["", ...STATES].map((it) => option(`${it || "all"} ${many(it)}`, "state", it, state))),
    pools.length > 1 && choices("Pool", ["", ...pools].map((it) => option(it || "all pools", "pool", it, pool))),
  );
}

function nodeTable(nodes) {
  const gauge = (used, all, format) => h("span.gauge", bar(used / all), `${format(used)} / ${format(all)}`);
  const gpus = (it) => it.gpus > 0 && [
    gauge(it.claimed_gpus, it.gpus, number),
    h("span.quiet", `${it.gpu_type}, ${percent(it.gpu_utilization)} busy`),
  ];
  const claims = (it) => h("span", { title: it.claims.join("\n") }, it.claims.length ? count(it.claims.length, "claim") : "–");
  const columns = [
    ["Node", (it) => h("span.strong", { title: `${it.address}, ${it.platform}` }, it.name)],
    ["State", (it) => badge(it.state)],
    ["Pool", (it) => it.pool, ".wide"],
    ["CPUs", (it) => gauge(it.claimed_cpus, it.cpus, number)],
    ["Memory", (it) => gauge(Number(it.claimed_memory), Number(it.memory), size), ".wide"],
    nodes.some((it) => it.gpus) && ["GPUs", gpus, ".wide"],
    ["Holds", claims, ".wide"],
    ["Labels", labels, ".wide.wraps"],
  ];
  return table(nodes, columns.filter(Boolean));
}

function labels(node) {
  const flags = ["stable", "builder", "avoided"].filter((flag) => node[flag]);
  const pairs = Object.entries(node.labels).map(([key, value]) => `${key}=${value}`);
  return [...flags, ...pairs.sort()].map((text) => h("span.tag", text));
}
