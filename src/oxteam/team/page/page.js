"use strict";
// Users' text only ever becomes text nodes.

const SVG = new Set(["svg", "line", "polyline", "text"]);

function make(tag, attributes, ...children) {
  const node = SVG.has(tag) ? document.createElementNS("http://www.w3.org/2000/svg", tag) : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children.flat());
  return node;
}

const quiet = (text) => make("p", { class: "quiet" }, text);
const state = (word) => make("span", { class: word.replace("'", "") }, word);
const bar = (value, max, text) => [make("progress", { value, max }), text];
const figure = (number, digits = 0) => number.toLocaleString("en", { maximumFractionDigits: digits });

function table(titles, rows) {
  const head = make("tr", {}, titles.map((title) => make("th", {}, title)));
  return make("table", {}, head, rows.map((cells) => make("tr", {}, cells.map((cell) => make("td", {}, cell)))));
}

function clock(seconds) {
  const whole = Math.max(0, Math.round(seconds)), two = (n) => String(n).padStart(2, "0");
  return `${Math.floor(whole / 3600)}:${two(Math.floor(whole / 60) % 60)}:${two(whole % 60)}`;
}

function machines(all) {
  if (!all.length) return [quiet("No machine works yet.")];
  return [table(["machine", "state", "cores in use", "memory", "GPUs", "system"], all.map((m) => [
    m.name, state(m.state), bar(m.busy, m.cores, `${m.busy} of ${m.cores}`),
    `${figure(m.memory / 1e9, 1)} GB`, m.gpus.join(", ") || "none", m.system,
  ]))];
}

function browsers(all) {
  return all.length ? [table(["browser", "at", "tiles"], all.map((b) => [b.name, b.address, figure(b.tiles)]))] : [];
}

function curve(points) {
  const [left, right, top, bottom] = [44, 470, 8, 150];
  const losses = points.map(([, loss]) => loss), first = points[0][0], last = points.at(-1)[0];
  const low = Math.min(0, ...losses), high = Math.max(...losses, low + 1e-9);
  const x = (step) => left + (right - left) * (step - first) / Math.max(1, last - first);
  const y = (loss) => bottom - (bottom - top) * (loss - low) / (high - low);
  return make("svg", { viewBox: "0 0 480 170", role: "img", "aria-label": "loss by step" },
    [low, (low + high) / 2, high].flatMap((loss) => [
      make("line", { x1: left, x2: right, y1: y(loss), y2: y(loss) }),
      make("text", { x: left - 6, y: y(loss) + 4, "text-anchor": "end" }, loss.toPrecision(3)),
    ]),
    make("text", { x: left, y: 166 }, `step ${figure(first)}`),
    make("text", { x: right, y: 166, "text-anchor": "end" }, figure(last)),
    make("polyline", { points: points.map(([step, loss]) => `${x(step)},${y(loss)}`).join(" ") }));
}

function run(r) {
  const workers = Object.entries(r.workers), total = workers.reduce((sum, [, w]) => sum + w.samples, 0) || 1;
  const rows = workers.map(([name, w]) => [
    name, w.device, bar(w.samples, total, `${figure(100 * w.samples / total)}%`),
    w.samples_per_second === null ? "" : figure(w.samples_per_second, 1),
  ]);
  const progress = `epoch ${r.epoch} of ${r.epochs ?? "?"}, step ${figure(r.step)} of ${r.steps ? figure(r.steps) : "?"}, loss ${r.loss.toFixed(4)}`;
  return [
    make("h3", {}, make("b", {}, r.title), " ", state(r.live ? "running" : "ended"), ` · ${progress}`),
    make("div", { class: "run" }, curve(r.curve), table(["worker", "device", "share", "samples/s"], rows)),
  ];
}

function jobs(team) {
  if (!team.jobs.length) return [quiet("No jobs. Add one with: oxteam submit -- COMMAND")];
  const hidden = team.queued - team.jobs.filter((job) => job.state === "queued").length;
  return [table(["id", "state", "job", "from", "on", "time"], team.jobs.map((job) => [
    String(job.id), state(job.state),
    [make("code", {}, job.name ? `${job.name}: ${job.command}` : job.command), make("small", { class: "quiet" }, job.reason)],
    job.submitter, job.machines.join(", "),
    job.started && job.state !== "queued" ? clock((job.ended ?? team.now) - job.started) : "",
  ])), ...(hidden ? [quiet(`and ${figure(hidden)} more queued`)] : [])];
}

// A part is replaced only when it changes, so that a selection in it lasts.
function show(id, nodes) {
  const part = document.getElementById(id), fresh = make(part.tagName, {}, nodes);
  if (fresh.innerHTML !== part.innerHTML) part.replaceChildren(...fresh.childNodes);
}

async function refresh() {
  try {
    const team = await (await fetch("state.json", { signal: AbortSignal.timeout(5000) })).json();
    document.title = `${team.team} · oxteam`;
    show("team", [`Team ${team.team}`]);
    show("machines", [...machines(team.machines), ...browsers(team.browsers)]);
    show("runs", team.runs.length ? team.runs.flatMap(run) : [quiet("Nothing has trained since the leader started.")]);
    show("jobs", jobs(team));
    show("join", [team.join]);
    show("connection", [state("live")]);
  } catch {
    show("connection", [make("span", { class: "lost" }, "the leader does not answer; trying again")]);
  }
  setTimeout(refresh, 1000);
}

refresh();
