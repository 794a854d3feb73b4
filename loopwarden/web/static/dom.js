// Building elements. A string only ever becomes a text node, so no text can turn into markup.

/** `h("a.button", {href, onclick}, ...children)`. The attributes are optional. */
export const h = (spec, ...rest) => element("http://www.w3.org/1999/xhtml", spec, rest);
export const svg = (spec, ...rest) => element("http://www.w3.org/2000/svg", spec, rest);

function element(namespace, spec, rest) {
  const [tag, ...classes] = spec.split(".");
  const node = document.createElementNS(namespace, tag);
  const attributes = rest[0]?.constructor === Object ? rest.shift() : {};
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) node.addEventListener(name.slice(2), value);
    else if (value !== false && value != null) node.setAttribute(name, value === true ? "" : value);
  }
  node.classList.add(...classes.filter(Boolean));
  return fill(node, rest);
}

// These would make a reader see other text than is there, so they are spelt out.
const REORDERING = /[\u202a-\u202e\u2066-\u2069]/g;
const spelt = (text) => text.replace(REORDERING, (mark) => `\\u${mark.charCodeAt(0).toString(16)}`);

/** Replace a node's children. Lists are flattened, and false, null and "" are left out. */
export function fill(node, ...children) {
  const kept = children.flat(Infinity).filter((child) => child !== false && child != null && child !== "");
  node.replaceChildren(...kept.map((child) => (child instanceof Node ? child : spelt(String(child)))));
  return node;
}

const drawnFrom = new WeakMap();

/** Refill a node only if `data` has changed, and keep the keyboard's place in it. */
export function refresh(node, data, build) {
  const key = JSON.stringify(data);
  if (drawnFrom.get(node) === key) return;
  drawnFrom.set(node, key);
  const focused = node.contains(document.activeElement) && document.activeElement;
  fill(node, build());
  if (!focused || focused.isConnected) return;
  const name = (each) => each.getAttribute("href") ?? each.getAttribute("aria-label") ?? each.textContent;
  const controls = [...node.querySelectorAll("a, button:enabled, input, summary")];
  (controls.find((each) => name(each) === name(focused)) ?? controls[0])?.focus({ preventScroll: true });
}

const childrenOf = new WeakMap();

/**
 * Give a node a child for each `[key, build, update]`. A child whose key is as before stays where it is, and
 * so keeps its scroll and its selection. `update`, if there is one, is called with the child, old or new.
 */
export function reconcile(node, items) {
  const [old, now] = [childrenOf.get(node) ?? new Map(), new Map()];
  for (const [data, build, update] of items.filter(Boolean)) {
    let key = JSON.stringify(data);
    if (now.has(key)) key += now.size;
    now.set(key, old.get(key) ?? build());
    update?.(now.get(key));
  }
  childrenOf.set(node, now);
  const wanted = new Set(now.values());
  for (const child of [...node.children]) if (!wanted.has(child)) child.remove();
  [...wanted].forEach((child, at) => {
    if (node.children[at] !== child) node.insertBefore(child, node.children[at] ?? null);
  });
}

/** Make a change, and then scroll so that the first of `selector` that was in view has not moved. */
export function holdingStill(selector, change) {
  const top = (node) => node.getBoundingClientRect().top;
  const inView = (node) => top(node) < innerHeight && node.getBoundingClientRect().bottom > 0;
  const anchor = [...document.querySelectorAll(selector)].find(inView);
  const before = anchor && top(anchor);
  change();
  if (anchor?.isConnected) scrollBy(0, top(anchor) - before);
}

export const button = (label, onclick, attributes = {}) =>
  h("button", { type: "button", onclick, ...attributes }, label);

export function form(spec, submit, ...children) {
  const onsubmit = (event) => {
    event.preventDefault();
    submit();
  };
  return h(spec, { onsubmit }, children);
}

export const card = (title, ...children) =>
  h("section.card", { "aria-label": title }, h("h2", title), children);

export const empty = (text) => h("p.empty", text);

/** Only a failure to reach the server has a `cause`. */
export const problem = (error) =>
  h(`p.problem${error.cause ? ".unreached" : ""}`, { role: "alert" }, error.message);

/** Fill a node with what a promise gives, or with why it failed. */
export async function load(node, promise, build) {
  if (!node.firstChild) fill(node, empty("Loading…"));
  try {
    const data = await promise;
    refresh(node, data, () => build(data));
  } catch (error) {
    drawnFrom.delete(node);
    fill(node, problem(error));
  }
}

/** Makes a loader safe to call at every change: one call at a time, with a rest between, and none lost. */
export function paced(work, rest = 700) {
  let [running, wanted] = [false, false];
  return async () => {
    wanted = true;
    if (running) return;
    running = true;
    while (wanted) {
      wanted = false;
      await work();
      await new Promise((resolve) => setTimeout(resolve, rest));
    }
    running = false;
  };
}

/** The first `most` of a long text or list, with a button for the rest. */
export function clipped(whole, most, label, build) {
  const node = h("div", build(whole.slice(0, most)));
  if (whole.length > most) node.append(button(label, () => fill(node, build(whole)), { class: "more" }));
  return node;
}

/** Buttons that call `turnTo` with another offset, where a list has more than one page. */
export function pager({ offset, size, more, total }, turnTo, [back, on] = ["Newer", "Older"]) {
  const pages = Math.ceil(total / size);
  const turn = (label, to, possible) => button(label, () => turnTo(to), { disabled: !possible });
  more ??= offset + size < total;
  return (
    (more || offset > 0) &&
    h(
      "footer.pager",
      h("span", `Page ${offset / size + 1}`, pages > 0 && ` of ${pages}`),
      turn(back, offset - size, offset),
      turn(on, offset + size, more),
      pages > 2 && turn("Last", (pages - 1) * size, more),
    )
  );
}

/** A bar of `spent` against `cap`, whose last `uncertain` is hatched. */
export function meter(spent, uncertain, cap) {
  const part = (kind, amount) => {
    const node = h(`span.${kind}`);
    node.style.width = `${Math.min(100, (100 * amount) / cap)}%`;
    return node;
  };
  return h(
    "span.meter",
    { "aria-hidden": "true" },
    part("certain", spent - uncertain),
    part("unsure", uncertain),
  );
}
