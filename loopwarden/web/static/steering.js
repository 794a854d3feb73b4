// What a person can do with a run as it stands: answer it, pause it, resume it, tell it something, continue it.

import { newId, post } from "./api.js";
import { diffView } from "./detail.js";
import { button, fill, form, h, problem, refresh } from "./dom.js";
import { amount, capital, isDemo, isResting, questionText } from "./format.js";

/** Fills the view's actions and banner. Returns the function to call when the run or the server changes. */
export function steering(view, head, path) {
  const [asking, unread, replied, asked] = [h("div"), h("div"), h("div"), h("div.asked")];
  const words = h("input", { required: true, maxlength: 10_000 });
  const saying = form("form.actions.say", say, h("label", "Tell the run", words), h("button", "Say"));
  fill(view.banner, asking, replied, saying, unread);
  words.placeholder = "For its next step";
  let busy = false;

  async function act(verb, body) {
    if (busy) return false;
    busy = true;
    try {
      const { note } = await post(`${path}/${verb}`, body);
      fill(replied, note && h("p.notice.content", { role: "status" }, note));
      return true;
    } catch (error) {
      fill(replied, problem(error));
      return false;
    } finally {
      busy = false;
    }
  }

  async function say() {
    if (await act("say", { text: words.value })) words.value = "";
  }

  const cancel = () => confirm("End this run for good? It cannot be resumed.") && act("cancel");

  return ({ run, inbox }, server) => {
    const ended = ["complete", "exit"].includes(run.state);
    const { status, request, answer, shared } = run;
    const asks = status === "waiting" && !shared?.raised;
    const stalled = run.needs_person && !asks;
    const denied = answer?.approved === false && run.question?.reason === "escalation" && !shared?.raised;
    // A fleet's workers take a run up by themselves, unless it is paused.
    const resumable = stalled && (head.queue ? request === "pause" : !head.only_in_code.length);
    const pausable = status === "running" || (status === "parked" && !run.needs_person);
    const retryable = run.can_retry && isResting(run);
    refresh(view.actions, [ended, pausable, resumable, retryable, request, denied], () => [
      retryable && button("Try now", () => act("retry"), { class: "primary" }),
      !(ended || run.parent) && [
        pausable && button(request === "pause" ? "Pausing…" : "Pause", () => act("pause")),
        resumable && button(denied ? "End as denied" : "Resume", () => act("resume"), { class: "primary" }),
        button("Cancel run", cancel),
      ],
    ]);
    refresh(view.sequel, run.can_continue, () => run.can_continue && sequel(run, head, path, server));
    if (asks) refresh(asked, questionText(run), () => questionView(questionText(run)));
    const raise = asks && raising(run, server);
    refresh(asking, [asks && [run.question.key, run.detail], stalled, answer, shared?.raised, raise], () =>
      asks ? question(run, asked, raise, act) : stalled && nextMove(run, head, denied),
    );
    saying.hidden = ended;
    const waiting = (text) => h("p.aside", ended ? "Never read: " : "Not read yet: ", text);
    refresh(unread, [inbox, ended], () => inbox.map(waiting));
  };
}

/** The unit and bound of a new cap, or else why this server could accept none. */
function raising({ question: asked, run_id: id, shared, budget, budget_unit }, server) {
  if (asked.reason !== "escalation") return null;
  const [cap, unit] = shared ? [shared.cap, "usd"] : [budget, budget_unit];
  const most = server.highest_budget;
  if (!shared && asked.run_id !== id)
    return { not: "This is a sub-agent's own budget, which cannot be raised." };
  if (!most || (unit === server.budget_unit && most > cap)) return { unit, most };
  const command = `loopwarden approve ${id} --budget N`;
  return {
    not: `This server grants at most ${amount(most, server.budget_unit)}. To raise the cap, use `,
    command,
  };
}

/** A question about changed tests ends with their diff. */
function questionView(text) {
  const [, prose, diff] = text.match(/^(.*?)(?:\n+(diff --git .*))?$/s);
  return [h("p.content", { role: "alert" }, prose), diff && diffView(diff)];
}

