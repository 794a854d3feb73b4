// Numbers, times and statuses in words.

import { fill, h } from "./dom.js";

export const figure = (value) => value.toLocaleString("en-US", { maximumSignificantDigits: 10 });

export const counted = (value, noun) => `${figure(value)} ${noun}${value === 1 ? "" : "s"}`;

export const words = (name) => name.replaceAll("_", " ");

export const capital = (text) => text[0].toUpperCase() + text.slice(1);

export function dollars(value) {
  const centsWillDo = value >= 1 || +value.toFixed(6) === +value.toFixed(2);
  const digits = centsWillDo ? 2 : value >= 0.001 ? 4 : 6;
  return `$${value.toLocaleString("en-US", { minimumFractionDigits: digits, maximumFractionDigits: digits })}`;
}

export const amount = (value, unit) =>
  unit === "usd" ? dollars(value) : counted(value, words(unit).slice(0, -1));

export function duration(seconds) {
  if (seconds < 1) return seconds ? `${+(seconds * 1000).toPrecision(3)}ms` : "0s";
  if (seconds < 59.95) return `${+seconds.toFixed(1)}s`;
  const whole = Math.round(seconds);
  const parts = [
    [whole / 86400, "d"],
    [(whole / 3600) % 24, "h"],
    [(whole / 60) % 60, "m"],
    [whole % 60, "s"],
  ];
  const first = parts.findIndex(([size]) => size >= 1);
  const shown = parts.slice(first, first + 2).filter(([size]) => size >= 1);
  return shown.map(([size, unit]) => Math.floor(size) + unit).join(" ");
}

export const when = (epoch) =>
  new Date(epoch * 1000).toLocaleString([], {
    month: "short",
    day: "numeric",
    hour: "numeric",
    minute: "2-digit",
  });

const untilThen = (epoch) => {
  const left = Math.ceil(epoch - Date.now() / 1000);
  return left > 0 ? `in ${duration(left)}` : "now";
};

/** When a wait ends, with a count that `countDown` keeps true. */
export const dueAt = (epoch) => [when(epoch), " (", h("time", { "data-due": epoch }, untilThen(epoch)), ")"];

export function countDown() {
  for (const node of document.querySelectorAll("[data-due]")) fill(node, untilThen(node.dataset.due));
}

/** An approval's new cap counts at once, though no driver may have taken it up yet. */
export const capOf = (run) => run.answer?.budget ?? run.budget;

export const isDemo = (run) => run.model === "demo";

/** The last part of a path. */
export const folderName = (path) => path.split(/[\\/]/).findLast(Boolean) ?? path;

/** Why a run stopped or waits, in a word or two. Having measured its work, it may well have gained. */
export const reasonOf = ({ degraded, stop_reason: reason, achieved }) =>
  degraded && reason ? (reason === "no_improvement" && achieved ? "no further progress" : words(reason)) : "";

/** What a run has spent in its budget's unit. Its summary does not count model calls. */
export const spentBy = (run) =>
  ({ usd: run.cost, tokens: run.tokens_used, tool_calls: run.tool_calls })[run.budget_unit];

const TONES = {
  good: ["complete", "done", "best", "approved", "kept", "passed"],
  busy: ["running", "working", "cached"],
  wary: [
    "waiting",
    "stopped",
    "interrupted",
    "blocked",
    "warn",
    "cooldown",
    "escalate",
    "nudge",
    "refuse",
    "uncertain",
  ],
  bad: ["failed", "error", "stop", "denied", "no score"],
};

export const tone = (name) => Object.keys(TONES).find((each) => TONES[each].includes(name)) ?? "plain";

/** A stop is the usual end of a night's work, so it is no warning if the run has a result to show. */
export const runTone = (run) => (run.status === "stopped" && run.achieved ? "plain" : tone(run.status));

export const runLink = (id) => h("a", { href: `#/runs/${id}` }, id);

/** A shared budget's balance is the present one, as other runs may have spent since the question. */
export function questionText({ question, shared }) {
  if (!shared) return question.text;
  const balance = `The shared budget ${shared.name} has ${dollars(shared.left)} left of ${dollars(shared.cap)}.`;
  return shared.raised ? `${balance} The run can go on.` : `${balance} Go on past ${shared.line}% of it?`;
}

export function entitle({ needs_person: count }, name) {
  document.title = (count ? `(${count}) ` : "") + (name ? `${name} · loopwarden` : "loopwarden");
}

export const tag = (name) => h(`span.tag.${tone(name)}`, name);

/** Whether a run is in a wait that ends by itself, and is long enough to speak of. */
export const isResting = (run) => !run.needs_person && !run.replaying && run.resume_at - run.updated > 5;

/** Whether its process died, at work or in a wait that would have ended by itself. */
export const wasCutOff = (run) => run.needs_person && (run.status === "interrupted" || run.resume_at > 0);
export const CUT_OFF = "Its process ended, so it will not go on until it is resumed.";

export function status(run) {
  const [name, colour] = run.shortfall
    ? [run.shortfall, run.shortfall === "goal failed" ? "bad" : "wary"]
    : run.status === "waiting" || (run.needs_person && run.status === "parked")
      ? ["needs you", "wary"]
      : [isResting(run) ? "cooling down" : run.status, runTone(run)];
  return h(`span.status.${colour}`, capital(name));
}
