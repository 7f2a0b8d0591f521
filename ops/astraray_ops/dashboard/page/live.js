// Keeping a part of the page up to date, without being a burden to the fleet.

import { h, redraw } from "./dom.js";
import { sentence } from "./format.js";

/** An answer that took a second is followed by this many seconds of rest. */
const REST = 5;

/** Run `step` until `signal` aborts. It waits while the tab is hidden. The function that it returns runs one now. */
export function repeat(signal, seconds, step) {
  let wake = () => {};
  let hurried = false;
  const hurry = () => {
    hurried = true;
    wake();
  };
  document.addEventListener("visibilitychange", hurry, { signal });
  (async () => {
    while (!signal.aborted) {
      const began = performance.now();
      hurried = false;
      if (!document.hidden) await step();
      const pause = Math.max(1000 * seconds, Math.min(REST * (performance.now() - began), 10_000));
      if (!hurried) await new Promise((resolve) => setTimeout((wake = resolve), pause));
    }
  })();
  return hurry;
}

/**
 * An element that shows what `draw` returns, again and again. If `draw` fails it says why. It then keeps what it
 * showed, dimmed, unless the token may no longer see it or it is gone. `refresh()` draws it again at once.
 */
export function live(signal, seconds, draw) {
  const problem = h("p.problem");
  const content = h(".content");
  const element = h(".live", { "aria-busy": true }, problem, content);
  element.refresh = repeat(signal, seconds, async () => {
    try {
      redraw(content, await draw());
      redraw(problem);
    } catch (error) {
      if (signal.aborted) return;
      if (!error.code) console.error(error);
      if (error.fault === "caller") redraw(content);
      problem.dataset.code = error.code;
      redraw(problem, explain(error));
    }
    element.removeAttribute("aria-busy");
  });
  return element;
}

export function explain(error) {
  return error.code === "permission_denied" ? "Your token may not see this." : sentence(error.message);
}

/** For what a view can do without: a refusal gives null. */
export function ifAllowed(answer) {
  return answer.catch((error) => (error.fault === "caller" ? null : Promise.reject(error)));
}
