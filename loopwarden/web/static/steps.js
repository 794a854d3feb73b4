// The timeline, newest first. Only a page of it is ever in the document, however long the run.

import { diffView, partItems } from "./detail.js";
import { button, empty, fill, form, h, paced, pager, problem, reconcile, refresh } from "./dom.js";
import { counted, dollars, figure, tag } from "./format.js";

const [PAGE, PARTS_A_PAGE] = [40, 50];

export function timeline(source, onpick) {
  let rows = [];
  let top = Infinity; // the newest step on the page
  let reading = false; // the page is held still only because a step on it is open
  let best;
  const items = new Map();
  const [list, pages, behind, none] = [h("div.steps"), h("span.pager"), h("div"), empty("")];
  const flagged = h("input", { type: "checkbox", onchange: () => turnTo(Infinity) });
  const jump = h("input", { type: "number", min: 1, placeholder: "Go to step", "aria-label": "Go to step" });
  const go = form("form", () => jump.value && onpick(+jump.value), jump);
  const controls = h("div.controls", h("label", flagged, "Flagged only"), go, pages);

  function turnTo(step) {
    [top, reading] = [step, false];
    draw();
  }

  function draw() {
    const listed = flagged.checked ? rows.filter((row) => row.marks.length) : rows;
    const end = listed.findLastIndex((row) => row.step <= top) + 1;
    const page = listed.slice(Math.max(0, end - PAGE), end).reverse();
    for (const [step, item] of items) {
      if (page.some((row) => row.step === step)) continue;
      item.node.remove();
      items.delete(step);
    }
    page.forEach((row, at) => {
      if (!items.has(row.step)) items.set(row.step, stepItem(row.step));
      const item = items.get(row.step);
      if (list.children[at] !== item.node) list.insertBefore(item.node, list.children[at] ?? null);
      item.show(row, row.step === best);
    });
    fill(none, !page.length && (rows.length ? "No step is flagged." : "No steps are on record."));
    const unseen = listed.length - end;
    const catchUp = () =>
      button(`Show ${counted(unseen, "newer step")}`, () => turnTo(Infinity), { class: "behind" });
    refresh(behind, unseen, () => unseen > 0 && catchUp());
    const [newer, older] = [end < listed.length, end > PAGE];
    refresh(
      pages,
      [end, newer, older],
      () =>
        (newer || older) && [
          button("Latest", () => turnTo(Infinity), { disabled: !newer }),
          button("Newer", () => turnTo(listed[end + PAGE - 1]?.step ?? Infinity), { disabled: !newer }),
          button("Older", () => turnTo(listed[end - PAGE - 1].step), { disabled: !older }),
        ],
    );
  }

  function stepItem(step) {
    let row;
    let offset = 0;
    let spreadOut = false; // a step's few calls are shown in full, and must not fold up as more arrive
    const [summary, body] = [h("summary"), h("div.detail", empty("Loading…"))];
    const node = h("details.step", { "data-step": step, ontoggle }, summary, body);

    async function fetchParts() {
      const at = offset;
      try {
        const wanted = [source.parts(step, at, PARTS_A_PAGE), row.has_diff && source.diff(step)];
        const [{ parts, total }, diff] = await Promise.all(wanted);
        if (at === offset) reconcile(body, detail(parts, total, diff));
      } catch (error) {
        reconcile(body, [[error.message, () => problem(error)]]);
      }
    }
    const reload = paced(fetchParts);

    function detail(parts, total, diff) {
      spreadOut ||= parts.some((part) => part.label === "Request");
      const paging = { offset, size: PARTS_A_PAGE, total };
      const changes = () => (diff.note ? h("p.aside", diff.note) : diffView(diff));
      return [
        row.pruned && ["pruned", () => h("p.aside", "The detail of this step has been pruned.")],
        !(total || row.pruned) && ["none", () => empty("Nothing more is recorded for this step.")],
        ...partItems(spreadOut ? parts.flatMap((part) => part.inside ?? part) : parts, onpick),
        total > PARTS_A_PAGE && [paging, () => pager(paging, turn, ["Earlier", "Later"])],
        diff && [diff, () => h("dl", h("dt", "Changes"), h("dd", changes()))],
      ];
    }

    async function turn(to) {
      [offset, spreadOut] = [to, false];
      await fetchParts();
      summary.scrollIntoView({ block: "nearest" });
    }

    function ontoggle() {
      if (node.open) reload();
      else spreadOut = false;
      // While a step is open, no row is added above it.
      if (!source.live || (top !== Infinity && !reading)) return;
      reading = list.querySelector(".step[open]") !== null;
      top = reading ? Math.min(top, rows.at(-1).step) : Infinity;
      draw();
    }

    function show(next, isBest) {
      if (row && row !== next && node.open) reload();
      row = next;
      refresh(summary, [row, isBest], () => stepLine(row, isBest));
    }

    return { node, summary, show };
  }

  return {
    node: h("div", behind, list, none),
    controls,
    show(next, bestStep) {
      const first = !rows.length;
      [rows, best] = [next, bestStep];
      draw();
      // All that a wrapped program does is in one step.
      if (first && rows.length === 1 && rows[0].trail.length) items.get(rows[0].step).node.open = true;
    },
    /** Open a step, or the nearest one on record, and return its heading. */
    open(wanted) {
      const { step } = rows.findLast((row) => row.step <= wanted) ?? rows[0] ?? {};
      if (rows.length && !items.has(step)) {
        flagged.checked &&= rows.some((row) => row.step === step && row.marks.length);
        turnTo(step + PAGE / 4);
      }
      const item = items.get(step);
      if (item) item.node.open = true;
      return item?.summary;
    },
    closeAll() {
      for (const item of items.values()) item.node.open = false;
    },
  };
}

function stepLine({ step, title, outcome, marks, verdict, attempt, cost, pruned }, isBest) {
  const scored = Number.isFinite(attempt?.score);
  return [
    h("span.number", figure(step)),
    h(
      "span.what",
      title && h("code", title),
      h("span", outcome || (!title && (pruned ? "Pruned" : !verdict && "No result on record"))),
    ),
    h(
      "span.marks",
      marks.map(tag),
      verdict && tag(verdict),
      isBest && tag("best"),
      attempt?.passed === true && tag("passed"),
      attempt?.tests && h("small", `${figure(attempt.tests.passing)} of ${figure(attempt.tests.total)} pass`),
      attempt?.gain && h("small", attempt.gain),
      scored &&
        h(
          `span.tag.${attempt.kept ? "good" : "plain"}`,
          `${figure(attempt.rounded)} · ${attempt.kept ? "kept" : "not kept"}`,
        ),
    ),
    h("span.cost", cost > 0 && dollars(cost)),
    attempt?.cause && h("small.cause", attempt.cause),
  ];
}
