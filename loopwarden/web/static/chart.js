// Spend, score and passing tests against the time for which the run has been working.

import { fill, h, svg } from "./dom.js";
import { amount, duration, figure } from "./format.js";

const [HEIGHT, TOP, FLOOR] = [196, 12, 172];
const MOST_POINTS = 400;
const LABEL_HEIGHT = 13;

/** A chart that fits its box. `onpick` gets the step that is clicked. */
export function chart(title, onpick) {
  const [readout, box] = [h("span.readout"), h("div.plot")];
  const node = h("section.card.chart", { "aria-label": title }, h("header", h("h2", title), readout), box);
  let plot;
  const draw = () => plot && box.clientWidth && fill(box, drawPlot(plot, box.clientWidth, readout, onpick));
  new ResizeObserver(draw).observe(box);
  return {
    node,
    show(next) {
      plot = next;
      node.hidden = !plot;
      draw();
    },
  };
}

/** `points` have `step`, `elapsed`, `spent` and `uncertain`. */
export function spendPlot(points, cap, { unit, thresholds }) {
  const last = points.at(-1) ?? { spent: 0, uncertain: 0 };
  const shown = thinned(points, (point) => point.spent);
  const line = [{ elapsed: 0, spent: 0, uncertain: 0 }, ...shown];
  const top = Math.max(cap ?? 0, last.spent) || 1;
  const say = ({ spent, uncertain }) =>
    amount(spent, unit) + (uncertain ? `, ${amount(uncertain, unit)} of it uncertain` : "");
  return {
    points,
    say,
    summary: last.uncertain
      ? [h("i.swatch"), `${amount(last.uncertain, unit)} uncertain`]
      : cap
        ? ""
        : "no cap",
    range: [0, top],
    label: (value) => (unit !== "usd" ? figure(value) : top > 3 ? `$${figure(value)}` : amount(value, unit)),
    lines: Object.entries(cap ? thresholds : {}).map(([name, share]) => [
      name,
      `${share}% ${name}`,
      (cap * share) / 100,
    ]),
    marks(x, y) {
      const edge = (value) => line.map((point) => `${x(point.elapsed)},${y(value(point))}`);
      const [total, certain] = [edge((point) => point.spent), edge((point) => point.spent - point.uncertain)];
      const end = line.at(-1);
      return [
        svg("polygon.area", { points: [...certain, `${x(end.elapsed)},${y(0)}`].join(" ") }),
        last.uncertain > 0 && svg("polygon.doubt", { points: [...total, ...certain.toReversed()].join(" ") }),
        svg("polyline.line", { points: total.join(" ") }),
        svg("circle.dot.kept", { cx: x(end.elapsed), cy: y(end.spent), r: 3.5 }),
      ];
    },
  };
}

/** A range that has room around these values. */
function around(values) {
  const [low, high] = [Math.min(...values), Math.max(...values)];
  const margin = (high - low || Math.abs(high) || 1) / 12;
  return [low - margin, high + margin];
}

/** The numbers that an evaluator returned. Which way is better is not known, so none is marked as kept. */
function numberPlot(rows) {
  const points = rows.filter((row) => Number.isFinite(row.score));
  if (!points.length) return null;
  const shown = thinned(points, (point) => point.score);
  return {
    points,
    say: ({ score }) => figure(score),
    summary: `latest ${figure(+points.at(-1).score.toPrecision(6))}`,
    range: around(shown.map((point) => point.score)),
    label: figure,
    lines: [],
    marks: (x, y) => [
      svg("polyline.line", {
        points: shown.map(({ elapsed, score }) => `${x(elapsed)},${y(score)}`).join(" "),
      }),
      shown.map(({ elapsed, score }) => svg("circle.dot.kept", { cx: x(elapsed), cy: y(score), r: 2.5 })),
    ],
  };
}

export function scorePlot(rows) {
  const points = rows
    .flatMap((row, at) => [
      { step: row.step, elapsed: rows[at - 1]?.elapsed ?? 0, attempt: row.baseline },
      row,
    ])
    .filter((point) => Number.isFinite(point.attempt?.score));
  if (!points.length) return numberPlot(rows);
  const shown = thinned(points, (point) => point.attempt.score);
  const bests = shown.filter((point) => Number.isFinite(point.attempt.best));
  const ends = ({ score, spread }) => [score - (spread ?? 0), score + (spread ?? 0)];
  const values = [
    ...shown.flatMap((point) => ends(point.attempt)),
    ...bests.map((point) => point.attempt.best),
  ];
  return {
    points,
    say: ({ attempt }) =>
      `${figure(attempt.rounded)}${attempt.gain && ` (${attempt.gain})`}, ${attempt.kept ? "kept" : "not kept"}`,
    summary: [h("i.swatch.kept"), "kept", h("i.swatch.dropped"), "not kept"],
    range: around(values),
    label: figure,
    lines: [],
    marks: (x, y) => [
      svg("path.line", {
        d: bests
          .map(({ elapsed, attempt }, i) => `${i ? "H" : "M"}${x(elapsed)} ${i ? "V" : ""}${y(attempt.best)}`)
          .join(""),
      }),
      shown
        .filter(({ attempt }) => attempt.spread)
        .map(({ elapsed, attempt }) =>
          svg("path.spread", { d: `M${x(elapsed)} ${ends(attempt).map(y).join("V")}` }),
        ),
      shown.map(({ elapsed, attempt }) =>
        svg(`circle.dot${attempt.kept ? ".kept" : ""}`, { cx: x(elapsed), cy: y(attempt.score), r: 3 }),
      ),
    ],
  };
}

