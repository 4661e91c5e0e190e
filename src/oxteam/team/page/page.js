"use strict";
// Users' text only ever becomes text nodes.

const SVG = new Set(["svg", "line", "polyline", "text"]), FINAL = new Set(["finished", "failed", "stopped"]);
const STALE_SECONDS = 10;

function make(tag, attributes, ...children) {
  const node = SVG.has(tag) ? document.createElementNS("http://www.w3.org/2000/svg", tag) : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children.flat().filter(Boolean));
  return node;
}

const quiet = (text) => make("p", { class: "quiet" }, text);
const note = (text) => text && make("small", {}, text);
const state = (word) => make("span", { class: word.replace("'", "") }, word);
const bar = (value, max, text) => make("span", { class: "figure" }, make("progress", { value, max, "aria-label": text }), text);
const figure = (number, digits = 0) => number.toLocaleString("en", { maximumFractionDigits: digits });
const joined = (...parts) => parts.filter(Boolean).join(" · ");

function when(seconds) {
  const date = new Date(1000 * seconds), isToday = date.toDateString() === new Date().toDateString();
  return date.toLocaleString([], { hour: "2-digit", minute: "2-digit", ...(isToday ? {} : { month: "short", day: "numeric" }) });
}

function clock(seconds) {
  const whole = Math.max(0, Math.round(seconds)), two = (n) => String(n).padStart(2, "0");
  return `${Math.floor(whole / 3600)}:${two(Math.floor(whole / 60) % 60)}:${two(whole % 60)}`;
}

// A row's first cell is text that no other row has.
function table(titles, rows, style = "cards") {
  const head = make("tr", {}, titles.map((title) => make("th", { scope: "col" }, title)));
  const cells = (row) => row.map((cell, at) => make("td", { "data-title": titles[at] }, cell));
  return make("table", { class: style }, make("thead", {}, head),
    make("tbody", {}, rows.map((row) => make("tr", { "data-key": row[0] }, cells(row)))));
}

function machines(all) {
  if (!all.length) return [quiet("No machine works yet.")];
  return [table(["machine", "state", "cores in use", "memory", "GPUs", "system"], all.map((m) => [
    m.name, [state(m.state), note(m.state === "gone" ? `last seen ${when(m.seen)}` : m.fault)],
    m.state !== "gone" && bar(m.busy, m.cores, `${m.busy} of ${m.cores}`),
    `${figure(m.memory / 1e9, 1)} GB`, m.gpus.join(", ") || "none", m.system,
  ]))];
}

function browsers(all) {
  return all.length ? [table(["browser", "at", "tiles"], all.map((b) => [b.name, b.address, figure(b.tiles)]))] : [];
}

function curve(points) {
  const [left, right, top, bottom] = [56, 470, 10, 150];
  const losses = points.map(([, loss]) => loss), first = points[0][0], last = points.at(-1)[0];
  const low = Math.min(0, ...losses), high = Math.max(...losses, low + 1e-9);
  const x = (step) => left + (right - left) * (step - first) / Math.max(1, last - first);
  const y = (loss) => bottom - (bottom - top) * (loss - low) / (high - low);
  return make("svg", { viewBox: "0 0 480 172", role: "img", "aria-label": "loss by step" },
    [low, (low + high) / 2, high].flatMap((loss) => [
      make("line", { x1: left, x2: right, y1: y(loss), y2: y(loss) }),
      make("text", { x: left - 6, y: y(loss) + 4, "text-anchor": "end" }, loss.toPrecision(3)),
    ]),
    make("text", { x: left, y: 168 }, `loss, from step ${figure(first)}`),
    make("text", { x: right, y: 168, "text-anchor": "end" }, figure(last)),
    make("polyline", { points: points.map(([step, loss]) => `${x(step)},${y(loss)}`).join(" ") }));
}

function details(r) {
  const workers = Object.entries(r.workers), total = workers.reduce((sum, [, w]) => sum + w.samples, 0) || 1;
  const rows = workers.map(([name, w]) => [
    name, w.device, bar(w.samples, total, `${figure(100 * w.samples / total)}%`),
    w.samples_per_second && figure(w.samples_per_second, 1),
  ]);
  const validation = Object.entries(r.validation).map(([name, value]) => `${name} ${value}`);
  return [
    validation.length && make("p", { class: "validation" }, `validation: ${validation.join(", ")}`),
    rows.length && make("div", { class: "beside" }, r.curve.length && curve(r.curve),
      table(["worker", "device", "share", "samples/s"], rows, "shares")),
    ...Object.entries(r.left_out).map(([name, why]) => make("p", { class: "left-out" }, `${name} is left out: ${why}.`)),
  ];
}

