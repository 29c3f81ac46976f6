"use strict";
// Everything on the page is built by `el`, so a prompt or a completion is only ever text.

const { runs, written } = JSON.parse(document.getElementById("data").textContent);
const comparing = runs.length > 1;
const byId = (id) => document.getElementById(id);
const known = (value) => value !== null && value !== undefined;
const mean = (values) => (values.length ? values.reduce((a, b) => a + b) / values.length : null);

/** `el("p.quiet", child, ...)`. Children are nodes, text, lists of them, or false for none. */
function el(name, ...children) {
  const [tag, ...classes] = name.split(".");
  const node = document.createElement(tag);
  node.classList.add(...classes);
  node.append(...children.flat(Infinity).filter((child) => known(child) && child !== false));
  return node;
}

function styled(node, style) {
  Object.assign(node.style, style);
  return node;
}

const colourName = (index) => `--c${index % 8}`;
const key = (colour, text) =>
  el("span.key", styled(el("i"), { background: `var(${colour})` }), text);
const runKey = (run) => key(colourName(runs.indexOf(run)), run.name);

const table = (names, rows) =>
  el("div.scroll", el("table",
    el("tr", names.map((name) => el("th", name))),
    rows.map((row) => el("tr", row.map((cell) => el("td", cell))))));

const figure = (value, digits = 3) => (known(value) ? value.toFixed(digits) : "–");
const count = (value) => (known(value) ? Math.round(value).toLocaleString("en") : "–");

function duration(seconds) {
  if (seconds < 1) return `${Math.round(seconds * 1000)} ms`;
  if (seconds < 120) return `${seconds.toFixed(1)} s`;
  return seconds < 7200 ? `${(seconds / 60).toFixed(1)} min` : `${(seconds / 3600).toFixed(1)} h`;
}
