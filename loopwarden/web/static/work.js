// What a job did with its project: where the work went, how its tests stand, and its list of tasks.

import { card, clipped, h } from "./dom.js";
import { capital, counted, dollars, figure, tone } from "./format.js";

const SHOWN_TESTS = 5;

export function whereView({ project, branch, handover }) {
  const place = (name, value) => value && h("div", h("dt", name), h("dd", h("code", value)));
  return card(
    "Where the work is",
    h("dl.places", place("Branch", branch), place("Project", project)),
    h("p", handover),
  );
}

/** `tests` is the best version's tally. Its lists have only their first names. */
export function testsView(tests) {
  const stillFailing = tests.failing.filter((name) => !tests.net_broke.includes(name));
  const list = (title, colour, names, count) =>
    h(
      "section",
      { "aria-label": title },
      h("h3", title, h(`span.tag.${count ? colour : "plain"}`, figure(count))),
      clipped(names, SHOWN_TESTS, `Show ${figure(names.length - SHOWN_TESTS)} more`, (some) => [
        h(
          "ul",
          some.map((name) => h("li", h("code", name))),
        ),
        some.length === names.length &&
          count > names.length &&
          h("small", `${figure(count - names.length)} not named`),
      ]),
    );
  return card(
    "Tests",
    h(
      "div.test-lists",
      list("Mended", "good", tests.net_mended, tests.net_mended_count),
      list("Broken", "bad", tests.net_broke, tests.net_broke_count),
      list("Still failing", "wary", stillFailing, tests.failed - tests.net_broke_count),
    ),
    h(
      "p.aside",
      "The best version, against the start.",
      tests.lost > 0 && ` Missing or skipped since then: ${counted(tests.lost, "test")}.`,
    ),
  );
}

/** `has` says whether a run can be linked to. */
export function tasksView(tasks, run, has) {
  const link = (id, text) => (id && has(id) ? h("a", { href: `#/runs/${id}` }, text) : text);
  const line = ({ title, state, reason, cost, commit, run_id: id, runs, changed_tests, needs_approval }) => {
    const earlier = runs.slice(0, -1).map((each, at) => [link(each, `turn ${at + 1}`), " "]);
    const colour = needs_approval ? "wary" : state === "waiting" ? "plain" : tone(state);
    return h(
      "li",
      h(`span.status.${colour}`, needs_approval ? "Needs you" : capital(state)),
      h(
        "div.what",
        link(id, title),
        h("p.aside", reason),
        changed_tests.length > 0 && h("p.aside", `It changed tests: ${changed_tests.join(", ")}`),
        earlier.length > 0 && h("p.aside", "Earlier: ", earlier),
      ),
      h("code.commit", { title: commit }, commit?.slice(0, 8)),
      h("span.cost", id && !run.own_login && dollars(cost)),
    );
  };
  return card("Tasks", h("ol.tasks", tasks.map(line)));
}