/** The form that continues an ended run. */
function sequel(run, head, path, server) {
  const { budget: cap, budget_unit: unit } = run;
  const most = server.highest_budget && amount(server.highest_budget, server.budget_unit);
  const hint = h("input", { maxlength: 10_000, placeholder: "A hint (optional)" });
  const budget = h("input", {
    inputmode: "decimal",
    size: 12,
    placeholder: cap ? "what is left" : most || "no cap",
  });
  const limit = h("label", `Budget in ${unitName(unit)}`, budget);
  const [start, said, id] = [h("button", "Continue"), h("div"), newId()];

  async function begin() {
    start.disabled = true;
    try {
      const wish = { say: hint.value.trim() || null, budget: budget.value.trim() || null, run_id: id };
      location.hash = `#/runs/${(await post(`${path}/continue`, wish)).run_id}`;
    } catch (error) {
      fill(said, problem(error));
    }
    start.disabled = false;
  }

  const money = isDemo(run)
    ? ""
    : run.own_login
      ? " It uses the program's own login."
      : " It spends real money.";
  const what = head.wraps ? "runs the command again from its start" : "has this one's history and settings";
  return h(
    "section.card.sequel",
    { "aria-label": "Continue" },
    form("form.actions", begin, h("label", "Continue with", hint), !run.own_login && limit, start),
    h("p.aside", `A new run ${what}.${money}`),
    said,
  );
}

const unitName = (unit) => (unit === "usd" ? "$" : unit.replace("_", " "));

function question(run, asked, raise, act) {
  const { detail, parent, shared } = run;
  const { key, text } = run.question;
  const remark = detail.startsWith(`${text}; `) && capital(detail.slice(text.length + 2));
  const placeholder = raise?.most ? `up to ${amount(raise.most, raise.unit)}` : "optional";
  const cap = h("input", { inputmode: "decimal", size: 14, placeholder });
  const answers = form(
    "form.actions",
    () => act("approve", { question: key, budget: cap.value.trim() || null }),
    raise?.unit && h("label", `New cap in ${unitName(raise.unit)}`, cap),
    h("button.primary", "Approve"),
    button("Deny", () => act("deny", { question: key })),
  );
  return h(
    "section.notice.wary.question",
    { "aria-label": "Question" },
    h(
      "div",
      h("h2", "This run needs your answer"),
      asked,
      remark && h("p.aside", `${remark}.`),
      isDemo(run) && raise && h("p.aside", "This is a demo, so the money is made up."),
      shared && h("p.aside", "One answer serves every run that waits on this budget."),
      !parent && raise?.not && h("p.aside", raise.not, raise.command && h("code", raise.command)),
    ),
    parent ? h("a", { href: `#/runs/${parent}` }, "Answer in its parent") : answers,
  );
}

/** The answer that the run has yet to take up, and who can resume it. */
function nextMove({ run_id: id, answer, shared, question: asked }, { queue, only_in_code: code }, denied) {
  const given = answer && (answer.approved ? "Approved" : "Denied");
  const lines = [
    shared?.raised
      ? `The shared budget ${shared.name} has been raised to ${amount(shared.cap, "usd")}, so the run can go on.`
      : asked && questionText({ question: asked, shared }),
    denied &&
      (shared
        ? "It ends when it is resumed, unless the budget is raised first."
        : "It ends when it is resumed."),
    queue && answer && "A worker will take the answer up.",
    code.length > 0 && [
      `This server cannot resume it, as it needs ${code.join(", ")}. In its own program, call `,
      h("code", `resume("${id}")`),
    ],
  ].filter(Boolean);
  const title = shared?.raised && !answer?.approved ? "Budget raised" : (given ?? "To go on");
  const body = lines.map((line) => h("p.content", line));
  return lines.length > 0 && h("section.notice.wary", { "aria-label": "Next" }, h("h2", title), body);
}
