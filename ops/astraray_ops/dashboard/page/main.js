// Shows the page that the address names.

import { takeKey } from "./api.js";
import { appPage } from "./app.js";
import { watchConnection } from "./connection.js";
import { h, redraw } from "./dom.js";
import { timeline } from "./events.js";
import { nodesPage } from "./nodes.js";
import { overview } from "./overview.js";
import { here, link } from "./places.js";
import { offerThemes } from "./theme.js";

const SECTIONS = { "": "Overview", nodes: "Nodes", events: "Events" };
const main = document.querySelector("main");
let leaving = new AbortController();

function pageAt({ path: [section, name] }) {
  if (section === "apps" && name) return [name, appPage];
  if (section === "nodes") return ["Nodes", nodesPage];
  if (section === "events") return ["Events", (...rest) => [h(".heading", h("h1", "Events")), timeline("", ...rest)]];
  return ["Overview", overview];
}

function show() {
  takeKey();
  leaving.abort();
  leaving = new AbortController();
  const place = here();
  const [title, page] = pageAt(place);
  const section = ([path, text]) => h("a", { href: link([path]), "aria-current": text === title && "page" }, text);
  document.title = `${title} · AstraRay`;
  redraw(document.getElementById("sections"), Object.entries(SECTIONS).map(section));
  main.replaceChildren(h(".page", page(place, leaving.signal)));
}

addEventListener("hashchange", () => {
  // The link that was followed is gone, so a keyboard goes on from its twin, or else from the top.
  const followed = main.contains(document.activeElement) && document.activeElement.getAttribute("href");
  show();
  const twin = [...main.querySelectorAll("nav a")].find((it) => it.getAttribute("href") === followed);
  (twin ?? main).focus({ preventScroll: true });
});
offerThemes(document.getElementById("theme"));
show();
watchConnection(document.getElementById("fleet"), document.getElementById("banner"));
