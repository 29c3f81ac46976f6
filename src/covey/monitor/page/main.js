// The heading, the diagnosis, the summary, the time and the settings.

const CHECKED = "Checked for flat groups, cut-off replies, constant or failing rewards, collapsing " +
  "entropy, a growing gap, clipped weights and overfitting.";
const PHASES = { sample: "sampling", reward: "grading", learn: "learning", sync: "syncing" };

const position = (run) => `${count(run.step)} of ${count(run.settings.steps)}`;

function showHeading() {
  const [{ name, settings, engine }] = runs;
  const title = comparing ? `${runs.length} runs compared` : name;
  document.title = `${title} · covey`;
  byId("title").append(title);
  const facts = [
    settings.model, `${settings["algorithm.preset"]} preset`,
    [engine.device, engine.dtype].filter(Boolean).join(", "), `step ${position(runs[0])}`,
  ];
  byId("subtitle").append(comparing ? el("span.legend", runs.map(runKey)) : facts.filter(Boolean).join(" · "));
  byId("written").append(`Written by covey at ${written}.`);
}

function findingCard(run, { title, evidence, fix, first, last, holds }) {
  const when = holds ? `seen from step ${count(first)}` : `no longer seen after step ${count(last)}`;
  return el(`div.card.finding${holds ? "" : ".past"}`,
    el("div.title", el("h3", title), comparing && runKey(run), el("span.quiet", when)),
    el("dl", el("dt", "Evidence"), el("dd", evidence), el("dt", "Try"), el("dd", fix)));
}

function showDiagnosis() {
  const cards = (holds) => runs.flatMap((run) =>
    run.findings.filter((finding) => finding.holds === holds).map((finding) => findingCard(run, finding)));
  const clear = runs.filter((run) => !run.findings.some((finding) => finding.holds));
  const ended = clear.every((run) => run.step >= run.settings.steps);
  const verdict = el("div.card.finding.clear", el("div.title",
    el("h3", ended ? "No known problem" : "No known problem so far"),
    comparing ? clear.map(runKey) : el("span.quiet", CHECKED)));
  byId("diagnosis").append(...cards(true), ...(clear.length ? [verdict] : []), ...cards(false));
}

/** From the first tenth of the run to the last. */
function change(run, metric, format) {
  const values = (run.curves.values[metric] ?? []).filter(known);
  const size = Math.ceil(values.length / 10);
  const ends = [values.slice(0, size), values.slice(-size)].map(mean).map((end) => format(end));
  return values.length > 1 ? ends.join(" → ") : ends[0];
}

function heldOut(run, measure) {
  const points = run.evaluations.filter((point) => known(point[measure]));
  const last = points.at(-1), first = points.find((point) => point.comparison_key === last.comparison_key);
  const shown = (point) => figure(point?.[measure]) + (point?.failed ? ` (${count(point.failed)} failed)` : "");
  return [...new Set([first, last])].map(shown).join(" → ");
}

function showSummary() {
  const columns = Object.entries({
    "Held-out reward": (run) => heldOut(run, "reward"),
    "Held-out KL to the teacher": (run) => heldOut(run, "teacher_kl"),
    "Training reward": (run) => change(run, "reward", figure),
    "KL to the teacher": (run) => change(run, "teacher_kl", figure),
    "Length in tokens": (run) => change(run, "length/mean", (value) => figure(value, 1)),
    "Time in steps": (run) => duration(run.seconds.step),
  }).filter(([, of]) => runs.some((run) => of(run) !== figure(null)));
  if (comparing) {
    const rows = runs.map((run) => [runKey(run), position(run), ...columns.map(([, of]) => of(run))]);
    byId("summary").append(el("div.card", table(["Run", "Steps", ...columns.map(([name]) => name)], rows)));
  } else {
    const tile = ([name, of]) => el("div.card", el("span.quiet", name), el("b", of(runs[0])));
    byId("summary").append(el("div.tiles", columns.map(tile)));
  }
}

function timeCard(run, slowest) {
  const { seconds, tokens, step } = run;
  const parts = Object.entries(PHASES).map(([phase, name]) => [name, seconds[phase]]);
  const sum = parts.reduce((total, [, time]) => total + time, 0);
  if (seconds.step - sum > 0.01 * seconds.step) parts.push(["other", seconds.step - sum]);
  const whole = Math.max(sum, seconds.step), colours = [5, 6, 3, 4, 7].map(colourName);
  const rate = (kind, phase) => tokens[kind] > 0 && seconds[phase] > 0 &&
    `${count(tokens[kind] / seconds[phase])} tokens ${kind} a second`;
  const facts = [rate("sampled", "sample"), rate("trained", "learn"),
    sum > 1.05 * seconds.step && "sampling overlaps learning"];
  const segments = parts.map(([, time], at) =>
    styled(el("i"), { width: `${(100 * time) / whole}%`, background: `var(${colours[at]})` }));
  return el("div.card",
    el("div.heading",
      el("h3", comparing && [run.name, ": "], `${duration(seconds.step / step)} a step`),
      el("span.quiet", facts.filter(Boolean).join(" · "))),
    styled(el("div.bar", segments), { width: `${(100 * seconds.step) / step / slowest}%` }),
    el("div.legend", parts.map(([name, time], at) =>
      key(colours[at], `${name} ${duration(time / step)} (${Math.round((100 * time) / whole)}%)`))));
}

function showTime() {
  const timed = runs.filter((run) => run.seconds.step > 0);
  const slowest = Math.max(...timed.map((run) => run.seconds.step / run.step));
  byId("time").append(...timed.map((run) => timeCard(run, slowest)));
  byId("time").hidden = !timed.length;
}

function showSettings() {
  const text = (value) => (typeof value === "string" ? value : JSON.stringify(value) ?? "–");
  const names = [...new Set(runs.flatMap((run) => Object.keys(run.settings)))];
  const rows = names.filter((name) => name !== "out")
    .map((name) => [name, ...runs.map((run) => text(run.settings[name]))])
    .filter(([, ...values]) => !comparing || new Set(values).size > 1);
  const card = el("details.card",
    el("summary", comparing ? `Settings that differ: ${rows.length}` : "Every setting"),
    table(["Setting", ...(comparing ? runs.map(runKey) : ["Value"])], rows));
  card.open = comparing;
  byId("settings").append(el("div.heading", el("h2", "Settings")), card);
}

[showHeading, showDiagnosis, showSummary, showTime, showGroups, showSettings].forEach((show) => show());
addEventListener("load", showCharts); // The chart library comes last, so that the rest shows at once.
