// Numbers, times and states as people read them.

import { h } from "./dom.js";

const UNITS = [["d", 86400], ["h", 3600], ["m", 60], ["s", 1]];
const SIZES = ["B", "KiB", "MiB", "GiB", "TiB"];
const TONES = {
  good: "ready running succeeded saved joined heard proven calls_delivered",
  busy: "checkpointing restoring save placed start resumed",
  warn: "draining waiting pending notice held cold_start stop breaker call_failed",
  bad: "silent lost failed late save_failed start_failed fenced abandoned reload_failed rival unsavable call_dropped",
};

export const seconds = (instant) => Date.parse(instant) / 1000;
export const number = (value) => value.toLocaleString("en-US");
export const count = (many, noun) => `${number(many)} ${noun}${many === 1 ? "" : "s"}`;
export const sum = (counts) => Object.values(counts).reduce((all, each) => all + each, 0);

/** Its two largest units. */
export function duration(length) {
  const whole = Math.max(Math.round(length), 0);
  const at = UNITS.findIndex(([, size]) => whole >= size);
  if (at < 0 || at === UNITS.length - 1) return `${whole}s`;
  const [[large, largeSize], [small, smallSize]] = UNITS.slice(at);
  const rest = Math.floor((whole % largeSize) / smallSize);
  return `${Math.floor(whole / largeSize)}${large} ${String(rest).padStart(2, "0")}${small}`;
}

export function size(bytes) {
  const power = Math.min(Math.floor(Math.log2(Math.max(bytes, 1)) / 10), SIZES.length - 1);
  return `${(bytes / 1024 ** power).toLocaleString("en-US", { maximumFractionDigits: 1 })} ${SIZES[power]}`;
}

export function hours(length) {
  const value = length / 3600;
  const digits = value === 0 || value >= 100 ? 0 : value >= 1 ? 1 : 2;
  return value.toLocaleString("en-US", { maximumFractionDigits: digits, minimumFractionDigits: digits });
}

export function clock(instant) {
  const at = new Date(instant);
  const time = at.toLocaleTimeString("en-GB");
  const today = at.toDateString() === new Date().toDateString();
  const day = at.toLocaleDateString("en-GB", { day: "numeric", month: "short" });
  return h("time", { datetime: at.toISOString(), title: at.toISOString() }, today ? time : `${day} ${time}`);
}

/** Of a state, or of a decision's event. */
export function tone(word) {
  return Object.keys(TONES).find((each) => TONES[each].split(" ").includes(word)) ?? "quiet";
}

export const state = (word) => h(`span.state.${tone(word)}`, word);

export function labels(all) {
  return Object.entries(all).map(([key, value]) => h("span.label", `${key}=${value}`));
}

/** A button that changes the view, as `page.js` reads it. */
export function choice(selector, key, changes, ...content) {
  return h(selector, { type: "button", "data-key": key, "data-set": JSON.stringify(changes) }, content);
}

/** A name that opens its story. */
export function opener(kind, name, place) {
  const changes = { job: null, node: null, [kind]: name };
  return choice("button.name", `${place} ${kind} ${name}`, changes, name);
}
