// The form that starts a run.

import { newId, post } from "./api.js";
import { button, card, fill, form, h, problem, refresh } from "./dom.js";
import { amount } from "./format.js";

const EXAMPLES = [
  ["Calculate and remember", "Calculate 17 × 23 and remember the result as launch score"],
  ["Recall", "Recall launch score"],
  ["Fail", "Calculate 1 / 0 and remember the result as launch score"],
  ["Get stuck", "Keep recalling treasure"],
  ["Run low on budget", "Keep recalling treasure", "0.05"],
];
const DEMO_TERMS = "The demo calls no model and spends no money. With a budget, a call costs a made-up cent.";
const [DRAFT, MODE] = ["loopwarden-draft", "loopwarden-mode"];

/** Returns its node, and the function to call with the server's status. */
export function composer() {
  const goal = h("textarea", {
    rows: 3,
    required: true,
    "aria-label": "Goal",
    placeholder: "What should the agent do?",
  });
  const live = h("option", { value: "live" });
  const onchange = () => localStorage.setItem(MODE, mode.value);
  const mode = h("select", { onchange }, h("option", { value: "demo" }, "Demo planner"), live);
  const budget = h("input", { inputmode: "decimal", size: 11 });
  const [start, said, terms] = [h("button.primary", "Start run"), h("div"), h("p.aside.terms")];
  let server;

  // The draft outlasts a visit to a run, and a reload. `sent` is a start whose reply has not come.
  const draft = JSON.parse(sessionStorage.getItem(DRAFT)) ?? { goal: "", budget: "" };
  const keep = (change) => sessionStorage.setItem(DRAFT, JSON.stringify(Object.assign(draft, change)));
  [goal.value, budget.value] = [draft.goal, draft.budget];

  function changed() {
    keep({ goal: goal.value, budget: budget.value, mode: mode.value });
    showTerms();
  }

  function showTerms() {
    const text = mode.value === "live" ? liveTerms(server, budget.value.trim()) : DEMO_TERMS;
    refresh(terms, text, () => text);
  }

  async function begin() {
    if (start.disabled) return;
    start.disabled = true;
    const wish = { message: goal.value, mode: mode.value, budget: budget.value.trim() || null };
    const again = JSON.stringify(wish) === JSON.stringify(draft.sent?.wish);
    keep({ sent: again ? draft.sent : { wish, id: newId() } });
    try {
      const run = await post("runs", { ...wish, run_id: draft.sent.id });
      keep({ goal: "", budget: "", mode: null, sent: null });
      location.hash = `#/runs/${run.run_id}`;
    } catch (error) {
      if (error.status < 500) keep({ sent: null }); // a refusal, where a proxy's 504 leaves it unknown
      fill(said, problem(error));
    }
    start.disabled = false;
  }

  function example([name, text, cap = ""]) {
    const choose = () => {
      [goal.value, budget.value, mode.value] = [text, cap, "demo"];
      changed();
      start.focus();
    };
    return button(name, choose, { class: "chip" });
  }

  const whole = form(
    "form.composer",
    begin,
    goal,
    h("div.examples", h("span", "Try the demo"), EXAMPLES.map(example)),
    h("div.actions", h("label", "Mode", mode), h("label", "Budget", budget)),
    terms,
    start,
    said,
  );
  whole.addEventListener("input", changed);
  goal.addEventListener(
    "keydown",
    (event) => event.key === "Enter" && (event.ctrlKey || event.metaKey) && whole.requestSubmit(),
  );

  function show(now) {
    server = now;
    const label = server.live ? `Live: ${server.model}` : "Live (serve with --model)";
    budget.placeholder = server.highest_budget ? amount(server.highest_budget, server.budget_unit) : "no cap";
    if (live.textContent !== label) {
      fill(live, label).disabled = !server.live;
      mode.value = (server.live && (draft.mode ?? localStorage.getItem(MODE))) || "demo";
    }
    showTerms();
  }

  return { node: card("New run", whole), show };
}

/** What a live run draws on, and what bounds it. */
function liveTerms({ model, own_login, highest_budget, budget_unit, shared_budget, workspace }, budget) {
  const cap = highest_budget
    ? `Its cap is ${amount(highest_budget, budget_unit)}, unless you give a lower one.`
    : budget || shared_budget
      ? ""
      : "It has no cap, unless you give a budget.";
  return [
    own_login
      ? `It uses the login of ${model}, whose cost is not counted.`
      : `It calls ${model} on the server's account, for real money. ${cap}`,
    shared_budget && `It draws on the shared budget ${shared_budget}.`,
    workspace && `It works on ${workspace}.`,
  ]
    .filter(Boolean)
    .join(" ");
}
