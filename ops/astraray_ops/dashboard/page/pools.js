// The fleet at a glance. A small pool shows each node by name, and a large one a square for so many nodes.

import { ask } from "./api.js";
import { h } from "./dom.js";
import { count, number, percent, roundUp, sum } from "./format.js";
import { link } from "./places.js";
import { badge, bar, empty, toneOf } from "./widgets.js";

const MOST_NAMED = 12;
const MOST_SQUARES = 250;

export async function pools(totals, signal) {
  if (!totals.length) {
    return empty("No node has joined", "Add one with `astraray agent`, or on this machine with `astraray up --nodes 2`.");
  }
  const names = [...new Set(totals.map((total) => total.pool))];
  const cards = names.map((name) => card(name, totals.filter((total) => total.pool === name), signal));
  return h(".pools", await Promise.all(cards));
}

async function card(pool, totals, signal) {
  const nodes = sum(totals, "nodes");
  const title = h("h3", h("a", { href: link(["nodes"], { pool }) }, pool));
  if (!nodes) return h(".pool", h("header", title, badge("unknown")), h("p.quiet", "Its servers do not answer."));
  const each = roundUp(Math.max(nodes / MOST_SQUARES, 1));
  const named = nodes <= MOST_NAMED && (await ask("ListNodes", { pool, limit: MOST_NAMED }, signal)).nodes;
  const state = ({ state, nodes }) => h("a", { href: link(["nodes"], { pool, state }) }, badge(state, `${number(nodes)} ${state}`));
  return h(
    ".pool",
    h("header", title, h("span.states", totals.map(state))),
    named ? h(".tiles", named.map(tile)) : squares(totals, each),
    h("p.use", use(totals, "cpus", "CPU"), use(totals, "gpus", "GPU"), !named && h("span.quiet.scale", `■ ${count(each, "node")}`)),
  );
}

function tile({ name, state, stable, cpus, claimed_cpus }) {
  const note = state === "ready" ? `${number(claimed_cpus)} of ${count(cpus, "CPU")}${stable ? ", stable" : ""}` : state;
  const tone = toneOf(state);
  return h(".tile", { "data-tone": tone }, h("b", { title: name }, name), h("span.quiet", note), bar(claimed_cpus / cpus, tone));
}

/** Rounding is upwards, so that one lost node in 100,000 still has its square. Ready ones are pale as far as they are free. */
function squares(totals, each) {
  const all = totals.flatMap(({ state, nodes, cpus, claimed_cpus }) => {
    const length = Math.ceil(nodes / each);
    const solid = state === "ready" ? Math.ceil((length * claimed_cpus) / cpus) : length;
    return Array.from({ length }, (_, at) => h(at < solid ? "i" : "i.free", { "data-tone": toneOf(state) }));
  });
  return h(".squares", { "aria-hidden": "true" }, all);
}

function use(totals, field, noun) {
  const all = sum(totals, field);
  return all > 0 && h("span", h("b", percent(sum(totals, `claimed_${field}`) / all)), h("span.quiet", ` of ${count(all, noun)} claimed`));
}
