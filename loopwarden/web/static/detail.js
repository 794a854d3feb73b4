// What opens under a step, and the two long texts of a run: its diff and its report.

import { button, clipped, h, reconcile, refresh } from "./dom.js";
import { counted, figure, runLink, tag } from "./format.js";

const SHOWN_CHARACTERS = 20_000;
const SHOWN_LINES = 2000;

const aside = (...facts) => h("p.aside", facts.join(" · "));

export function stepLinks(steps, onpick) {
  const link = (step) =>
    button(figure(step), () => onpick(step), { class: "chip", "aria-label": `Step ${step}` });
  return steps.length > 0 && h("span.links", steps.length > 1 ? "steps" : "step", steps.map(link));
}

/** Items for `reconcile`, from parts that the server has put together and in words. */
export function partItems(parts, onpick) {
  // Its facts come later than the rest, as a request's do with its reply.
  function entry({ facts = [], ...part }) {
    const { label, name, text, tag: mark, blocks = [], bad, steps = [], runs = [] } = part;
    const links = () => [stepLinks(steps, onpick), runs.map((id) => h("code", runLink(id)))];
    const build = () =>
      h(
        "dl",
        h("dt", label),
        h(
          "dd",
          h("p", name && h("code", name), text, mark && tag(mark), links()),
          blocks.map((block) => blockView(...block, bad)),
          h("p.aside"),
        ),
      );
    return [part, build, (node) => refresh(node.lastChild.lastChild, facts, () => facts.join(" · "))];
  }

  function folded({ inside, ...part }) {
    const { label, name, text, tag: mark, facts = [] } = part;
    const line = () => [
      h("span.number", label),
      h("span.what", name && h("code", name), h("span", text)),
      h("span.marks", mark && tag(mark), h("small", facts.join(" · "))),
    ];
    const summary = ["summary", () => h("summary"), (node) => refresh(node, part, line)];
    return [label, () => h("details.call"), (node) => reconcile(node, [summary, ...inside.map(entry)])];
  }

  return parts.map((part) => (part.inside ? folded(part) : entry(part)));
}

function blockView(heading, text, bad) {
  const showAll = `Show all ${counted(text.length, "character")}`;
  const body = clipped(text, SHOWN_CHARACTERS, showAll, (part) => h(`pre${bad ? ".bad" : ""}`, part));
  return h("div.message", heading && h("span", heading), text ? body : aside("empty"));
}

const DIFF_LINES = [
  [/^(diff |index |(---|\+\+\+) "?([ab]\/|\/dev\/null)|new file|deleted file)/, "file"],
  [/^@@/, "hunk"],
  [/^\+/, "added"],
  [/^-/, "removed"],
];

export function diffView(text) {
  const line = (each) =>
    h("span", { class: DIFF_LINES.find(([start]) => start.test(each))?.[1] }, `${each}\n`);
  const all = text.trimEnd().split("\n");
  return clipped(all, SHOWN_LINES, `Show all ${counted(all.length, "line")}`, (lines) => {
    const node = h("pre.diff");
    for (const each of lines) node.append(line(each));
    return node;
  });
}

const REPORT_TAGS = /^(h[1-6]|p|ul|ol|li|pre|code|strong|em|blockquote|table|thead|tbody|tr|th|td|div)$/;

/** `tree` is a text, or `[tag, ...children]`. */
export function reportView(tree) {
  if (typeof tree === "string") return tree;
  const [name, ...children] = tree;
  const lowered = name.replace(/^h(\d)$/, (_, level) => `h${Math.min(6, +level + 1)}`); // the page has the h1
  return h(REPORT_TAGS.test(name) ? lowered : "span", children.map(reportView));
}
