// The panels, each a function of the engine's answer, the view and the engine's time.

import { h } from "./dom.js";
import {
  choice, clock, count, duration, hours, labels, number, opener, seconds, size, state, sum, tone,
} from "./words.js";

const JOB_STATES = [
  "running", "checkpointing", "restoring", "waiting", "pending", "suspended", "failed",
  "succeeded", "cancelled",
];
const NODE_STATES = ["ready", "draining", "silent", "lost"];
const NODES_NAMED = 2;
const SHORTEST_IDLE = 60;

export function banners({ census, deaf, aside, calls }) {
  const banner = (kind, title, text) => h(`p.banner.${kind}`, h("strong", title), " ", text);
  return [
    aside.length > 0 &&
      banner("bad", "Not being looked after.", `A fault in the engine has set aside ${aside.join(", ")}. Its log has more.`),
    census.reload_error && banner("bad", "The old rules stay in force.", h("code", census.reload_error)),
    deaf.map((each) =>
      banner("warn", `The ${each.source} watcher of ${each.sender} is not listening.`, each.reason)),
    calls.map((each) =>
      banner(each.dropped ? "bad" : "warn", `The calls of rule ${each.rule} are not getting through.`,
        [`${number(each.waiting)} to deliver`, each.dropped && `${number(each.dropped)} dropped`, each.error]
          .filter(Boolean).join("; "))),
    census.brake && banner("warn", "Moves are held.", `Rescues go ahead, but ${census.brake}.`),
  ];
}

export function figures({ census }) {
  const { tally, nodes, jobs } = census;
  const figure = (title, value, unit, note, help) =>
    h("div", { title: help }, h("dt", title), h("dd.value", value, h("small", ` ${unit}`)), h("dd.note", note));
  const flag = (many, kind, words, otherwise) => (many ? h(`span.${kind}`, words) : otherwise);
  const away = sum(nodes) - (nodes.ready ?? 0);
  const idle = (jobs.waiting ?? 0) + (jobs.pending ?? 0);
  const onCpus = census.at_risk > 0 && !census.gpu_at_risk;
  const unsaved = onCpus ? `and ${duration(census.at_risk)} of jobs without GPUs` : "in no checkpoint yet";
  const since = new Date(tally.since * 1000).toLocaleDateString("en-GB", { dateStyle: "medium" });
  return [
    figure("Nodes", number(nodes.ready ?? 0), "ready",
      flag(away, "warn", `${number(away)} closed to jobs`, "none closed to jobs")),
    figure("Jobs", number((jobs.running ?? 0) + (jobs.checkpointing ?? 0)), "running",
      [`on ${count(census.gpus_in_use, "GPU")}`, flag(idle, "warn", `, ${number(idle)} waiting`)]),
    figure("At risk", hours(census.gpu_at_risk), "GPU-hours",
      flag(census.unfit, "bad", `${count(census.unfit, "save")} would not fit`, unsaved),
      "Running time that no checkpoint holds, times each job's GPUs."),
    figure("Saved", hours(tally.saved), "GPU-hours",
      tally.moves ? `${count(tally.moves, "move")} since ${since}` : "no moves yet",
      "Work that interrupted jobs got back from a checkpoint."),
    figure("Lost", hours(tally.lost), "GPU-hours",
      flag(tally.missed, "bad", `${count(tally.missed, "deadline")} missed`, "no deadline missed"),
      "Work that interrupted jobs had to do again."),
  ];
}

