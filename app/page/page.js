// Asks the engine for what the view shows, again and again, and draws it. The view lives in the
// address, after the #, so that it can be bookmarked, shared and gone back to.

import { byKey, h, show } from "./dom.js";
import * as panels from "./panels.js";
import { Story } from "./story.js";
import { clock, duration } from "./words.js";

const ROWS = 10;
const REST = 1;
/** The page rests this many times as long as its answer cost the engine. */
const THRIFT = 12;
/** Seconds for which an answer may be overdue before the page stops claiming to be live. */
const TIMEOUT = 8;
const GIVE_UP = 65;

const part = (id) => document.getElementById(id);
const uptime = () => performance.now() / 1000;

let view = {};
let board = null;
let heard = null; // When the board came, and from whom.
let failure = null;
let askedAt = null;
let story = null;
let cameFrom = null;
let round = 0;

async function ask(route, query) {
  // Not a relative address: fetch refuses one that inherits a password from the page's own.
  const address = new URL(`page/${route}?${new URLSearchParams(query)}`, location.origin + location.pathname);
  let response, body;
  try {
    response = await fetch(address, { signal: AbortSignal.timeout(GIVE_UP * 1000) });
    body = await response.json();
  } catch {
    throw Object.assign(new Error("Nothing answers at this address"), { gone: true });
  }
  if (body.error) {
    throw Object.assign(new Error(`This engine says: ${body.error}`), { mistaken: response.status === 400 });
  }
  return { body, headers: response.headers };
}

/** A change of view begins a new round, and the old one ends when it notices. */
async function keepAsking() {
  const mine = ++round;
  while (mine === round) {
    askedAt ??= uptime();
    // The board's answer tells of any outage, so the story's need not.
    story?.catchUp(ask).then(draw, () => {});
    const answer = await ask("board", view).catch((error) => ({ error }));
    if (mine !== round) return;
    askedAt = null;
    failure = answer.error ?? null;
    if (failure?.mistaken && location.hash) return location.replace("#");
    if (!failure) {
      board = answer.body;
      heard = { at: uptime(), fleet: answer.headers.get("Decamp-Fleet"), role: answer.headers.get("Decamp-Role") };
    }
    draw();
    await new Promise((done) => setTimeout(done, 1000 * Math.max(REST, failure ? 0 : THRIFT * board.cost)));
    while (document.hidden && mine === round) {
      await new Promise((done) => document.addEventListener("visibilitychange", done, { once: true }));
    }
  }
}

function draw() {
  const overdue = askedAt !== null && uptime() - askedAt > TIMEOUT + THRIFT * (board?.cost ?? 0);
  const trouble = failure ?? (overdue ? new Error("It is very busy, or frozen") : null);
  drawPulse(trouble);
  // Time is the engine's, whatever this machine's clock says. It stands still while that is gone.
  const now = board && board.now + (trouble ? 0 : uptime() - heard.at);
  if (board) {
    for (const [id, panel] of Object.entries(PANELS)) show(part(id), panel(board, view, now));
  }
  if (story) {
    const [about, timeline] = part("story").children;
    show(about, story.draw(board, now));
    const lines = story.timeline();
    if (lines) show(timeline, lines);
  }
}

const PANELS = {
  banners: panels.banners,
  figures: panels.figures,
  jobs: panels.jobs,
  nodes: panels.nodes,
  rules: panels.rules,
  latest: panels.latest,
};

function drawPulse(trouble) {
  document.body.classList.toggle("stale", Boolean(trouble));
  document.body.classList.toggle("blank", !board);
  document.title = `${trouble ? "No engine · " : ""}decamp${heard ? ` · ${heard.fleet}` : ""}`;
  show(part("fleet"), heard?.fleet);
  show(part("gone"), trouble && h("p.banner.bad",
    h("strong", trouble.gone ? "The engine is gone." : "No word from the leading engine."),
    ` ${trouble.message}. Jobs run on, but unless an engine leads, no rule is being applied. `,
    board && ["Below is the fleet as it was at ", clock(board.now * 1000), "."]));
  if (trouble) {
    show(part("pulse"), h("span.dot.bad"), heard ? `Last heard ${duration(uptime() - heard.at)} ago` : "No engine");
  } else if (heard) {
    show(part("pulse"), h("span.dot.good"), heard.role === "leader" ? "Live" : "Live, through a standby");
  }
}

function change(changes, { remember = true } = {}) {
  const fields = new URLSearchParams(location.hash.slice(1));
  for (const [name, value] of Object.entries(changes)) {
    if (value) fields.set(name, value);
    else fields.delete(name);
  }
  location[remember ? "assign" : "replace"](`#${fields}`);
}

function readView() {
  view = { rows: ROWS, ...Object.fromEntries(new URLSearchParams(location.hash.slice(1))) };
  view.rows = Number(view.rows);
  if (document.activeElement !== part("filter")) part("filter").value = view.text ?? "";
  const kind = ["job", "node"].find((each) => view[each]);
  if (kind !== story?.kind || view[kind] !== story?.name) openStory(kind && new Story(kind, view[kind]));
  draw();
  keepAsking();
}

function openStory(next) {
  const drawer = part("story");
  if (!drawer.contains(document.activeElement)) cameFrom = document.activeElement.dataset.key;
  story = next;
  drawer.hidden = !story;
  drawer.replaceChildren(h("div"), h("div"));
  (story ? drawer : cameFrom && byKey(document, cameFrom))?.focus();
}

document.addEventListener("click", ({ target }) => {
  const button = target.closest("[data-set]");
  if (button) change(JSON.parse(button.dataset.set));
});

document.addEventListener("keydown", (event) => {
  const typing = event.target === part("filter");
  if (event.key === "Escape" && story && !typing) change({ job: null, node: null });
  if (event.key === "/" && !typing) {
    event.preventDefault();
    part("filter").select();
  }
});

let pause;
part("filter").addEventListener("input", ({ target }) => {
  clearTimeout(pause);
  const changes = { text: target.value.trim(), job_page: null, node_page: null };
  pause = setTimeout(() => change(changes, { remember: false }), 200);
});

window.addEventListener("hashchange", readView);
setInterval(draw, 500);
readView();
