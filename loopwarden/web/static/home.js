// The first page: the list of runs, starting a run, shared budgets and memories.

import { get, poll } from "./api.js";
import { composer } from "./composer.js";
import { button, card, clipped, empty, fill, h, load, meter, pager, refresh } from "./dom.js";
import {
  CUT_OFF,
  amount,
  capOf,
  capital,
  counted,
  dollars,
  dueAt,
  duration,
  entitle,
  figure,
  folderName,
  isDemo,
  isResting,
  questionText,
  reasonOf,
  spentBy,
  status,
  wasCutOff,
  when,
} from "./format.js";

const [RUNS_A_PAGE, MEMORIES_A_PAGE] = [20, 20];
const [SHOWN_MEMORY, LONGEST_NOTE] = [1000, 240];
const GROUPS = ["running", "parked", "interrupted", "complete", "stopped", "failed"];

// Kept between visits, so that coming back from a run finds the page as it was left.
const listing = { search: "", group: "", offset: 0 };
const place = { memories: 0, scroll: 0 };

export async function home(main, server, signal) {
  const [runs, budgets, memories, count] = [h("div"), h("div"), h("div"), h("div")];
  const search = h("input", {
    type: "search",
    placeholder: "Search goals and ids",
    "aria-label": "Search runs",
    oninput: () => list({ search: search.value, offset: 0 }),
  });
  const filter = h(
    "select",
    { "aria-label": "Status", onchange: () => list({ group: filter.value, offset: 0 }) },
    h("option", { value: "" }, "Any status"),
    h("option", { value: "needs_person" }, "Needs you"),
    GROUPS.map((value) => h("option", { value }, capital(value))),
  );
  [search.value, filter.value] = [listing.search, listing.group];
  const form = composer();
  let newest;

  function list(change) {
    Object.assign(listing, change);
    newest = get(`runs?${new URLSearchParams({ ...listing, limit: RUNS_A_PAGE })}`, signal);
    // A slow answer to an earlier search must not replace a later one.
    const found = newest.then(() => newest).then((page) => ({ ...page, ...listing }));
    return load(runs, found, (page) => runList(page, turnTo));
  }

  async function turnTo(offset) {
    await list({ offset });
    header.scrollIntoView({ block: "nearest" });
  }

  function remember(offset) {
    place.memories = offset;
    const found = get(`memory?offset=${offset}`, signal);
    const page = found.then(({ memories, more }) => ({ memories, more, offset }));
    return load(memories, page, (data) => memoryList(data, turnMemories));
  }

  async function turnMemories(offset) {
    await remember(offset);
    memories.previousSibling.scrollIntoView({ block: "nearest" });
  }

  function showServer(now) {
    const only = () =>
      list({ group: (filter.value = "needs_person"), search: (search.value = ""), offset: 0 });
    const label = `${figure(now.needs_person)} need${now.needs_person === 1 ? "s" : ""} you`;
    refresh(count, label, () => now.needs_person > 0 && button(label, only, { class: "chip count" }));
    form.show(now);
    entitle(now);
  }

  const look = () =>
    Promise.all([
      list(),
      remember(place.memories),
      load(budgets, get("budgets", signal), (data) => budgetList(data.budgets)),
    ]);

  showServer(server);
  const header = h("header", h("h2", "Runs"), count, h("div.actions", filter, search));
  fill(
    main,
    h("h1.unseen", "Runs"),
    h(
      "div.columns.home",
      h("div.wide", h("section.card.flush", { "aria-label": "Runs" }, header, runs)),
      h("div.side", form.node, card("Shared budgets", budgets), card("Memories", memories)),
    ),
  );
  await look();
  if (signal.aborted) return;
  scrollTo(0, place.scroll);
  signal.addEventListener("abort", () => (place.scroll = scrollY));
  await poll(signal, () => Promise.all([get("status", signal).then(showServer), look()]));
}

function runList({ runs, more, offset, search, group }, turnTo) {
  const none =
    search || group || offset ? "No run matches." : "No runs yet. Start one here, or with loopwarden run.";
  return [
    runs.length ? h("ul.runs", runs.map(runLine)) : empty(none),
    pager({ offset, size: RUNS_A_PAGE, more }, turnTo),
  ];
}

