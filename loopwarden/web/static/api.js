// Talking to the server. The token is kept for this origin alone: a cookie would go to every port.

const TOKEN = "loopwarden-token";
const RETRY = 1000;
const [POLL, HIDDEN_POLL] = [2000, 15_000];

// A token is kept only once the server has taken it, so that an old link cannot lock the other tabs.
let offered = null;
export const offerToken = (token) => (offered = token);

/** It emits "locked" when the token is refused, and "reached" with whether the server answered. */
export const server = new EventTarget();
const tell = (name, detail) => server.dispatchEvent(new CustomEvent(name, { detail }));

export async function send(path, { body, signal } = {}) {
  const trying = offered;
  // Anything that a header cannot carry makes a wrong token, and not a failure to connect.
  const token = (trying ?? localStorage.getItem(TOKEN) ?? "").replace(/[^!-~]/g, "?");
  const headers = { Authorization: `Bearer ${token}`, "Content-Type": "application/json" };
  let response;
  try {
    response = await fetch(`api/${path}`, {
      method: body ? "POST" : "GET",
      body: JSON.stringify(body),
      headers,
      signal,
    });
  } catch (error) {
    if (!signal?.aborted) tell("reached", false);
    throw new Error("The server cannot be reached.", { cause: error });
  }
  tell("reached", true);
  if (trying && response.ok) localStorage.setItem(TOKEN, trying);
  if (trying && (response.ok || response.status === 401)) offered = null;
  if (response.ok) return response;
  if (response.status === 401 && trying) return send(path, { body, signal });
  if (response.status === 401) tell("locked");
  const { error = `The server answered ${response.status}.` } = await response.json().catch(() => ({}));
  throw Object.assign(new Error(error), { status: response.status });
}

/** An id for a new run, so that a start whose reply was lost can be sent again. */
export const newId = () =>
  Array.from(crypto.getRandomValues(new Uint8Array(6)), (byte) => byte.toString(16).padStart(2, "0")).join(
    "",
  );

export const get = async (path, signal) => (await send(path, { signal })).json();

export const post = async (path, body = {}) => (await send(path, { body })).json();

export const sleep = (ms) => new Promise((resolve) => setTimeout(resolve, ms));

/** Call `look` again and again. A hidden tab goes on, more slowly, so that its title stays true. */
export async function poll(signal, look) {
  while (!signal.aborted) {
    await look().catch(() => {}); // `send` has told the page, and the next look may succeed
    await sleep(POLL);
    const due = Date.now() + HIDDEN_POLL;
    while (document.hidden && Date.now() < due) await sleep(RETRY);
  }
}

/** Resolves once the tab is in view. */
async function inView() {
  while (document.hidden) {
    await new Promise((resolve) => document.addEventListener("visibilitychange", resolve, { once: true }));
  }
}

/** Server-sent events as `[name, data]`, from the start again after any break. EventSource cannot send a token. */
export async function* follow(path, signal) {
  while (!signal.aborted) {
    // A browser has six connections for a server, so a hidden tab gives its one back.
    const link = new AbortController();
    document.addEventListener("visibilitychange", () => link.abort(), { signal: link.signal });
    try {
      yield* events(await send(path, { signal: AbortSignal.any([signal, link.signal]) }));
    } catch (error) {
      if (error.status && error.status < 500) throw error;
    } finally {
      link.abort();
    }
    await sleep(RETRY);
    await inView();
  }
}

async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let chunk; !(chunk = await reader.read()).done;) {
    const messages = (rest + chunk.value).split("\n\n");
    rest = messages.pop();
    for (const message of messages) {
      const [, name, data] = message.match(/^event: (.*)\ndata: (.*)$/) ?? [];
      if (name) yield [name, JSON.parse(data)];
    }
  }
}
