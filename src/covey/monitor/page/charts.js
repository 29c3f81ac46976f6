// A chart shows the first of its `metrics` for each run; for a lone run, all of them.

const rewardNames = [...new Set(runs.flatMap((run) => Object.keys(run.curves.values)))]
  .filter((name) => /^rewards\/.*\/mean$/.test(name));
const anyFailed = runs.some((run) => run.curves.values.failed?.some(Boolean));
const distils = runs.some((run) => "teacher_kl" in run.curves.values);

const CHARTS = [
  { title: "Training reward", metrics: { reward: "reward" } },
  { title: "Held-out reward", heldOut: "reward", note: "with its 95% interval",
    absent: !distils && "It is measured on data.eval." },
  { title: "KL to the teacher", metrics: { teacher_kl: "training" } },
  { title: "Held-out KL to the teacher", heldOut: "teacher_kl" },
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
  ...(rewardNames.length > 1 ? rewardNames : []).map((name) => (
    { title: `Reward: ${name.slice(8, -5)}`, metrics: { [name]: "reward" } })),
];

const css = (name) => getComputedStyle(document.documentElement).getPropertyValue(name).trim();
const faded = (hex, alpha) => hex + Math.round(alpha * 255).toString(16).padStart(2, "0");
// Plotly reads a little HTML in the names of traces.
const plain = (text) => text.replaceAll("&", "&amp;").replaceAll("<", "&lt;");

/** A centred moving mean, which does not lag. It never mixes two stages. */
function smoothed({ x, y, stages }) {
  const reach = Math.min(Math.floor(y.length / 12), 6);
  const stage = x.map((step) => stages.findLastIndex((first) => first <= step));
  return y.map((_, at) => {
    const start = Math.max(at - reach, stage.indexOf(stage[at]));
    const end = Math.min(at + reach, stage.lastIndexOf(stage[at]));
    return mean(y.slice(start, end + 1).filter(known));
  });
}

function seriesOf(chart) {
  if (chart.heldOut) {
    return runs.flatMap((run, index) => {
      const points = run.evaluations.filter((point) => known(point[chart.heldOut]));
      // A stage with other held-out data or rewards has a line of its own.
      return [...new Set(points.map((point) => point.comparison_key))].map((comparisonKey) => {
        const line = points.filter((point) => point.comparison_key === comparisonKey);
        return {
          name: comparing ? run.name : "held out", colour: index, x: line.map((point) => point.step),
          y: line.map((point) => point[chart.heldOut]),
          intervals: chart.heldOut === "reward" && line.map((point) => point.interval),
        };
      });
    });
  }
  const metrics = Object.entries(chart.metrics).slice(0, comparing ? 1 : undefined);
  return runs.flatMap((run, index) => metrics.map(([metric, label], place) => ({
    name: comparing ? run.name : label,
    colour: comparing ? index : (chart.colours ?? [0, 7])[place],
    x: run.curves.steps, y: run.curves.values[metric], stages: run.stages,
  }))).filter((series) => series.y);
}

function tracesOf(chart, series) {
  const { name, colour, x, y, intervals } = series;
  const color = css(colourName(colour));
  const smooth = byId("smooth").checked && !chart.heldOut;
  const sparse = chart.heldOut ? x.length <= 40 : y.filter(known).length < 4;
  const line = {
    x, y, name: plain(name), mode: sparse ? "lines+markers" : "lines", connectgaps: false,
    line: { color, width: 2 }, marker: { color, size: 6 },
    hovertemplate: chart.share ? "%{y:.1%}" : "%{y:.4~g}",
  };
  if (chart.stacked && !sparse) {
    const area = { stackgroup: "all", fillcolor: faded(color, 0.6), line: { color, width: 0 } };
    return [{ ...line, ...area, y: smooth ? smoothed(series) : y }];
  }
  if (intervals) {
    const [low, high] = [0, 1].map((end) => intervals.map((bounds, at) => bounds?.[end] ?? y[at]));
    const edge = { x, mode: "lines", line: { width: 0 }, hoverinfo: "skip" };
    const bars = {
      array: high.map((end, at) => end - y[at]), arrayminus: low.map((end, at) => y[at] - end),
      color, thickness: 1.2, width: 4, visible: sparse,
    };
    return [
      { ...edge, y: low },
      { ...edge, y: high, fill: "tonexty", fillcolor: faded(color, 0.14) },
      { ...line, error_y: bars, customdata: low.map((end, at) => [end, high[at]]),
        hovertemplate: "%{y:.3f} (%{customdata[0]:.3f} to %{customdata[1]:.3f})" },
    ];
  }
  if (!smooth) return [{ ...line, line: { color, width: 1.5 } }];
  return [
    { ...line, mode: "lines", line: { color: faded(color, 0.3), width: 1 } },
    { ...line, y: smoothed(series), hoverinfo: "skip", hovertemplate: "" },
  ];
}

function draw(chart) {
  const axis = { gridcolor: css("--line"), zeroline: false, automargin: true, ticklabelstandoff: 4 };
  const last = Math.max(...runs.map((run) => run.step));
  const stages = comparing ? [] : runs[0].stages.slice(1).filter((step) => step <= last);
  const layout = {
    margin: { l: 46, r: 8, t: 10, b: 24 }, showlegend: false, hovermode: "x unified",
    paper_bgcolor: css("--card"), plot_bgcolor: css("--card"), uirevision: "keeps the zoom",
    font: { family: getComputedStyle(document.body).fontFamily, size: 11, color: css("--quiet") },
    hoverlabel: { bgcolor: css("--card"), bordercolor: css("--line"), font: { color: css("--text") } },
    xaxis: { ...axis, showgrid: false, tickformat: ",d", spikethickness: 1, ...(last < 8 && { dtick: 1 }) },
    yaxis: {
      ...axis, fixedrange: true, nticks: 6, exponentformat: "e", rangemode: chart.floor ? "tozero" : "normal",
      ...(chart.share && { tickformat: ".0%", range: [-0.02, 1.02] }),
    },
    shapes: stages.map((step) => ({
      type: "line", x0: step - 0.5, x1: step - 0.5, yref: "paper", y0: 0, y1: 1,
      line: { color: css("--quiet"), width: 1, dash: "dot" },
    })),
  };
  const traces = seriesOf(chart).flatMap((series) => tracesOf(chart, series));
  Plotly.react(chart.plot, traces, layout, { displayModeBar: false, responsive: true, showTips: false });
}

/** Returns whether there is anything to draw. */
function addChart(chart) {
  const series = seriesOf(chart);
  if (!series.length && !chart.absent) return false;
  const named = !comparing && !chart.heldOut && series.length > 1;
  const keys = named ? series.map((line) => key(colourName(line.colour), line.name)) : chart.note;
  chart.plot = el("div.plot");
  byId("charts").append(el("div.card.chart",
    el("div.heading", el("h3", chart.title), series.length > 0 && el("div.legend", keys)),
    series.length ? chart.plot : el("p.quiet", chart.absent)));
  return series.length > 0;
}

function showCharts() {
  const blank = (chart) => seriesOf(chart).length === 0;
  const shown = [...CHARTS].sort((a, b) => blank(a) - blank(b)).filter(addChart);
  const redraw = () => shown.forEach(draw);
  redraw();
  byId("smooth").onchange = matchMedia("(prefers-color-scheme: dark)").onchange = redraw;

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
  byId("charts-note").append(
    "By step. Drag across a chart to zoom, and double-click to go back.",
    per > 1 ? ` A point pools up to ${per} steps.` : "",
    !comparing && runs[0].stages.length > 1 ? " A dotted line begins a stage." : "");
}
