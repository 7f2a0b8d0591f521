// Figures over time: a chart that the pointer and the arrow keys can read, and a sparkline.

import { h, redraw } from "./dom.js";
import { clock, roundUp } from "./format.js";

const POINTS = 120;
const SIDE = 1000;

/**
 * A line is `{label, field, tone}`, and perhaps `dashed`. With `gaps`, 0 means that there is no figure.
 * `show(trend)` draws it. Its legend gives the latest figures, or those under the cursor.
 */
export function chart({ title, lines, format, least, gaps = false }) {
  let trend = { points: [], step: 1 };
  let cursor = null;
  const legend = h(".legend");
  const plot = h(".plot", {
    tabindex: 0,
    role: "img",
    "aria-label": `${title} over time. The arrow keys move through it.`,
    onpointermove: (event) => {
      const { left, width } = plot.getBoundingClientRect();
      const away = (point) => Math.abs(across(trend, point.time) - (event.clientX - left) / width);
      move(trend.points.toSorted((a, b) => away(a) - away(b))[0]);
    },
    onkeydown: (event) => {
      const by = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
      if (by) move(trend.points[trend.points.indexOf(chosen()) + by] ?? chosen());
    },
    onpointerleave: () => move(null),
    onblur: () => move(null),
  });
  const chosen = () => trend.points.find((point) => point.time === cursor) ?? trend.points.at(-1);

  function move(point) {
    cursor = point?.time ?? null;
    legend.setAttribute("aria-live", cursor && document.activeElement === plot ? "polite" : "off");
    draw();
  }

  function draw() {
    const point = chosen();
    const most = Math.max(least, ...trend.points.flatMap((it) => lines.map(({ field }) => it[field])));
    const top = 2 * roundUp(most / 2);
    const figure = (value) => (value === undefined || (gaps && !value) ? "–" : format(value));
    const key = ({ label, field, tone }) => h("span.badge", { "data-tone": tone }, label, h("b", figure(point?.[field])));
    const x = cursor && SIDE * across(trend, point.time);
    redraw(legend, lines.map(key), cursor && h("time.quiet", clock(point.time)));
    redraw(
      plot,
      [1, 0.5, 0].map((share) => h("span.level", { "--share": share }, h("span", format(top * share)))),
      canvas(
        lines.map((line, at) => stroke(trend, line, top, gaps, at === 0 && !gaps)).reverse(),
        cursor && h("line.cursor", { x1: x, x2: x, y1: 0, y2: SIDE }),
      ),
      point && [0, 0.5, 1].map((share) => h("time", { "--share": share }, minuteAt(trend, share))),
    );
  }

  const element = h("figure.chart", h("figcaption", h("h3", title), legend), plot);
  element.show = (latest) => {
    trend = latest;
    draw();
  };
  draw();
  return element;
}

export function sparkline(trend, field) {
  const top = 1.1 * Math.max(...trend.points.map((point) => point[field])) || 1;
  return h("span.sparkline", canvas(stroke(trend, { field, tone: "accent" }, top, false, true)));
}

function canvas(...shapes) {
  return h("svg", { viewBox: `0 0 ${SIDE} ${SIDE}`, preserveAspectRatio: "none", "aria-hidden": "true" }, shapes);
}

/** A short history is stretched, up to a point, so that a young app's is not a sliver. */
function span({ points, step }) {
  return Math.min(Math.max(points.at(-1).time - points[0].time, 12 * step), POINTS * step);
}

function across(trend, time) {
  return 1 - (trend.points.at(-1).time - time) / span(trend);
}

function minuteAt(trend, share) {
  const text = clock(trend.points.at(-1).time - (1 - share) * span(trend));
  return span(trend) > 300 ? text.slice(0, -3) : text;
}

function stroke(trend, { field, tone, dashed }, top, gaps, filled) {
  const runs = [];
  let last = -Infinity;
  for (const point of trend.points) {
    const x = SIDE * across(trend, point.time);
    if (x < 0 || (gaps && !point[field])) continue;
    if (point.time - last > (gaps ? 1.5 : 3) * trend.step) runs.push([]);
    runs.at(-1).push([x.toFixed(1), (SIDE * (1 - point[field] / top)).toFixed(1)]);
    last = point.time;
  }
  const line = runs.map((run) => `M${run[0]}L${run.join(" ")}`).join("");
  const area = runs.map((run) => `M${run[0][0]},${SIDE}L${run.join(" ")}V${SIDE}Z`).join("");
  return [
    filled && h("path.area", { d: area, "data-tone": tone }),
    h(dashed ? "path.line.dashed" : "path.line", { d: line, "data-tone": tone }),
  ];
}
