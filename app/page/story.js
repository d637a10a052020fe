// One job's or node's story, as a timeline with the newest line first.

import { h } from "./dom.js";
import { atRisk, countdown, endpoint, fit, idleTime, price } from "./panels.js";
import { choice, clock, labels, number, opener, size, state, tone } from "./words.js";

const KEPT = 2000;

export class Story {
  #last = 0;
  #lines = null;
  #timeline = null;

  constructor(kind, name) {
    Object.assign(this, { kind, name });
  }

  /** Reads what is new. */
  async catchUp(ask) {
    for (let more = true; more; ) {
      const after = this.#last;
      const { body } = await ask("story", { of: this.kind, name: this.name, after });
      if (after !== this.#last) return; // Another call has got there first.
      ({ more, last: this.#last } = body);
      this.#lines = [...body.lines.reverse(), ...(this.#lines ?? [])].slice(0, KEPT);
    }
  }

  draw(board, now) {
    const status = board?.[this.kind]?.name === this.name ? board[this.kind] : null;
    return [
      h("div.spread",
        h("h2", h("span.faint", `${this.kind} `), this.name),
        choice("button.chip", "close", { job: null, node: null }, { "aria-keyshortcuts": "Escape" }, "Close")),
      status && (this.kind === "job" ? aboutJob(status, board, now) : aboutNode(status, now)),
    ];
  }

  /** Null while it is as it was last drawn, since it may be long. */
  timeline() {
    const version = `${this.#last} ${this.#lines === null}`;
    if (this.#timeline === version) return null;
    this.#timeline = version;
    if (!this.#lines?.length) return h("p.nothing", this.#lines ? "Nothing is on record." : "Reading…");
    // A name may have been used before, by a job with a story of its own.
    return h("ol.timeline", this.#lines.filter((each) => each.uid === this.#lines[0].uid).map(line));
  }
}

function line(decision) {
  const tags = [decision.cause, decision.rule && `rule ${decision.rule}`].filter(Boolean);
  const reason = (each) => h("li", h("b", each.about), ` ${each.message} `, h("code.faint", each.code));
  return h(`li.${tone(decision.event)}`,
    h("div.when", clock(decision.at), tags.map((tag) => h("span.label", tag))),
    h("p", decision.message),
    decision.reasons.length > 0 &&
      h("details", h("summary", `${decision.reasons.length} passed over`), h("ul", decision.reasons.map(reason))));
}

function aboutJob(job, board, now) {
  const where = job.nodes.length ? job.nodes : [job.node].filter(Boolean);
  const each = where.length > 1 ? " on each node" : "";
  return [
    facts({
      State: [state(job.state), job.reason && ` ${job.reason}`],
      Node: where.map((name) => [opener("node", name, "story"), " "]),
      Pod: job.pod,
      Endpoint: endpoint(job),
      GPUs: job.gpus > 0 && `${job.gpus}${each}${job.gpu_utilization ? `, ${job.gpu_utilization}% in use` : ""}`,
      CPUs: job.cpus > 0 && `${number(job.cpus)}${each}`,
      Memory: job.memory > 0 && `${size(job.memory)}${each}`,
      Idle: idleTime(job),
      Priority: String(job.priority),
      "At risk": atRisk(job, board, now),
      Save: fit(job),
      Proof: [state(job.proof), ` ${job.proof_reason}`],
      Checkpoint: job.last_checkpoint ? clock(job.last_checkpoint) : "none",
      Labels: labels(job.labels),
    }),
    job.warnings.map((each) => h("p.banner.warn", each)),
  ];
}

function aboutNode(node, now) {
  return facts({
    State: [state(node.state), node.reason && ` ${node.reason}`],
    Notices: node.notices.map((each) => countdown(each, now)),
    Pool: node.pool,
    GPUs: node.gpus > 0 && `${node.gpus} × ${node.chip}, ${node.gpus_free} free`,
    CPUs: node.cpus > 0 && `${number(node.cpus)}, ${number(node.cpus_free)} free`,
    Memory: node.memory > 0 && `${size(node.memory)}, ${size(node.memory_free)} free`,
    Price: price(node),
    Driver: node.driver,
    CRIU: node.criu ?? "none",
    Jobs: node.jobs.map((name) => [opener("job", name, "story"), " "]),
    Labels: labels(node.labels),
  });
}

function facts(all) {
  const given = Object.entries(all).filter(([, value]) => value && value.length !== 0);
  return h("dl.facts", given.map(([name, value]) => [h("dt", name), h("dd", value)]));
}
