// A chart shows the first of its `metrics` for each run or average; for a lone run, all of them.

const rewardNames = [...new Set(runs.flatMap((run) => Object.keys(run.curves.values)))]
  .filter((name) => /^rewards\/.*\/mean$/.test(name));
const anyFailed = runs.some((run) => run.curves.values.failed?.some(Boolean));
const distils = runs.some((run) => "teacher_kl" in run.curves.values);

const CHARTS = [
  { title: "Training reward", metrics: { reward: "reward" } },
  ...(heldOutSets.length ? heldOutSets : [""]).map((set) => (
    { title: onSet("Held-out reward", set), heldOut: "reward", set,
      absent: !distils && "To measure it, set data.eval or data.holdout." })),
  { title: "KL to the teacher", metrics: { teacher_kl: "training" } },
  ...heldOutSets.map((set) => ({ title: onSet("Held-out KL to the teacher", set), heldOut: "teacher_kl", set })),
  { title: comparing ? "Groups with mixed rewards" : "Groups", share: true, stacked: !comparing,
    metrics: { "groups/mixed": "mixed", "groups/all_right": "all right", "groups/all_wrong": "all wrong" },
    colours: [0, 2, 7] },
  { title: "Length in tokens", metrics: { "length/mean": "mean", "length/max": "longest" }, floor: true },
  { title: "Entropy", metrics: { entropy: "entropy" }, note: "per token", floor: true },
  { title: "Sampler's gap", floor: true, metrics: { "gap/abs_mean": "mean", "gap/abs_p99": "99th percentile" } },
  { title: "KL to the starting model", metrics: { kl: "KL" }, floor: true,
    absent: "It is measured when algorithm.kl is above 0." },
  ...(anyFailed ? [{ title: "Failed episodes", metrics: { failed: "failed" }, floor: true }] : []),
  { title: "Cut off", metrics: { truncated: "cut off" }, share: true },
  { title: "Gradient norm", metrics: { grad_norm: "norm" }, note: "before clipping", floor: true },
  { title: "Turns", metrics: { "turns/mean": "mean", "turns/max": "most" }, floor: true },
  { title: "Branches", metrics: { "branches/mean": "mean" }, note: "in an episode", floor: true },
  ...(rewardNames.length > 1 ? rewardNames : []).map((name) => (
    { title: `Reward: ${name.slice(8, -5)}`, metrics: { [name]: "reward" } })),
];

const css = (name) => getComputedStyle(document.documentElement).getPropertyValue(name).trim();
const faded = (hex, alpha) => hex + Math.round(alpha * 255).toString(16).padStart(2, "0");
// Plotly reads a little HTML in the names of traces.
const plain = (text) => text.replaceAll("&", "&amp;").replaceAll("<", "&lt;");

const byTime = () => byId("axis").value === "seconds";
const longest = Math.max(...runs.map((run) => run.seconds.step));
const [UNIT_SECONDS, UNIT] = longest < 120 ? [1, "s"] : longest < 7200 ? [60, "min"] : [3600, "h"];

/** A centred moving mean of `y`, which does not lag. It never mixes two stages. */
function smoothed({ steps, stages }, y) {
  const reach = Math.min(Math.floor(y.length / 12), 6);
  const stage = steps.map((step) => stages.findLastIndex((first) => first <= step));
  return y.map((_, at) => {
    const start = Math.max(at - reach, stage.indexOf(stage[at]));
    const end = Math.min(at + reach, stage.lastIndexOf(stage[at]));
    return mean(y.slice(start, end + 1).filter(known));
  });
}

/** The lines of one run or average in a chart. */
function linesOf(chart, run) {
  const common = { name: run.name, colour: colourOf(run), stages: run.stages, seeds: run.members?.length };
  if (chart.heldOut) {
    const points = run.evaluations.filter((point) => point.set === chart.set && known(point[chart.heldOut]));
    // A stage with other held-out data or rewards has a line of its own.
    return [...new Set(points.map((point) => point.comparison_key))].map((comparisonKey) => {
      const column = (of) => points.filter((point) => point.comparison_key === comparisonKey).map(of);
      return {
        ...common, ...(!comparing && { name: "held out" }),
        steps: column((point) => point.step), seconds: column((point) => point.seconds),
        y: column((point) => point[chart.heldOut]),
        spreads: run.members && column((point) => point.spreads[chart.heldOut]),
        intervals: !run.members && chart.heldOut === "reward" && column((point) => point.interval),
      };
    });
  }
  const { steps, seconds, values, spreads } = run.curves;
  return Object.entries(chart.metrics).slice(0, comparing ? 1 : undefined).map(([metric, label], place) => ({
    ...common, ...(!comparing && { name: label, colour: (chart.colours ?? [0, 7])[place] }),
    steps, seconds, y: values[metric], spreads: spreads?.[metric],
  })).filter((line) => line.y);
}

