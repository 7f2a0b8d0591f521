// A box in which to send an app one request.

import { call } from "./api.js";
import { h } from "./dom.js";
import { size } from "./format.js";
import { outcome } from "./outcome.js";
import { empty, panel } from "./widgets.js";

const MAX_BYTES = 100 * 2 ** 20;
const drafts = new Map();

export function trial(app, signal) {
  let sending = new AbortController();
  signal.addEventListener("abort", () => sending.abort());
  const oninput = () => drafts.set(app, text.value);
  const text = h("textarea", { rows: 9, spellcheck: "false", placeholder: '{"key": "value"}', oninput }, drafts.get(app));
  const file = h("input", { type: "file", onchange: choose });
  const forget = h("button", { type: "button", hidden: true, onclick: () => choose((file.value = "")) }, "Use JSON");
  const cancel = h("button", { type: "button", hidden: true, onclick: giveUp }, "Cancel");
  const result = h(".result", { "aria-live": "polite" }, empty("Nothing sent yet", "The request is a real one, to the running app."));

  function choose() {
    text.disabled = file.files.length > 0;
    forget.hidden = !text.disabled;
  }

  function giveUp() {
    sending.abort();
    cancel.hidden = true;
    result.replaceChildren(empty("Cancelled"));
  }

  async function send(event) {
    event.preventDefault();
    sending.abort();
    sending = new AbortController();
    const { signal } = sending;
    const value = file.files[0] ?? (text.value.trim() || "null");
    if (value.size > MAX_BYTES) return result.replaceChildren(empty(`The file is ${size(value.size)}`, "The limit is 100 MiB."));
    cancel.hidden = false;
    result.replaceChildren(empty("Waiting for the answer…"));
    const began = performance.now();
    const answer = await call(app, value, signal).catch((error) => error);
    if (signal.aborted) return;
    cancel.hidden = true;
    result.replaceChildren(outcome(app, answer, (performance.now() - began) / 1000, signal));
  }

  const onkeydown = (event) => event.key === "Enter" && (event.ctrlKey || event.metaKey) && send(event);
  const form = h(
    "form.request",
    { onsubmit: send, onkeydown },
    h("label", "A JSON value", text),
    h(".links", h("label", "Or a file, as bytes", file), forget),
    h(".links", h("button.primary", "Send"), cancel, h("span.quiet", "Ctrl+Enter")),
  );
  return h(".halves", panel("Request", null, form), panel("Answer", null, result));
}
