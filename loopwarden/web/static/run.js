// One run, for both the served page and the exported file.
//
// A `source` gives `parts(step, offset, limit)`, `children(offset, limit)`, `diff(step)`, `report()` and `download()`.
// It says if it is `live`, and whether it `has` another run to link to.

import { chart, scorePlot, spendPlot, testsPlot } from "./chart.js";
import { diffView, reportView, stepLinks } from "./detail.js";
import { diagram } from "./diagram.js";
import { button, card, empty, fill, h, load, meter, paced, pager, problem, refresh } from "./dom.js";
import {
  CUT_OFF,
  amount,
  capOf,
  capital,
  dollars,
  dueAt,
  duration,
  figure,
  folderName,
  isDemo,
  isResting,
  reasonOf,
  runLink,
  runTone,
  spentBy,
  status,
  tag,
  wasCutOff,
  when,
} from "./format.js";
import { timeline } from "./steps.js";
import { tasksView, testsView, whereView } from "./work.js";

const LONGEST_TITLE = 160;
export const CHILDREN_A_PAGE = 50;
const UNCERTAIN =
  "No provider confirmed this part, as when a call is cut off. It is counted at the most that it could cost.";
const MODELS = { demo: "demo planner: no LLM, no real money" };

/** The caller fills `actions`, `banner` and `sequel`. `head` has the goal, the policy and the table. */
export function runView(head, source) {
  const [heading, actions, banner, outcome] = [h("div"), h("div.actions"), h("div"), h("div")];
  const [states, totals, guards] = [h("div"), h("dl.totals"), h("div")];
  const [where, tests, taskList, sequel] = [h("div"), h("div"), h("div"), h("div")];
  const [spend, score, passing] = ["Spend", "Score", "Passing tests"].map((name) => chart(name, pick));
  const steps = timeline(source, pick);
  const [changes, report] = [h("div.pane"), h("div.pane.report")];
  const changesView = (text) =>
    text.note || !text ? empty(text.note ?? "No file has changed.") : diffView(text);
  const reportPane = ({ tree, note }) => [note && h("p.notice", note), reportView(tree)];
  const panes = tabs(steps.controls, {
    Steps: [steps.node],
    Changes: [changes, paced(() => load(changes, source.diff(), changesView))],
    Report: [report, paced(() => load(report, source.report(), reportPane), 2000)],
  });
  const family = subAgents(source);
  const download = button("Download JSON", () =>
    source.download().catch((error) => banner.append(problem(error))),
  );

  function pick(step) {
    panes.select("Steps");
    const summary = steps.open(step);
    summary?.focus({ preventScroll: true });
    summary?.scrollIntoView({ block: "center" });
  }

  /** `rows` are the steps to show, and `state` and `moves` what to light. */
  function show({ run, children, child_count: childCount, tasks, pruned, rows, state, moves }) {
    const points = reconciled(
      rows.filter((row) => !row.pruned),
      run,
    );
    const last = points.at(-1) ?? { spent: 0, uncertain: 0, elapsed: 0 };
    const best = rows
      .flatMap((row) => [{ step: 0, attempt: row.baseline }, row])
      .findLast(({ attempt }) => attempt?.kept && Number.isFinite(attempt.score));
    const hits = rows.flatMap((row) => row.guards.map((hit) => ({ ...hit, step: row.step })));
    const resting = isResting(run) && run.resume_at;
    const { status: standing, needs_person: stalled, achieved, project, branch, handover } = run;
    const tally = rows.findLast((row) => row.attempt?.tests?.failing)?.attempt.tests;
    refresh(heading, [standing, stalled, run.model, resting, achieved, project], () =>
      title(head, run, source),
    );
    refresh(where, [project, branch, handover], () => handover && whereView(run));
    refresh(tests, [tally], () => tally && testsView(tally));
    refresh(taskList, tasks, () => tasks.length > 0 && tasksView(tasks, run, source.has));
    refresh(
      outcome,
      [standing, stalled, run.stop_reason, run.detail, run.content, !run.question, resting, pruned],
      () => ending(run, pruned, source.live),
    );
    refresh(states, [state, moves], () => diagram(head.table, state, moves));
    refresh(guards, hits.length, () => hits.length > 0 && evidence(hits, pick));
    family.show(children, tasks.length ? 0 : childCount); // a task links to its own runs
    refresh(totals, [run, last, best], () => sums(run, last, best, head.policy, pruned, pick));
    const drawn = !run.own_login && (!pruned || rows.some((row) => row.cost && !row.pruned));
    const curve = points.flatMap(({ trail, ...end }) => [...trail.map((on) => ({ ...end, ...on })), end]);
    spend.show(drawn ? spendPlot(curve, capOf(run), head.policy) : null);
    passing.show(testsPlot(rows));
    score.show(scorePlot(rows));
    steps.show(source.live && run.live ? underway(rows) : rows, best?.step);
    panes.reload();
  }

  const node = h(
    "article.run",
    h("header.heading", heading, h("div.actions", actions, download)),
    banner,
    outcome,
    sequel,
    h(
      "div.columns",
      h("div.side", where, card("Totals", totals), h("div.lesser", card("State", states), family.node)),
      h(
        "div.wide",
        taskList,
        h("div.charts", passing.node, score.node, spend.node),
        tests,
        guards,
        panes.node,
      ),
    ),
  );
  return { node, actions, banner, sequel, steps, show };
}