/** An average's lines, and thin ones for the points of its runs that the mean does not cover. */
function averagedLines(chart, average) {
  const timed = byTime() || Object.keys(chart.metrics ?? {}).some((metric) => metric.startsWith("time/"));
  const means = timed && !average.same_hardware ? [] : linesOf(chart, average);
  const covered = means.flatMap((line) => line.steps.filter((_, at) => known(line.y[at])));
  const isCovered = (step) => (chart.heldOut ? covered.includes(step) : step <= covered.at(-1));
  const rests = average.members.flatMap((run) => linesOf(chart, run)).map((line) => (
    { ...line, thin: true, y: line.y.map((y, at) => (isCovered(line.steps[at]) ? null : y)) }));
  return [...means, ...rests.filter((line) => line.y.some(known))];
}

function seriesOf(chart) {
  const view = byId("seeds").value;
  if (view in runs) return linesOf(chart, runs[view]);
  const lines = (view === "means" ? experiments : runs)
    .flatMap((each) => (each.members ? averagedLines : linesOf)(chart, each));
  // A band means one thing in a chart, and a run's interval would read as the spread of seeds.
  return averages.length ? lines.map((line) => ({ ...line, intervals: false })) : lines;
}

/** The traces that fill the space between two curves: a pair for each stretch with no gap. */
function band(x, low, high, color) {
  const stretches = [[]];
  low.forEach((end, at) => (known(end) ? stretches.at(-1).push(at) : stretches.push([])));
  return stretches.filter((places) => places.length).flatMap((places) => {
    const edge = (y) => (
      { x: places.map((at) => x[at]), y: places.map((at) => y[at]), mode: "lines", line: { width: 0 }, hoverinfo: "skip" });
    return [edge(low), { ...edge(high), fill: "tonexty", fillcolor: faded(color, 0.14) }];
  });
}

function tracesOf(chart, series) {
  const { name, colour, y, intervals, spreads, seeds, thin } = series;
  const x = byTime() ? series.seconds.map((seconds) => seconds / UNIT_SECONDS) : series.steps;
  const color = css(colourName(colour));
  const smooth = byId("smooth").checked && !chart.heldOut;
  const shown = (values) => (smooth ? smoothed(series, values) : values);
  const sparse = chart.heldOut ? x.length <= 40 : y.filter(known).length < 4;
  const format = chart.share ? ".1%" : spreads && chart.heldOut ? ".3f" : ".4~g";
  const line = {
    x, y, name: plain(name), mode: sparse ? "lines+markers" : "lines", connectgaps: false,
    line: { color, width: 2 }, marker: { color, size: 6 }, hovertemplate: `%{y:${format}}`,
    ...(spreads && { customdata: spreads, hovertemplate: `%{y:${format}} ± %{customdata:${format}} (${seeds} seeds)` }),
  };
  if (thin) {
    const marker = { color, size: 5, symbol: "circle-open" };
    return [{ ...line, marker, line: { color: faded(color, 0.6), width: 1 }, ...(chart.heldOut && { mode: "lines+markers" }) }];
  }
  if (chart.stacked && !sparse) {
    const area = { stackgroup: "all", fillcolor: faded(color, 0.6), line: { color, width: 0 } };
    return [{ ...line, ...area, y: shown(y) }];
  }
  let behind = [];
  if (intervals || spreads) {
    const bound = (end, at) => (intervals ? intervals[at]?.[end] ?? y[at] : y[at] + (2 * end - 1) * spreads[at]);
    const [low, high] = [0, 1].map((end) => y.map((value, at) => (known(value) ? bound(end, at) : null)));
    behind = band(x, shown(low), shown(high), color);
    line.error_y = {
      array: high.map((end, at) => end - y[at]), arrayminus: low.map((end, at) => y[at] - end),
      color, thickness: 1.2, width: 4, visible: sparse,
    };
    if (intervals) {
      line.customdata = low.map((end, at) => [end, high[at]]);
      line.hovertemplate = "%{y:.3f} (%{customdata[0]:.3f} to %{customdata[1]:.3f})";
    }
  }
  if (!smooth) return [...behind, { ...line, line: { color, width: behind.length ? 2 : 1.5 } }];
  return [
    ...behind,
    { ...line, mode: "lines", error_y: { visible: false }, line: { color: faded(color, 0.3), width: 1 } },
    { ...line, y: shown(y), hoverinfo: "skip", hovertemplate: "" },
  ];
}

