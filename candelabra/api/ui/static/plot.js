// A plot of the last minutes. Its colours are read from the style sheet, so they follow the theme.

import { element, find, setText } from "./dom.js";
import { HISTORY_SECONDS } from "./monitor.js";
import uPlot from "./vendor/uplot.js";

const HEIGHT = 150;
const SHORTEST = 60; // seconds across

const clock = (time) => new Date(1000 * time).toLocaleTimeString([], { hourCycle: "h23" });

// Each of `lines` is a name and a function that gives a value, or null, for each sample of a history.
export function plot({ title, lines, show, least, tick = (value) => value.toLocaleString("en") }) {
  const keys = Object.keys(lines).map((name) => element("span.key", {}, `${name} `, element("b")));
  const area = element("div.area", { role: "img", "aria-label": `${title} over time` });
  const node = element("figure.card", {}, element("figcaption", {}, element("h3", {}, title), ...keys), area);
  const style = (of, property) => () => getComputedStyle(of)[property];
  const axis = {
    stroke: style(area, "color"),
    grid: { stroke: style(node, "borderTopColor"), width: 1 },
    ticks: { show: false },
    font: "11px system-ui, sans-serif",
  };
  function showKeys({ cursor, data }) {
    keys.forEach((key, index) => {
      const value = data[index + 1]?.at(cursor.idx ?? -1);
      setText(find("b", key), value == null ? "–" : show(value));
    });
  }
  const span = (_, first, last) => [Math.max(Math.min(first, last - SHORTEST), last - HISTORY_SECONDS), last];
  const options = {
    width: 0,
    height: HEIGHT,
    padding: [10, 26, 0, 0], // on the right, half of a time's label
    legend: { show: false },
    cursor: { y: false, drag: { x: false }, points: { show: false } },
    scales: { x: { range: span }, y: { range: (_, __, most) => [0, Math.max(least, 1.05 * most)] } },
    axes: [
      { ...axis, grid: { show: false }, size: 24, space: 90, values: (_, times) => times.map(clock) },
      { ...axis, size: 46, gap: 2, space: 28, values: (_, values) => values.map(tick) },
    ],
    series: [
      {},
      ...keys.map((key) => ({
        stroke: style(key, "borderTopColor"),
        fill: style(key, "outlineColor"),
        width: 2,
        points: { show: false },
      })),
    ],
    hooks: { setCursor: [showKeys], setData: [showKeys] },
  };
  const chart = new uPlot(options, [[], ...keys.map(() => [])], area);
  new ResizeObserver(
    () => area.clientWidth && chart.setSize({ width: area.clientWidth, height: HEIGHT }),
  ).observe(area);
  return {
    node,
    update(history) {
      const values = Object.values(lines).map((line) => line(history));
      chart.setData([history.map((sample) => sample.time), ...values]);
    },
  };
}
