// The table of all apps.

import { ask } from "./api.js";
import { sparkline } from "./chart.js";
import { h } from "./dom.js";
import { duration, number, percent } from "./format.js";
import { ifAllowed } from "./live.js";
import { link } from "./places.js";
import { badge, empty, table } from "./widgets.js";

const MOST = 20;
const RECENT = 3;

export async function appTable(apps, filter, signal) {
  if (!apps.length) return empty("No app is deployed", "Make one with `astraray init`, then run `astraray deploy` on its folder.");
  const matching = apps.filter((app) => `${app.name} ${app.state}`.includes(filter.trim().toLowerCase()));
  if (!matching.length) return empty("No app matches");
  const rows = await Promise.all(matching.slice(0, MOST).map((app) => withLoad(app, signal)));
  const none = () => h("span.quiet", "–");
  return [
    table(rows, [
      ["App", ({ name }) => h("a.strong", { href: link(["apps", name]) }, name)],
      ["State", (it) => badge(it.state)],
      ["Version", (it) => it.version, ".number.wide"],
      ["Clusters", (it) => `${number(it.ready)} / ${number(it.wanted)}`, ".number"],
      ["Requests/s", (it) => (it.trend ? number(it.answered + it.failed) : none()), ".number"],
      ["Last 10 min", (it) => it.trend && sparkline(it.trend, "answered"), ".wide"],
      ["Failed", (it) => (it.failed ? h("span.alarm", percent(it.failed / (it.answered + it.failed))) : none()), ".number.wide"],
      ["Median", (it) => (it.p50 ? duration(it.p50) : none()), ".number.wide"],
      ["p99", (it) => (it.p99 ? duration(it.p99) : none()), ".number.wide"],
    ]),
    matching.length > MOST && h("p.foot", `These are the first ${MOST} of ${number(matching.length)}. Filter to find the others.`),
  ];
}

/** Rates are averaged over a few steps, which keeps the figures from jumping. */
async function withLoad(app, signal) {
  const trend = await ifAllowed(ask("GetTrend", { app: app.name }, signal));
  const recent = trend?.points.slice(-RECENT) ?? [];
  const mean = (field) => recent.reduce((total, point) => total + point[field] / recent.length, 0);
  const { p50, p99 } = recent.findLast((point) => point.p50) ?? {};
  return { ...app, trend, p50, p99, answered: mean("answered"), failed: mean("failed") };
}