/** Each attempt's passing tests. The line follows the version that was kept. */
export function testsPlot(rows) {
  const points = rows.filter((row) => row.attempt?.tests?.total);
  if (!points.length) return null;
  const passing = ({ attempt }) => attempt.tests.passing;
  const isKept = ({ attempt }) => attempt.kept || attempt.baseline;
  const kept = thinned(points.filter(isKept), passing);
  if (kept.length) kept.push({ ...kept.at(-1), elapsed: points.at(-1).elapsed });
  const total = points.reduce((most, { attempt }) => Math.max(most, attempt.tests.total), 0);
  return {
    points,
    say: (point) => `${figure(passing(point))} of ${figure(point.attempt.tests.total)} pass`,
    summary: [h("i.swatch.kept"), "kept", h("i.swatch.dropped"), "not kept"],
    range: [0, total],
    label: (value) => (Number.isInteger(value) ? figure(value) : ""),
    lines: [["tests", `all ${figure(total)}`, total]],
    marks: (x, y) => [
      svg("path.line", {
        d: kept
          .map((point, i) => `${i ? "H" : "M"}${x(point.elapsed)} ${i ? "V" : ""}${y(passing(point))}`)
          .join(""),
      }),
      thinned(points, passing).map((point) =>
        svg(`circle.dot${isKept(point) ? ".kept" : ""}`, {
          cx: x(point.elapsed),
          cy: y(passing(point)),
          r: 3,
        }),
      ),
    ],
  };
}

/** Few enough points to draw, with the lowest and highest of each stretch, so that no spike is lost. */
function thinned(points, value) {
  const size = Math.ceil(points.length / (MOST_POINTS / 2));
  const kept = new Set(points.slice(-1));
  for (let at = 0; at < points.length; at += size) {
    const stretch = points.slice(at, at + size).sort((a, b) => value(a) - value(b));
    kept.add(stretch[0]).add(stretch.at(-1));
  }
  return points.filter((point) => kept.has(point));
}

/** Round values between `low` and `high`, at most `most` gaps apart. */
function ticks(low, high, most, sizes = []) {
  const least = (high - low) / most;
  const power = 10 ** Math.floor(Math.log10(least));
  const gap =
    (least > 1 && sizes.find((size) => size >= least)) ||
    [1, 2, 5, 10].find((n) => n * power >= least) * power;
  const first = Math.ceil(low / gap);
  return Array.from(
    { length: Math.floor(high / gap + 1e-9) - first + 1 },
    (_, i) => +((first + i) * gap).toPrecision(12) || 0,
  );
}

const CLOCK_GAPS = [2, 5, 10, 30, 60, 120, 300, 600, 1800, 3600, 7200, 21600, 43200, 86400, 172800, 604800];

function drawPlot(plot, width, readout, onpick) {
  const [low, high] = plot.range;
  const levels = ticks(low, high, 6);
  const left = 12 + 6.5 * Math.max(...levels.map((level) => plot.label(level).length));
  const right = width - Math.max(14, ...plot.lines.map(([, text]) => 16 + 6.5 * text.length));
  const span = plot.points.at(-1)?.elapsed || 1;
  const x = (elapsed) => +(left + ((right - left) * elapsed) / span).toFixed(1);
  const y = (value) => +(FLOOR - ((FLOOR - TOP) * (value - low)) / (high - low)).toFixed(1);

  const cursor = svg("line.cursor", { y1: TOP, y2: FLOOR, x1: -9, x2: -9 });
  const nearest = ({ offsetX }) => {
    const distance = (point) => Math.abs(x(point.elapsed) - offsetX);
    return plot.points.reduce((best, point) => (distance(point) < distance(best) ? point : best));
  };
  const point = (at) => {
    fill(readout, at ? `step ${figure(at.step)}: ${plot.say(at)}` : plot.summary);
    for (const end of ["x1", "x2"]) cursor.setAttribute(end, at ? x(at.elapsed) : -9);
  };
  point(null);
  const last = plot.points.at(-1);
  return svg(
    "svg",
    {
      width,
      height: HEIGHT,
      role: "img",
      "aria-label": last ? `At step ${last.step}: ${plot.say(last)}` : "Nothing yet",
      onpointermove: (event) => last && point(nearest(event)),
      onpointerleave: () => point(null),
      onclick: (event) => last && onpick(nearest(event).step),
    },
    svg(
      "pattern",
      { id: "hatch", width: 4, height: 4, patternUnits: "userSpaceOnUse", patternTransform: "rotate(45)" },
      svg("rect", { width: 2, height: 4 }),
    ),
    levels.map((level) => [
      svg("line.grid", { x1: left, x2: right, y1: y(level), y2: y(level) }),
      svg("text.level", { x: left - 8, y: y(level), dy: "0.35em" }, plot.label(level)),
    ]),
    ticks(0, span, Math.max(2, (right - left) / 60), CLOCK_GAPS).map((time) =>
      svg("text.time", { x: x(time), y: HEIGHT - 5 }, duration(time)),
    ),
    thresholdLines(plot.lines, left, right, y),
    plot.marks(x, y),
    cursor,
  );
}

/** The lines lie close together, so their labels fan out. */
function thresholdLines(lines, left, right, y) {
  let above = -Infinity;
  return lines.toReversed().map(([name, text, value]) => {
    above = Math.max(y(value) - 5, above + LABEL_HEIGHT);
    return svg(
      `g.threshold.${name}`,
      svg("path", { d: `M${left},${y(value)} H${right} L${right + 10},${above}` }),
      svg("text", { x: right + 13, y: above, dy: "0.35em" }, text),
    );
  });
}
