// The served page's entry: the token, and which view the address asks for.

import { get, offerToken, server, sleep } from "./api.js";
import { card, fill, form, h, problem } from "./dom.js";
import { countDown } from "./format.js";
import { home } from "./home.js";
import { watch } from "./watch.js";

const main = document.querySelector("main");
let visit = new AbortController();

async function route() {
  visit.abort();
  const { signal } = (visit = new AbortController());
  const [, token] = location.hash.match(/^#token=(.+)/) ?? [];
  if (token) {
    offerToken(token);
    history.replaceState(null, "", "#/");
  }
  const [, run] = location.hash.match(/^#\/runs\/(.+)/) ?? [];
  try {
    const status = await get("status", signal);
    main.focus();
    scrollTo(0, 0);
    await (run ? watch(main, run, status, signal) : home(main, status, signal));
  } catch (error) {
    if (signal.aborted) return;
    fill(main, problem(error), h("a", { href: "#/" }, "All runs"));
    if (!error.cause) return;
    await sleep(2000);
    if (!signal.aborted) route();
  }
}

function askForToken() {
  visit.abort();
  const again = main.querySelector(".lock");
  const field = h("input", { type: "password", required: true, autocomplete: "off", "aria-label": "Token" });
  const unlock = () => {
    offerToken(field.value.trim().replace(/^.*#token=/, ""));
    route();
  };
  const help = h("p", "Open the link that ", h("code", "loopwarden serve"), " printed, or enter its token.");
  const entry = form("form.actions", unlock, field, h("button.primary", "Unlock"));
  fill(
    main,
    h(
      "div.lock",
      card("This page needs its token", help, entry, again && problem(new Error("That is not the token."))),
    ),
  );
  field.focus();
}

server.addEventListener("locked", askForToken);
server.addEventListener("reached", ({ detail: reached }) => {
  fill(document.getElementById("connection"), !reached && h("span.status.bad", "Reconnecting"));
  if (!reached) return;
  for (const each of main.querySelectorAll(".unreached")) {
    each.replaceWith(h("p.aside.back", { role: "status" }, "The server is back. Try that again."));
  }
});
history.scrollRestoration = "manual"; // the browser would try before the list has loaded
addEventListener("hashchange", route);
setInterval(countDown, 1000);
route();