/** A live run's newest step is blank until its reply comes, which must not read as a lost result. */
function underway(rows) {
  const last = rows.at(-1);
  return !last || last.title || last.outcome ? rows : rows.with(-1, { ...last, outcome: "In progress…" });
}

/** Totals know of spend that no row has: that of a pruned run, or held by a driver that died. */
function reconciled(rows, run) {
  const last = rows.at(-1) ?? { step: run.steps, elapsed: 0, spent: 0, uncertain: 0 };
  const spent = spentBy(run) ?? last.spent;
  const uncertain = run.budget_unit === "usd" ? run.cost_uncertain : last.uncertain;
  return run.live || run.replaying || spent <= last.spent
    ? rows
    : [...rows, { ...last, trail: [], spent, uncertain }];
}

/** It leads with what the run has achieved, if it has measured that. */
function title({ goal, continues }, run, source) {
  const long = goal.length > LONGEST_TITLE;
  const aim = long ? `${goal.slice(0, LONGEST_TITLE)}…` : goal;
  const other = (id) => h("code", source.has(id) ? runLink(id) : id);
  return [
    h(
      "nav.trail",
      source.live && h("a", { href: "#/" }, "Runs"),
      run.parent && other(run.parent),
      h("code", run.run_id),
    ),
    h("h1", run.achieved || aim || run.headline),
    run.achieved && h("p.aim", aim),
    h(
      "p.byline",
      h("span", { role: "status" }, status(run)),
      run.project && h("code.project", { title: run.project }, folderName(run.project)),
      run.model && h("span", MODELS[run.model] ?? run.model),
      h("span", `started ${when(run.created)}`),
      continues && h("span", "continues ", other(continues)),
    ),
    long && h("details.goal", h("summary", "The whole goal"), h("pre", goal)),
  ];
}

function ending(run, pruned, live) {
  const reason = reasonOf(run);
  const why = wasCutOff(run) ? CUT_OFF : reason && run.cause;
  const label = run.degraded ? capital(reason || run.status) : capital(run.shortfall || "result");
  return [
    !(live && run.question) &&
      (why || reason || (run.content && !run.live)) &&
      h(
        `section.notice.${run.shortfall || run.needs_person ? "wary" : runTone(run)}`,
        { "aria-label": "Outcome" },
        h("h2", label),
        isResting(run) && h("p", "It goes on by itself on ", dueAt(run.resume_at), "."),
        why && h(isResting(run) ? "p.aside" : "p", why),
        run.content && !run.degraded && h("p.content", run.content),
        run.content &&
          run.degraded &&
          h("details", h("summary", "Partial result"), h("p.content", run.content)),
      ),
    pruned && h("p.notice", "Old detail of this run has been pruned. Its totals are whole."),
  ];
}

const of = (value, limit) => [value, limit != null && h("small", ` of ${limit}`)];
const limited = (value, limit) => of(figure(value), limit && figure(limit));