export function jobs(board, view, now) {
  const { census } = board;
  const sorter = (sort, title, kind = "") => {
    const on = view.sort === sort;
    const order = on && (sort === "name" ? "ascending" : "descending");
    const changes = { sort: on ? null : sort, job_page: null };
    return h(`th${kind}`, { "aria-sort": order }, choice("button", `sort ${sort}`, changes, title));
  };
  const unfit = (census.unfit > 0 || view.jobs === "unfit") &&
    chip("jobs", "unfit", "would not fit", census.unfit, view, "bad");
  return [
    h("div.head", h("h2", "Jobs"), chips("jobs", JOB_STATES, census.jobs, view), unfit),
    board.jobs.matching
      ? h("table",
          h("thead", h("tr",
            sorter("name", "Job", ".job"), sorter("since", "State"), h("th.where.wide", "Node"),
            sorter("gpus", "GPUs", ".number.few.wide"), sorter("risk", "At risk", ".number"),
            h("th.number.save", "Save"))),
          h("tbody", board.jobs.rows.map((job) => jobRow(job, board, view, now))))
      : nothing(sum(census.jobs), "job", "decamp run --name hello -- sleep 600"),
    pager("job_page", board.jobs, view),
  ];
}

export function nodes(board, view, now) {
  return [
    h("div.head", h("h2", "Nodes"), chips("nodes", NODE_STATES, board.census.nodes, view)),
    board.nodes.matching
      ? h("ul.rows", board.nodes.rows.map((node) => nodeRow(node, view, now)))
      : nothing(sum(board.census.nodes), "node", "decamp executor --help"),
    pager("node_page", board.nodes, view),
  ];
}

export function rules(board) {
  const row = (rule) =>
    h(rule.fired ? "tr" : "tr.unused",
      h("td", h("div.line", { title: rule.name }, rule.name)),
      h("td.wide", h("div.line", { title: [rule.on, rule.when].filter(Boolean).join(" when ") },
        rule.on, rule.when && h("code.faint", ` ${rule.when}`))),
      h("td", rule.do),
      h("td.number", number(rule.fired),
        rule.errors > 0 && h("div.sub.bad", { title: "Its condition failed at run time." }, count(rule.errors, "error"))));
  return [
    h("div.head", h("h2", "Rules"), h("span.faint", "in the order in which they are tried")),
    board.rules.length
      ? h("table.tight",
          h("thead", h("tr", h("th.rule", "Rule"), h("th.wide", "On"), h("th.does", "Does"), h("th.number", "Fired"))),
          h("tbody", board.rules.map(row)))
      : h("p.nothing", "No rules are in force, so no notice moves any job."),
  ];
}

export function latest(board) {
  const row = (line, at) => {
    const kind = line.job ? "job" : "node";
    return h("li", clock(line.at), h(`span.dot.${tone(line.event)}`),
      h("div.line", { title: line.message }, line[kind] && [opener(kind, line[kind], `latest ${at}`), " "], line.message));
  };
  return [
    h("div.head", h("h2", "Latest")),
    board.latest.length
      ? h("ul.feed", board.latest.map(row))
      : h("p.nothing", "Nothing to tell since this leader began."),
  ];
}

/** It grows between answers, as it does on the node. */
export function atRisk(job, board, now) {
  if (job.state !== "running" && job.state !== "checkpointing") return null;
  return duration(job.work_at_risk + (job.state === "running" ? now - board.now : 0));
}

export const idleTime = (job) => job.idle_time >= SHORTEST_IDLE && duration(job.idle_time);
export const endpoint = (job) => (job.wakes_on ? `wakes on ${job.wakes_on}` : job.endpoint);
export const price = (node) => typeof node.price === "number" && `${number(node.price)}/h`;

export function fit(job) {
  if (job.proof === "unsavable") return h("span.bad", "unsavable");
  if (job.save_estimate === null) return job.state === "running" && h("span.bad", "impossible");
  const time = job.save_estimate < 1 ? "<1s" : duration(job.save_estimate);
  if (job.save_fits === null) return time;
  return [time, " ", job.save_fits ? h("span.good", "fits") : h("span.bad", "too slow")];
}

