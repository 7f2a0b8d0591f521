// What an app is in the middle of: its rollout, what it waits for, what failed, and what its nodes are fetching.

import { h } from "./dom.js";
import { count, number, sentence } from "./format.js";
import { badge, bar, prose } from "./widgets.js";

export function isEventful(app) {
  return Boolean(app.waiting || app.failure || !app.settled);
}

/** `most` bounds the members that are listed. */
export function progress(app, most) {
  const members = app.clusters.flatMap((cluster) => cluster.members);
  const working = members.filter((member) => member.detail);
  working.sort((a, b) => Boolean(b.transfer) - Boolean(a.transfer));
  const unlisted = working.length - most;
  return h(
    ".progress",
    rollout(app),
    app.waiting && h("p.reason", badge("waiting"), h("span", prose(sentence(app.waiting)))),
    app.failure && failure(app),
    working.length > 0 && h("ul.steps", working.slice(0, most).map(step)),
    unlisted > 0 && h("p.quiet", `and at least ${number(unlisted)} more`),
  );
}

function rollout({ state, settled, version, wanted, updated, outdated }) {
  if (state === "deleting") return h("p", "It goes once its requests have finished.");
  if (settled || !wanted || (updated >= wanted && !outdated && state !== "deploying")) return null;
  const doing = outdated ? `Rolling out version ${version}` : `Starting version ${version}`;
  const old = outdated ? `, ${count(outdated, "old one")} left` : "";
  const words = `${number(updated)} of ${count(wanted, "cluster")} ready${old}`;
  return h(".rollout", h("span", h("b", doing), " ", h("span.quiet", words)), bar(updated / wanted));
}

function failure({ failure, failed_version }) {
  const label = failed_version ? `version ${failed_version} failed` : "last failure";
  return h(".reason", badge("failed", label), h("pre", { tabindex: 0 }, failure));
}

function step({ node, group, detail, transfer }) {
  const where = h("span.where", node, " ", h("span.quiet", group));
  if (!transfer) return h("li", where, h("span.quiet", detail));
  const how = transfer.how && `${transfer.percent} % at ${transfer.how}`;
  return h("li.transfer", where, h("span", `fetching the ${transfer.what} `, h("span.quiet", how)), bar(transfer.percent / 100));
}
