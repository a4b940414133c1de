// Building elements and writing figures. Text from a run only ever becomes text nodes.

const byId = (id) => document.getElementById(id);

function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}

const html = (tag, classes, ...children) =>
  fill(document.createElement(tag), classes ? { class: classes } : {}, children);

const svg = (tag, attributes, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

const clipped = (text, classes = "") =>
  fill(html("div", `clipped ${classes}`), { title: text }, [text]);

function showTip(event, text) {
  const tip = byId("tip");
  tip.textContent = text;
  tip.hidden = false;
  tip.style.left = "0";
  tip.style.left = `${Math.min(event.clientX + 14, innerWidth - tip.offsetWidth - 24)}px`;
  tip.style.top = `${Math.min(event.clientY + 14, innerHeight - tip.offsetHeight - 8)}px`;
}

function hideTip() {
  byId("tip").hidden = true;
}

const count = (value) => value.toLocaleString("en-US");
const rounded = (value, digits) => String(Number(value.toPrecision(digits)));

// JSON has no NaN or infinity, so the server sends them as null.
function number(value) {
  if (value === null) return "not finite";
  const size = Math.abs(value);
  if (size === 0 || (size >= 1e-3 && size < 1e6)) return rounded(value, size < 1e4 ? 4 : 6);
  return value.toExponential(2).replace(/\.?0+e/, "e");
}

function bytes(value) {
  const power = Math.max(0, Math.min(4, Math.floor(Math.log10(value / 0.9995) / 3)));
  return `${rounded(value / 1000 ** power, 3)} ${["B", "kB", "MB", "GB", "TB"][power]}`;
}

function seconds(value) {
  if (value > 0 && value < 1) return `${rounded(value * 1000, 3)} ms`;
  if (value < 120) return `${rounded(value, 3)} s`;
  return value < 7200 ? `${rounded(value / 60, 3)} min` : `${rounded(value / 3600, 3)} h`;
}

const UNITS = { number, count, bytes, seconds };