export function countdown(notice, now) {
  const since = seconds(notice.since);
  if (!notice.deadline) {
    return h("div.notice.warn", h("span", notice.kind), h("span", `for ${duration(now - since)}`));
  }
  const due = seconds(notice.deadline);
  const left = due - now;
  const kind = left < 30 ? "bad" : left < 3600 ? "warn" : "quiet";
  return h(`div.notice.${kind}`,
    h("span", notice.kind),
    h("progress", { max: 1000, value: left > 0 ? Math.round((1000 * left) / (due - since)) : 0, "aria-label": "Time left" }),
    h("strong", left > 0 ? `${duration(left)} left` : `due ${duration(-left)} ago`));
}

function jobRow(job, board, view, now) {
  const where = job.nodes.length ? job.nodes : [job.node].filter(Boolean);
  const more = where.length - NODES_NAMED;
  return h("tr", { "aria-current": view.job === job.name && "true" },
    h("td", h("div.line", opener("job", job.name, "jobs")), h("div.line.sub", labels(job.labels))),
    h("td", h("div.line", state(job.state), h("span.faint.wide", ` ${duration(now - seconds(job.since))}`)),
      h("div.line.sub", { title: job.reason }, job.reason || (idleTime(job) && `idle for ${idleTime(job)}`))),
    h("td.wide", h("div.line", { title: where.join(", ") }, where.slice(0, NODES_NAMED).join(", "), more > 0 && ` +${more}`),
      h("div.line.sub", { title: job.pod || endpoint(job) }, job.pod || endpoint(job))),
    h("td.number.wide", job.gpus ? [where.length > 1 && `${where.length}×`, number(job.gpus)] : "–"),
    h("td.number", atRisk(job, board, now) ?? "–"),
    h("td.number", { title: job.warnings.join("\n") }, fit(job) || "–",
      job.save_estimate !== null && job.proof !== "unsavable" &&
        h("div.line.sub", { title: job.proof_reason }, job.proof)));
}

function nodeRow(node, view, now) {
  const gpus = node.gpus > 0 && `${node.gpus - node.gpus_free}/${node.gpus} GPUs`;
  const cpus = node.cpus_free < node.cpus && `${number(node.cpus - node.cpus_free)}/${number(node.cpus)} CPUs`;
  const memory = node.memory_free < node.memory && `${size(node.memory - node.memory_free)} of ${size(node.memory)}`;
  const told = node.notices.length > 0 && node.state !== "lost";
  return h("li", { "aria-current": view.node === node.name && "true" },
    h("div.spread",
      h("div.line", opener("node", node.name, "nodes"), " ",
        h("span.faint", [node.capacity, price(node), count(node.jobs.length, "job"), gpus, cpus, memory].filter(Boolean).join(" · "))),
      state(node.state)),
    told ? node.notices.slice(0, 3).map((each) => countdown(each, now)) : h("div.line.sub", node.reason));
}

function chips(field, states, counts, view) {
  return states
    .filter((each) => counts[each] || view[field] === each)
    .map((each) => chip(field, each, each, counts[each] ?? 0, view, tone(each)));
}

function chip(field, value, words, many, view, kind) {
  const on = view[field] === value;
  const changes = { [field]: on ? null : value, job_page: null, node_page: null };
  return choice("button.chip", `${field} ${value}`, changes,
    { "aria-pressed": String(on) }, h(`span.dot.${kind}`), h("b", number(many)), ` ${words}`);
}

function nothing(unfiltered, noun, command) {
  if (unfiltered) return h("p.nothing", `No ${noun} matches the filter.`);
  return h("p.nothing", `No ${noun}s yet. Try `, h("code", command));
}

function pager(field, { rows, matching, page }, view) {
  if (matching <= view.rows) return null;
  const first = page * view.rows;
  const turn = (words, to, possible) =>
    choice("button.chip", `${field} ${words}`, { [field]: (possible ? to : page) || null },
      { "aria-disabled": String(!possible) }, words);
  return h("nav.pager",
    h("span.faint", `${number(first + 1)}–${number(first + rows.length)} of ${number(matching)}`),
    turn("Previous", page - 1, page > 0),
    turn("Next", page + 1, first + view.rows < matching));
}
