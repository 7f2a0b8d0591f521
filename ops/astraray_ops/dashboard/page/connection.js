// Whether the fleet answers: a word in the top bar, and a banner when it does not.

import { ask } from "./api.js";
import { h, redraw } from "./dom.js";
import { clock, sentence } from "./format.js";
import { repeat } from "./live.js";
import { badge, prose } from "./widgets.js";

const TROUBLES = {
  wrong_key: ["This page has no valid key.", "locked"],
  stopped: ["The dashboard has stopped.", "stopped"],
  unauthenticated: ["The fleet refuses your token.", "locked"],
};

export function watchConnection(label, banner) {
  const { signal } = new AbortController();
  let name = "";
  let heard = 0;
  repeat(signal, 2, async () => {
    let trouble = null;
    try {
      name = (await ask("fleet", {}, signal)).name;
      await ask("ListApps", { limit: 1 }, signal);
    } catch (error) {
      if (error.code !== "permission_denied") trouble = error;
    }
    if (!trouble) heard = Date.now();
    const [headline, word] = TROUBLES[trouble?.code] ?? ["The fleet is unreachable.", "unreachable"];
    const age = heard ? ` What you see is from ${clock(heard / 1000)}.` : "";
    document.body.classList.toggle("cut-off", Boolean(trouble));
    redraw(label, h("span.name", { title: name }, name.split("/").at(-1)), badge(trouble ? word : "live"));
    redraw(banner, trouble && h("p", h("strong", headline), " ", prose(sentence(trouble.message)), age));
  });
}