function run(r, now) {
  const title = [make("b", {}, r.name), " ", state(r.state)], key = { "data-key": r.id };
  const about = quiet(joined(r.model, r.job && `job ${r.job}`, r.folder ? `${r.machine}: ${r.folder}` : `from ${r.machine}`));
  if (FINAL.has(r.state)) {
    const summary = make("summary", {}, title, ` at ${when(r.heard)}, after ${clock(r.seconds)}. `, r.outcome);
    return make("details", { class: "run", ...key }, summary, about, details(r));
  }
  const silent = now - r.heard > STALE_SECONDS && `no news for ${clock(now - r.heard)}`;
  const left = r.seconds_left !== null && !silent && `${clock(r.seconds_left)} left`;
  return make("div", { class: silent ? "run stale" : "run", ...key },
    make("p", {}, title, ` · ${joined(silent, r.title, left)}`), about,
    make("progress", { "aria-label": r.title, ...(r.total && { value: r.done, max: r.total }) }), details(r));
}

function jobs(team) {
  if (!team.jobs.length) return [quiet("No jobs. Add one with: oxteam submit -- COMMAND")];
  const hidden = team.queued - team.jobs.filter((job) => job.state === "queued").length;
  return [table(["id", "state", "job", "owner", "on", "time", "ended", "log"], team.jobs.map((job) => [
    String(job.id), state(job.state),
    [joined(job.name, job.array_index !== null && `[${job.array_index}]`), " ", make("code", {}, job.command), note(job.reason)],
    [job.owner, job.submitter].filter(Boolean).join("@"), job.machines.join(", "),
    job.started && job.state !== "queued" && clock((job.ended ?? team.now) - job.started),
    job.ended && make("time", {}, when(job.ended)),
    job.attempts && make("a", { href: `job-${job.id}.txt`, "aria-label": `log of job ${job.id}` }, "log"),
  ])), hidden && quiet(`and ${figure(hidden)} more queued`)];
}

// Only what differs is touched, so that a selection, the focus and an opened part all last.
function patch(old, fresh) {
  const kindOf = (node) => `${node.nodeName} ${node.dataset?.key ?? ""}`;
  const wanted = [...fresh.childNodes], kinds = new Set(wanted.map(kindOf));
  for (const node of [...old.childNodes]) if (!kinds.has(kindOf(node))) node.remove();
  wanted.forEach((node, at) => {
    const here = old.childNodes[at] ?? null;
    if (!here || kindOf(here) !== kindOf(node)) {
      // A row that has moved down is rebuilt there, and the rows that it passed stay as they are.
      const isLater = node.dataset?.key && [...old.childNodes].slice(at).some((each) => kindOf(each) === kindOf(node));
      if (!isLater) return old.insertBefore(node, here);
      while (kindOf(old.childNodes[at]) !== kindOf(node)) old.childNodes[at].remove();
    }
    update(old.childNodes[at], node);
  });
  while (old.childNodes.length > wanted.length) old.lastChild.remove();
}

function update(old, fresh) {
  if (old.nodeType === Node.TEXT_NODE) return old.data !== fresh.data && (old.data = fresh.data);
  for (const name of old.getAttributeNames()) if (name !== "open" && !fresh.hasAttribute(name)) old.removeAttribute(name);
  for (const { name, value } of fresh.attributes) if (old.getAttribute(name) !== value) old.setAttribute(name, value);
  patch(old, fresh);
}

const show = (id, ...nodes) => patch(document.getElementById(id), make("div", {}, ...nodes));

function showTeam(team) {
  document.title = `${team.team} · oxteam`;
  show("team", `Team ${team.team}`);
  show("machines", machines(team.machines), browsers(team.browsers));
  show("runs", team.runs.length ? team.runs.map((r) => run(r, team.now)) : quiet("Nothing has trained yet."));
  show("jobs", jobs(team));
  show("join", team.join);
  show("setup", team.setup);
  show("expiry", `It works until ${when(team.expires)}.`);
  document.getElementById("invite").hidden = team.expires < team.now;
}

async function refresh(lastAnswer) {
  let problem = "the leader does not answer; trying again";
  try {
    const answer = await fetch("state.json", { signal: AbortSignal.timeout(5000) });
    if (answer.status === 403) {
      problem = "this link has changed, as a machine was revoked; the leader has printed the new one";
      document.getElementById("invite").hidden = true;
    } else {
      showTeam(await answer.json());
      [problem, lastAnswer] = ["", Date.now() / 1000];
    }
  } catch {
    // The problem stands as it was set above.
  }
  const age = lastAnswer && `shown as of ${when(lastAnswer)}`;
  show("connection", problem ? make("span", { class: "lost" }, joined(problem, age)) : state("live"));
  document.querySelector("main").classList.toggle("stale", Boolean(problem));
  setTimeout(refresh, 1000, lastAnswer);
}

for (const button of document.querySelectorAll("[data-copies]")) {
  button.addEventListener("click", async () => {
    const line = document.getElementById(button.dataset.copies);
    getSelection().selectAllChildren(line);
    button.textContent = await navigator.clipboard.writeText(line.textContent).then(() => "Copied", () => "Press Ctrl-C");
    setTimeout(() => { button.textContent = "Copy"; }, 3000);
  });
}

refresh();