function sums(run, last, best, policy, pruned, onpick) {
  const [{ unit }, cap] = [policy, capOf(run)];
  const steps = limited(run.steps, policy.max_steps);
  const score = best && [
    figure(best.attempt.rounded),
    best.step ? stepLinks([best.step], onpick) : h("small", "at the start"),
  ];
  const spent = unit !== "usd" && cap ? figure(last.spent) : amount(last.spent, unit);
  const facts = {
    Spend: [
      of(spent, cap && amount(cap, unit)),
      cap && meter(last.spent, last.uncertain, cap),
      isDemo(run) && (run.cost > 0 || cap) && h("p.aside", "Made-up money: this is a demo."),
    ],
    Cost: unit !== "usd" && dollars(run.cost),
    Counted:
      !(run.cost || run.tokens_used || run.own_login || run.replaying) && "only calls made through the run",
    Uncertain: run.cost_uncertain > 0 && [dollars(run.cost_uncertain), h("p.aside", UNCERTAIN)],
    "Outside the cap": run.cost_outside > 0 && dollars(run.cost_outside),
    "Held now": run.held > 0 && dollars(run.held),
    "Shared budget": policy.shared_budget,
    "Best score": score,
    Steps: steps,
    "Tool calls": limited(run.tool_calls, policy.max_tool_calls),
    Tokens: limited(run.tokens_used, policy.max_tokens),
    "Working time": !pruned && of(duration(last.elapsed), policy.timeout && duration(policy.timeout)),
  };
  const unknown = run.own_login ? "Not counted with its own login" : run.unknown && "Not known at this step";
  const known = unknown ? { Spend: h("small", unknown), "Best score": score, Steps: steps } : facts;
  return Object.entries(known).map(([name, value]) => value && h("div", h("dt", name), h("dd", value)));
}

/** The last hit of each kind. The earlier ones are in their steps. */
function evidence(hits, onpick) {
  const line = (same) => {
    const { guard, verdict, evidence: text, steps, step } = same.at(-1);
    const times = same.length > 1 && h("small", ` (the last of ${figure(same.length)})`);
    const links = stepLinks(steps.length ? steps : [step], onpick);
    return h("li", tag(verdict), h("p", h("code", guard), text, times, links));
  };
  const kinds = Map.groupBy(hits, (hit) => `${hit.guard} ${hit.verdict}`);
  return card("Guards", h("ul.guards", [...kinds.values()].reverse().map(line)));
}

function subAgents(source) {
  const body = h("div");
  const node = card("Sub-agents", body);
  let [offset, newest, total] = [0, [], 0];
  const line = (child) =>
    h(
      "li",
      h("code", runLink(child.run_id)),
      status(child),
      h(
        "p",
        `${dollars(child.cost)} · `,
        child.goal.length > 120 ? `${child.goal.slice(0, 120)}…` : child.goal,
      ),
    );

  function turnTo(to) {
    offset = to;
    load(
      body,
      Promise.all([offset ? source.children(offset, CHILDREN_A_PAGE) : newest, offset, total]),
      ([children]) => [
        h("ul.facts.family", children.map(line)),
        pager({ offset, size: CHILDREN_A_PAGE, total }, turnTo),
      ],
    );
  }

  function show(children, count) {
    [newest, total, node.hidden] = [children, count, !count];
    turnTo(offset);
  }

  return { node, show };
}

/** `panes` maps a name to its node, and to what loads it each time it is shown. */
function tabs(controls, panes) {
  const names = Object.keys(panes);
  let chosen;
  const buttons = names.map((name) => button(name, () => select(name), { role: "tab" }));
  const panel = h("div", { role: "tabpanel" });
  const reload = () => panes[chosen][1]?.();

  function select(name) {
    if (name !== chosen) fill(panel, panes[name][0]).setAttribute("aria-label", name);
    chosen = name;
    controls.hidden = name !== names[0];
    buttons.forEach((each, at) => {
      each.setAttribute("aria-selected", names[at] === name);
      each.tabIndex = names[at] === name ? 0 : -1;
    });
    reload();
  }

  function onkeydown({ key }) {
    const by = { ArrowLeft: -1, ArrowRight: 1 }[key];
    if (!by) return;
    const at = (names.indexOf(chosen) + by + names.length) % names.length;
    select(names[at]);
    buttons[at].focus();
  }

  select(names[0]);
  const node = h(
    "section.card.tabs",
    h("header", h("div", { role: "tablist", onkeydown }, buttons), controls),
    panel,
  );
  return { node, select, reload };
}

export function save(name, json) {
  const url = URL.createObjectURL(new Blob([json], { type: "application/json" }));
  h("a", { href: url, download: `${name}.json` }).click();
  setTimeout(() => URL.revokeObjectURL(url), 60_000);
}