const shortened = (text) => (text.length > LONGEST_NOTE ? `${text.slice(0, LONGEST_NOTE)}…` : text);

/** What a person should do about a run, if anything. */
function nextStep(run) {
  if (run.answer) return `${run.answer.approved ? "Approved" : "Denied"}, and not yet resumed`;
  if (run.question) return `Answer: ${shortened(questionText(run).split("\n")[0])}`;
  if (wasCutOff(run)) return CUT_OFF;
  if (isResting(run)) return ["Goes on by itself on ", dueAt(run.resume_at)];
  if (run.needs_person) return "Resume it, or cancel it";
  const spent = ["budget", "denied", "overspend"].includes(run.stop_reason);
  const steps = [
    run.changed && !run.live && (run.branch ? `review the branch ${run.branch}` : "review its changes"),
    run.status === "stopped" && run.can_continue && `continue it with ${spent ? "a new budget" : "a hint"}`,
    run.status === "failed" && "mend the cause",
  ].filter(Boolean);
  return steps.length > 0 && capital(steps.join(", or "));
}

/** A run that has measured its work leads with that. Any other has only its goal and its last words. */
function runLine(run) {
  const [budget, unit, spent] = [capOf(run), run.budget_unit, spentBy(run)];
  const total = unit === "usd" || spent === undefined ? dollars(run.cost) : figure(spent);
  const goal = shortened(run.goal) || (run.achieved ? "" : run.run_id);
  const explained = run.question || (run.achieved && !run.needs_person && run.status !== "failed");
  const said = explained ? "" : run.degraded ? run.cause : run.content;
  const facts = [run.model, counted(run.steps, "step"), when(run.created)].map(
    (fact) => fact && h("span", fact),
  );
  const next = nextStep(run);
  // Code that made no call through the run may have spent unseen.
  const uncounted = run.own_login
    ? "not counted"
    : !(run.cost || run.tokens_used || spent) && "no call counted";
  return h(
    "li",
    h(
      `a${run.needs_person ? ".waiting" : ""}`,
      { href: `#/runs/${run.run_id}` },
      h(
        "span.what",
        h("b.lead", run.achieved || goal),
        run.achieved && h("span", goal),
        said && h("span.said", shortened(said)),
        next && h("span.next", next),
        h("small", run.project && h("code.project", { title: run.project }, folderName(run.project)), facts),
      ),
      h("span.standing", status(run), h("small", reasonOf(run))),
      h(
        "span.spend",
        h(
          "span",
          uncounted ? h("small", uncounted) : total,
          budget && h("small", `${spent === undefined ? " · up to" : " of"} ${amount(budget, unit)}`),
        ),
        budget && spent !== undefined && meter(spent, unit === "usd" ? run.cost_uncertain : 0, budget),
        isDemo(run) && (run.cost > 0 || budget) && h("small", "made-up money"),
      ),
    ),
  );
}

function budgetList(budgets) {
  const line = ({ name, cap, spent, uncertain, held, per, refills_at: refill }) => {
    const notes = [
      held && `${dollars(held)} held`,
      uncertain && `${dollars(uncertain)} uncertain`,
      per && `refills every ${duration(per)}, next ${when(refill)}`,
    ];
    const figures = h("span", dollars(spent), h("small", ` of ${dollars(cap)}`));
    return h(
      "li",
      h("b", name),
      figures,
      meter(spent, uncertain, cap),
      h("p", notes.filter(Boolean).join(" · ")),
    );
  };
  return budgets.length
    ? h("ul.facts", budgets.map(line))
    : h("p.aside", "None yet. Make one with ", h("code", "loopwarden budget set NAME USD"));
}

function memoryList({ memories, more, offset }, turnTo) {
  const line = ({ key, value, run_id: run, updated }) =>
    h(
      "li",
      h("b", key),
      h("a", { href: `#/runs/${run}` }, h("small", when(updated))),
      clipped(value, SHOWN_MEMORY, `Show all ${counted(value.length, "character")}`, (part) => h("p", part)),
    );
  return memories.length
    ? [h("ul.facts", memories.map(line)), pager({ offset, size: MEMORIES_A_PAGE, more }, turnTo)]
    : h("p.aside", "What agents remember between runs appears here.");
}
