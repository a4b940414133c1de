// Curves over rounds. A point is [round, value], or [round, mean, deviation, runs] in a comparison.
// All places are percentages of the plot, so nothing is measured and any width fits.
//
// A `frame` has the rounds shown (first, last), the `chosen` one, the rounds in `marks` that get a
// dashed line, and `styleOf(line)`, which gives a line's label, its hue and where it branches.

const KEYS = "Arrow keys choose a round, plus and minus zoom, and 0 shows all rounds.";
let dragFrom = null;

function ticks(low, high, wanted, least = 0) {
  const rough = (high - low) / wanted;
  const power = 10 ** Math.floor(Math.log10(rough));
  const step = Math.max(least, power * [1, 2, 5, 10, 20].find((each) => each * power >= rough));
  const first = Math.ceil(low / step);
  const length = Math.min(Math.floor(high / step + 1e-9) - first + 1, 12);
  return Array.from({ length }, (_, index) => (first + index) * step);
}

function extent({ lines, unit }) {
  const points = Object.values(lines)
    .flat()
    .filter(([, value]) => value !== null);
  const values = points.flatMap(([, value, spread = 0]) => [value - spread, value + spread]);
  if (unit !== "number" || !values.length) values.push(0);
  const [low, high] = [Math.min(...values), Math.max(...values)];
  const room = (high - low) * 0.05 || Math.abs(high) * 0.1 || 1;
  return [points.every(([, value]) => value >= 0) ? Math.max(low - room, 0) : low - room, high + room];
}

// An empty chart stays only in a zoom, where leaving it out would move the others.
function chartCards(charts, frame) {
  const drawn = charts.filter((chart) => view.first || view.last || Object.values(chart.lines).flat().length);
  return drawn.map((chart) => chartCard(chart, frame));
}

function chartCard(chart, frame) {
  const keys = Object.entries(chart.lines).map(([line, points]) => {
    const { label, hue } = frame.styleOf(line);
    return h(
      `span.key.${hue}`,
      `${label} `,
      h("b", points.length ? UNITS[chart.unit](points.at(-1)[1]) : "–"),
    );
  });
  return h(
    "div.card",
    { key: chart.title },
    h("div.bar", h("h2", chart.title), frame.keys && keys),
    plot(chart, frame),
  );
}

function plot(chart, frame) {
  const [first, last] = [frame.first, Math.max(frame.last, frame.first + 1)];
  const [low, high] = extent(chart);
  const x = (round) => (100 * (round - first)) / (last - first);
  const y = (value) => Math.min((100 * (high - value)) / (high - low), 100);
  const roundAt = (share) =>
    Math.max(first, Math.min(frame.last, Math.round(first + share * (last - first))));
  const upright = (kind, round) =>
    round >= first &&
    round <= last &&
    h(`line.${kind}`, { x1: `${x(round)}%`, x2: `${x(round)}%`, y2: "100%" });
  const rules = ticks(low, high, 6, chart.unit === "count" ? 1 : 0).map((value) => [
    h("line.rule", { x2: "100%", y1: `${y(value)}%`, y2: `${y(value)}%` }),
    h("text.value", { x: -6, y: `${y(value)}%`, dy: 4 }, UNITS[chart.unit](value)),
  ]);
  const rounds = ticks(first, last, last < 1000 ? 7 : 4, 1).map((round) =>
    h(
      x(round) > 95 && last >= 1000 ? "text.value" : "text",
      { x: `${x(round)}%`, y: "100%", dy: 15 },
      count(round),
    ),
  );
  const curves = Object.entries(chart.lines).map(([line, points]) =>
    curve(points, frame.styleOf(line), x, y),
  );
  const attributes = { tabindex: 0, role: "application", "aria-label": `${chart.title} by round. ${KEYS}` };
  return h(
    "div.plot",
    { ...attributes, tip: (share) => readings(chart, frame, roundAt(share)), ...gestures(frame, roundAt, x) },
    h(
      "svg",
      h(
        "g",
        rules,
        rounds,
        frame.marks.map((round) => upright("mark", round)),
      ),
      h("svg", { viewBox: "0 0 100 100", preserveAspectRatio: "none" }, curves),
      frame.chosen && upright("chosen", frame.chosen),
    ),
    h("div.brush", { key: "brush" }),
  );
}

