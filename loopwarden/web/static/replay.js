// The exported file: a run and those below it, from embedded data, with a control that steps through each.

import { button, fill, h } from "./dom.js";
import { figure } from "./format.js";
import { CHILDREN_A_PAGE, runView, save } from "./run.js";

const BEAT = 1200;
const UNDER_WAY = {
  status: "running",
  replaying: true,
  degraded: true,
  needs_person: false,
  stop_reason: null,
  answer: null,
  content: "",
  shortfall: "",
  handover: "",
  branch: "",
};

const { record, runs } = JSON.parse(document.getElementById("data").textContent);
let timer = 0;

const recordOf = (id, within = record) =>
  within.run.run_id === id ? within : within.children.map((child) => recordOf(id, child)).find(Boolean);

/** The runs below this one, newest first, as they stood at the end of `row`, or else at the very end. */
function childrenAt(id, row) {
  const below = Object.values(runs).filter(({ view }) => view.run.parent === id);
  const then = ({ view: { run, steps } }) => {
    if (!row || run.updated <= row.at) return run;
    const cost = steps.findLast((each) => each.at <= row.at)?.total_cost ?? 0;
    return { ...run, ...UNDER_WAY, cost };
  };
  return below
    .filter(({ view }) => !row || view.run.created <= row.at)
    .map(then)
    .reverse();
}

/** `at()` gives the row that the replay is at, if that is not the last. */
function sourceFor(id, at) {
  const { parts, diff, diffs, so_far: soFar, report } = runs[id];
  const note = `This file has the diffs of only the last ${figure(Object.keys(diffs).length)} steps that changed files.`;
  const diffUpTo = (row) => {
    const [, text] = soFar.find(([step]) => step <= row.step) ?? [0, ""];
    return text ?? { note: "This file does not have the changes up to this step." };
  };
  return {
    live: false,
    has: (other) => Object.hasOwn(runs, other),
    parts: async (step, offset, limit) => ({
      parts: parts[step].slice(offset, offset + limit),
      total: parts[step].length,
    }),
    children: async (offset, limit) => childrenAt(id, at()).slice(offset, offset + limit),
    diff: async (step) => (step ? (diffs[step] ?? { note }) : at() ? diffUpTo(at()) : diff),
    report: async () => ({ ...report, note: at() && "This is the report of the whole run." }),
    download: async () => save(id, JSON.stringify(recordOf(id))),
  };
}

/** The run as it stood when the last of `rows` ended. */
function standing(ended, rows) {
  const row = rows.at(-1);
  const achieved = rows.findLast((each) => each.headline)?.headline ?? "";
  const run = { ...ended, ...UNDER_WAY, achieved, held: 0, cost_outside: 0, unknown: row.pruned };
  Object.assign(run, {
    steps: row.step,
    budget: row.cap,
    tokens_used: row.tokens,
    tool_calls: row.tool_calls,
  });
  Object.assign(run, { cost: row.total_cost, cost_uncertain: row.total_uncertain });
  const moves = {};
  let state = rows[0].pruned || rows[0].seq > 2 ? null : "idle";
  for (const next of rows.flatMap((each) => each.states)) {
    if (state) moves[`${state} ${next}`] = (moves[`${state} ${next}`] ?? 0) + 1;
    state = next;
  }
  return { run, state, moves, tasks: [] };
}

function replay() {
  const wanted = location.hash.replace("#/runs/", "");
  const id = Object.hasOwn(runs, wanted) ? wanted : record.run.run_id;
  const { view } = runs[id];
  let early; // the row that it is at, unless that is the last
  const source = sourceFor(id, () => early);
  const page = runView(view, source);
  const total = view.steps.length;
  const slider = h("input", { type: "range", min: 1, max: total, value: total, "aria-label": "Step" });
  const [position, play] = [h("output"), button("Play", () => playing(!timer), { class: "primary" })];

  function goTo(number) {
    slider.value = number;
    const rows = view.steps.slice(0, +slider.value);
    const row = rows.at(-1);
    page.steps.closeAll();
    early = rows.length < total && row;
    const below = childrenAt(id, early);
    const family = { children: below.slice(0, CHILDREN_A_PAGE), child_count: below.length };
    page.show({ ...view, state: view.run.state, rows, ...family, ...(early && standing(view.run, rows)) });
    if (rows.length === total) playing(false);
    if (!row) return;
    page.steps.open(row.step);
    fill(position, `Step ${figure(row.step)} of ${figure(view.steps.at(-1).step)}`);
  }

  function playing(on) {
    clearInterval(timer);
    timer = on ? setInterval(() => goTo(+slider.value + 1), BEAT) : 0;
    fill(play, on ? "Pause" : "Play");
    if (on && +slider.value === total) goTo(1);
  }

  slider.addEventListener("input", () => goTo(slider.value));
  if (total > 1) {
    const by = (steps) => () => goTo(+slider.value + steps);
    fill(
      page.banner,
      h("div.player", play, button("Previous", by(-1)), button("Next", by(1)), slider, position),
    );
    page.banner.className = "pinned";
  }
  fill(document.querySelector("main"), page.node);
  scrollTo(0, 0);
  goTo(total);
}

addEventListener("hashchange", replay);
replay();
