// Numbers as text.

const count = (value) => value.toLocaleString("en-US");
const plural = (amount, noun) => `${count(amount)} ${noun}${amount === 1 ? "" : "s"}`;
const rounded = (value, digits) => String(Number(value.toPrecision(digits)));
const roundsText = (first, last) =>
  first === last ? `round ${count(first)}` : `rounds ${count(first)} to ${count(last)}`;

// JSON has no NaN or infinity, so the server sends them as null.
function number(value, digits = 4) {
  if (value === null) return "not finite";
  const size = Math.abs(value);
  if (size === 0 || (size >= 1e-3 && size < 1e6)) return rounded(value, size < 1e4 ? digits : 6);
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

function withSpread(unit, mean, deviation, runs) {
  return UNITS[unit](mean) + (runs > 1 && mean !== null ? ` ± ${UNITS[unit](deviation, 2)}` : "");
}