// A value that is not finite breaks the line, and a point with no neighbour is drawn as a dot.
function curve(points, { hue, branch }, x, y) {
  const pieces = [[]];
  for (const point of points) point[1] === null ? pieces.push([]) : pieces.at(-1).push(point);
  const path = (piece, side = 0) =>
    piece
      .map(([round, value, spread = 0]) => `${x(round).toFixed(2)} ${y(value + side * spread).toFixed(2)}`)
      .join("L");
  const lines = pieces.filter((piece) => piece.length > 1);
  const bands = lines.filter((piece) => piece.some(([, , spread]) => spread));
  const dots = [
    ...pieces.filter((piece) => piece.length === 1),
    pieces[0].slice(0, 1).filter(([round]) => round <= (branch ?? -1)),
  ];
  return h(
    `g.${hue}`,
    h("path.band", {
      d: bands.map((piece) => `M${path(piece, 1)}L${path([...piece].reverse(), -1)}Z`).join(""),
    }),
    h("path.curve", { d: lines.map((piece) => `M${path(piece)}`).join("") }),
    h("path.dots", {
      d: dots
        .flat()
        .map((point) => `M${path([point])}h0`)
        .join(""),
    }),
  );
}

// A click or a tap chooses a round, and a drag zooms. The keys do the same.
function gestures(frame, roundAt, x) {
  const roundOf = (event, at = event.clientX) => roundAt(across(event.currentTarget, at));
  const ends = (event) => [roundOf(event, dragFrom ?? event.clientX), roundOf(event)].sort((a, b) => a - b);
  return {
    onpointerdown(event) {
      dragFrom = event.clientX;
      event.currentTarget.setPointerCapture(event.pointerId);
    },
    onpointermove(event) {
      const [from, to] = ends(event).map(x);
      Object.assign(event.currentTarget.lastChild.style, { left: `${from}%`, width: `${to - from}%` });
    },
    onpointerup(event) {
      const [first, last] = ends(event);
      if (Math.abs(event.clientX - (dragFrom ?? event.clientX)) > 8 && last > first) showRounds(first, last);
      else if (dragFrom !== null) chooseRound(roundOf(event));
    },
    onlostpointercapture({ currentTarget }) {
      dragFrom = null;
      currentTarget.lastChild.style.width = 0;
    },
    onkeydown(event) {
      const actions = {
        ArrowLeft: () => step(-1),
        ArrowRight: () => step(1),
        "-": () => zoom(2),
        0: showAllRounds,
      };
      actions["+"] = actions["="] = () => zoom(0.5);
      if (!actions[event.key] || event.ctrlKey || event.metaKey || event.altKey) return;
      event.preventDefault();
      actions[event.key]();
      showTip(tipOfChosenRound.bind(null, event.currentTarget));
    },
  };
}

function tipOfChosenRound(node) {
  const { left, top, width } = node.getBoundingClientRect();
  const share = ((view.round || shown.last) - shown.first) / Math.max(shown.last - shown.first, 1);
  return node === document.activeElement && { x: left + share * width, y: top + 30, text: node.tip(share) };
}

function readings(chart, frame, round) {
  const nearer = (a, b) => (Math.abs(b[0] - round) < Math.abs(a[0] - round) ? b : a);
  const lines = Object.entries(chart.lines)
    .filter(([, points]) => points.length)
    .map(([line, points]) => {
      const [at, value, spread, runs] = points.reduce(nearer);
      const { label, hue } = frame.styleOf(line);
      const remarks = [runs > 1 && plural(runs, "seed"), at !== round && `round ${count(at)}`].filter(
        Boolean,
      );
      const figure = h("b", withSpread(chart.unit, value, spread, runs));
      return h(`div.key.${hue}`, `${label} `, figure, remarks.length && ` (${remarks.join(", ")})`);
    });
  return [h("b", `Round ${count(round)}`), lines];
}
