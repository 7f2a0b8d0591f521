// The small parts that views share.

import { h } from "./dom.js";

const TONES = {
  good: ["ready", "serving", "live", "answered"],
  busy: ["deploying", "starting", "draining", "stopping", "deleting"],
  warn: ["waiting", "suspect", "unknown", "locked"],
  bad: ["crashing", "failed", "lost", "unreachable", "stopped"],
};

export function toneOf(state) {
  return Object.keys(TONES).find((tone) => TONES[tone].includes(state)) ?? "plain";
}

/** A state is always given in words too, never by colour alone. */
export function badge(state, text = state) {
  return h("span.badge", { "data-tone": toneOf(state) }, text);
}

export function bar(share, tone = "accent") {
  return h("span.bar", { "data-tone": tone, "--share": Math.min(share || 0, 1).toFixed(3), "aria-hidden": "true" });
}

export function panel(title, aside, ...children) {
  return h("section.panel", { "aria-label": title }, h("header", h("h2", title), aside), children);
}

export function stat(label, value, note) {
  return h(".stat", h("dt", label), h("dd", h("b", value), h("span.quiet", note)));
}

/** A column is a heading, a function from a row to its cell, and perhaps classes: `.number`, `.wide`. */
export function table(rows, columns) {
  const head = columns.map(([heading, , kind = ""]) => h(`th${kind}`, { scope: "col" }, heading));
  const body = rows.map((row) => h("tr", columns.map(([, cell, kind = ""]) => h(`td${kind}`, [cell(row)]))));
  return h(".scroll", h("table", h("thead", h("tr", head)), h("tbody", body)));
}

/** Links of which one is chosen. A choice is its text, its address and whether it is that one. */
export function choices(label, options, kind = "choices") {
  const links = options.map(([text, href, chosen]) => h("a", { href, "aria-current": chosen && "true" }, text));
  return h(`nav.${kind}`, { "aria-label": label }, links);
}

export function empty(headline, advice = "") {
  return h(".empty", h("strong", headline), advice && h("p.quiet", prose(advice)));
}

/** Set what stands in backticks as code. */
export function prose(text) {
  return text.split(/`([^`]+)`/).map((part, at) => (at % 2 ? h("code", part) : part));
}