/** A chart's own note, and what its bands are. */
function noteOf(chart, series) {
  const kinds = [
    series.some((line) => line.spreads) && "mean ± 1 SD",
    series.some((line) => line.intervals) && "with its 95% interval",
  ];
  return [chart.note, ...kinds].filter(Boolean).join("; ");
}

function draw(chart) {
  const axis = { gridcolor: css("--line"), zeroline: false, automargin: true, ticklabelstandoff: 4 };
  const last = Math.max(...runs.map((run) => run.step));
  const stages = comparing || byTime() ? [] : runs[0].stages.slice(1).filter((step) => step <= last);
  const ticks = byTime() ? { ticksuffix: ` ${UNIT}`, hoverformat: ".3~r" } : { tickformat: ",d", ...(last < 8 && { dtick: 1 }) };
  const layout = {
    margin: { l: 46, r: 8, t: 10, b: 24 }, showlegend: false, hovermode: "x unified",
    paper_bgcolor: css("--card"), plot_bgcolor: css("--card"),
    uirevision: byId("axis").value, // The zoom stays until the axis changes.
    font: { family: getComputedStyle(document.body).fontFamily, size: 11, color: css("--quiet") },
    hoverlabel: { bgcolor: css("--card"), bordercolor: css("--line"), font: { color: css("--text") }, namelength: -1 },
    xaxis: { ...axis, ...ticks, showgrid: false, spikethickness: 1 },
    yaxis: {
      ...axis, fixedrange: true, nticks: 6, exponentformat: "e", rangemode: chart.floor ? "tozero" : "normal",
      ...(chart.share && { tickformat: ".0%", range: [-0.02, 1.02] }),
    },
    shapes: stages.map((step) => ({
      type: "line", x0: step - 0.5, x1: step - 0.5, yref: "paper", y0: 0, y1: 1,
      line: { color: css("--quiet"), width: 1, dash: "dot" },
    })),
  };
  const series = seriesOf(chart);
  const named = !comparing && !chart.heldOut && series.length > 1;
  chart.legend.replaceChildren(
    ...(named ? series.map((line) => key(colourName(line.colour), line.name)) : [noteOf(chart, series)]));
  const traces = series.flatMap((line) => tracesOf(chart, line));
  Plotly.react(chart.plot, traces, layout, { displayModeBar: false, responsive: true, showTips: false });
}

const hasPoints = (chart) => runs.some((run) => linesOf(chart, run).length > 0);

/** Returns whether there is anything to draw. */
function addChart(chart) {
  const filled = hasPoints(chart);
  if (!filled && !chart.absent) return false;
  chart.legend = el("div.legend");
  chart.plot = el("div.plot");
  byId("charts").append(el("div.card.chart",
    el("div.heading", el("h3", chart.title), chart.legend),
    filled ? chart.plot : el("p.quiet", chart.absent)));
  return filled;
}

function showCharts() {
  byId("seeds").append(...runs.map(({ name }, index) => new Option(`Only ${name}`, index)));
  byId("seeds").hidden = byId("band-note").hidden = !averages.length;
  byId("axis").hidden = !longest;
  const shown = [...CHARTS].sort((a, b) => hasPoints(b) - hasPoints(a)).filter(addChart);
  const redraw = () => shown.forEach(draw);
  redraw();
  for (const id of ["smooth", "seeds", "axis"]) byId(id).onchange = redraw;
  matchMedia("(prefers-color-scheme: dark)").onchange = redraw;

  const more = byId("more");
  const names = [...new Set(runs.flatMap((run) => Object.keys(run.curves.values)))].sort();
  more.append(...names.map((name) => new Option(name, name)));
  more.onchange = () => {
    const chart = { title: more.value, metrics: { [more.value]: more.value } };
    more.selectedOptions[0].remove();
    more.value = "";
    addChart(chart);
    shown.push(chart);
    draw(chart);
    chart.plot.scrollIntoView({ block: "nearest" });
  };

  const per = Math.max(...runs.map((run) => run.curves.per));
  byId("band-note").append(
    "A mean is of runs that differ only in seed. Its band is one sample standard deviation (SD) of those runs " +
    "on each side, and is not a confidence interval. Thin lines are runs where they have no mean.");
  byId("charts-note").append(
    "Drag across a chart to zoom, and double-click to go back. Time leaves out start-up and evaluation.",
    per > 1 ? ` A point pools up to ${per} steps.` : "",
    !comparing && runs[0].stages.length > 1 ? " A dotted line begins a stage." : "");
}
