// One app's page.

import { ask } from "./api.js";
import { clusterTable } from "./clusters.js";
import { h, redraw } from "./dom.js";
import { timeline } from "./events.js";
import { count, number } from "./format.js";
import { live } from "./live.js";
import { logs } from "./logs.js";
import { link } from "./places.js";
import { isEventful, progress } from "./progress.js";
import { trends } from "./trends.js";
import { trial } from "./trial.js";
import { badge, choices, panel } from "./widgets.js";

const SECONDS = 1.5;
const TABS = { "": "Overview", logs: "Logs", events: "Events", try: "Try it" };

export function appPage(place, signal) {
  const [, name, wanted] = place.path;
  const tab = Object.hasOwn(TABS, wanted) ? wanted : "";
  const facts = h("p.facts");
  const clusters = h(".content");
  const drawClusters = clusterTable(SECONDS);
  const status = live(signal, SECONDS, async () => {
    const app = await ask("GetApp", { app: name, brief: tab !== "" }, signal);
    redraw(facts, badge(app.state), factsOf(app).map((fact) => h("span", fact)));
    if (tab) return null;
    redraw(clusters, drawClusters(app));
    return isEventful(app) && h("section.panel.now", { "aria-label": "Happening now" }, progress(app, 8));
  });
  const views = {
    "": () => [trends(name, place, signal), panel("Clusters", null, clusters)],
    logs: () => logs(name, place, signal),
    events: () => timeline(name, place, signal),
    try: () => trial(name, signal),
  };
  const tabs = Object.entries(TABS).map(([it, text]) => [text, link(["apps", name, it].filter(Boolean)), it === tab]);
  return [h(".heading", h("h1", name), facts), choices("This app", tabs, "tabs"), status, h(".app", views[tab]())];
}

function factsOf(app) {
  const workers = Object.entries(app.workers).map(([group, each]) => `${number(each)} × ${group}`);
  return [
    `version ${app.version}`,
    `${number(app.ready)} of ${count(app.wanted, "cluster")} ready`,
    app.min_clusters !== app.max_clusters && `scales from ${number(app.min_clusters)} to ${number(app.max_clusters)}`,
    workers.length && `workers: ${workers.join(", ")}`,
    app.python && `Python ${app.python}, Ray ${app.ray}`,
  ].filter(Boolean);
}
