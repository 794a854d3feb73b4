// Following a run on the served page.

import { follow, get, poll, send } from "./api.js";
import { empty, fill, holdingStill } from "./dom.js";
import { entitle } from "./format.js";
import { runView, save } from "./run.js";
import { steering } from "./steering.js";

const READING = ".step[open]";

export async function watch(main, id, server, signal) {
  const path = `runs/${encodeURIComponent(id)}`;
  const source = {
    live: true,
    has: () => true,
    parts: (step, offset, limit) => get(`${path}/steps/${step}?${new URLSearchParams({ offset, limit })}`),
    children: async (offset, limit) =>
      (await get(`runs?${new URLSearchParams({ parent: id, offset, limit })}`)).runs,
    diff: async (step) => (await get(`${path}/diff${step ? `?step=${step}` : ""}`)).diff,
    report: () => get(`${path}/report`),
    download: async () => save(id, await (await send(`${path}/export`)).blob()),
  };
  let view, steer, latest;
  let [rows, name] = [[], id];
  fill(main, empty("Loading…"));
  poll(signal, async () => {
    server = await get("status", signal);
    entitle(server, name);
    if (latest) holdingStill(READING, () => steer(latest, server));
  });
  for await (const [kind, data] of follow(`${path}/stream`, signal)) {
    if (kind === "end" || signal.aborted) return;
    if (kind === "head" && !view) {
      view = runView(data, source);
      steer = steering(view, data, path);
      entitle(server, (name = data.goal.slice(0, 60) || id));
    } else if (kind === "news") {
      const first = data.steps[0]?.step ?? Infinity;
      rows = rows.filter((row) => row.step < first).concat(data.steps);
      if (!view.node.isConnected) fill(main, view.node);
      holdingStill(READING, () => {
        view.show({ ...data, rows, state: data.run.state });
        steer((latest = data), server);
      });
    }
  }
}
