// An app's clusters, and the share of its requests that each one's weight earns.

import { sparkline } from "./chart.js";
import { h } from "./dom.js";
import { count, number, percent, sum } from "./format.js";
import { link } from "./places.js";
import { badge, bar, empty, table } from "./widgets.js";

const KEPT = 60;
const NODES_NAMED = 3;

/** Return a function that draws an app's status. It remembers the weights that it has drawn. */
export function clusterTable(seconds) {
  let weights = new Map();
  return (app) => {
    const { name, clusters } = app;
    const time = Date.now() / 1000;
    const kept = ({ id, weight }) => [...(weights.get(id) ?? []), { time, weight }].slice(-KEPT);
    weights = new Map(clusters.map((cluster) => [cluster.id, kept(cluster)]));
    if (!clusters.length) return empty("No cluster is running", app.state === "idle" ? "The next request starts one." : "");

    const ready = clusters.filter((cluster) => cluster.state === "ready");
    const total = sum(ready, "weight");
    const heaviest = Math.max(...ready.map((cluster) => cluster.weight));
    const whole = ready.length >= app.ready;
    const weight = (it) => [bar(it.weight / heaviest), whole ? percent(it.weight / total) : number(it.weight)];
    const weighed = (cell) => (it) => (it.state === "ready" && it.weight ? cell(it) : h("span.quiet", "–"));
    const logs = ({ id }) => link(["apps", name, "logs"], { cluster: id });
    return [
      table(clusters, [
        ["Cluster", (it) => h("a.id", { href: logs(it), title: "Its logs" }, it.id)],
        ["State", (it) => badge(it.state)],
        ["Version", (it) => it.version, ".number"],
        ["Nodes", nodesOf, ".wide.wraps.roomy"],
        ["Kind", (it) => h("span.quiet", [it.pool, it.tier, it.shape, ...it.engines].filter(Boolean).join(" · ")), ".wide.wraps.roomy"],
        ["Running", (it) => number(it.running), ".number"],
        ["Queued", (it) => number(it.queued), ".number"],
        ["Weight", weighed((it) => h("span.gauge", weight(it)))],
        ["Since this page opened", weighed((it) => sparkline({ points: weights.get(it.id), step: 5 * seconds }, "weight")), ".wide"],
      ]),
      !whole && h("p.foot", `${count(clusters.length, "cluster")} are listed. Those that are not ready are chosen first.`),
    ];
  };
}

function nodesOf({ members }) {
  const nodes = [...new Set(members.map((member) => member.node))];
  const more = nodes.length > NODES_NAMED ? ` and ${number(nodes.length - NODES_NAMED)} more` : "";
  return h("span", { title: nodes.join(", ") }, nodes.slice(0, NODES_NAMED).join(", ") + more);
}
