// A curve over rounds. A click picks a round for the timeline, and a drag zooms.

const ABOVE_TIMELINE = 4;
const MARGIN = { left: 50, right: 10, top: 8, bottom: 20 };

function ticks(low, high, wanted, least = 0) {
  const rough = (high - low) / wanted;
  const power = 10 ** Math.floor(Math.log10(rough));
  const step = Math.max(least, power * [1, 2, 5, 10, 20].find((each) => each * power >= rough));
  const first = Math.ceil(low / step);
  const length = Math.min(Math.floor(high / step + 1e-9) - first + 1, 12);
  return Array.from({ length }, (_, index) => (first + index) * step);
}

function extent(chart) {
  const points = Object.values(chart.lines).flat();
  const values = points.map(([, value]) => value).filter((value) => value !== null);
  if (chart.unit !== "number" || !values.length) values.push(0);
  const [low, high] = [Math.min(...values), Math.max(...values)];
  const room = (high - low) * 0.05 || Math.abs(high) * 0.1 || 1;
  return [low >= 0 ? Math.max(low - room, 0) : low - room, high + room];
}

function chartCard(chart) {
  const keys = Object.entries(chart.lines).map(([label, points]) => {
    const last = points.length ? UNITS[chart.unit](points.at(-1)[1]) : "–";
    return html("span", `key ${label}`, `${label} `, html("b", "", last));
  });
  const title = html("h2", "clipped", chart.title);
  const plot = svg("svg", { role: "img", "aria-label": `${chart.title} by round` });
  return html("div", "card", html("div", "bar", title, ...keys), plot);
}

function drawCharts(charts, frame) {
  const cards = charts.map(chartCard);
  byId("charts").replaceChildren(...cards.slice(0, ABOVE_TIMELINE));
  byId("more").replaceChildren(...cards.slice(ABOVE_TIMELINE));
  // All are measured before any is drawn, so that the page is laid out once.
  const boxes = cards.map((card) => card.lastChild.getBoundingClientRect());
  cards.forEach((card, index) => drawPlot(card.lastChild, boxes[index], charts[index], frame));
}

function drawPlot(plot, box, chart, frame) {
  const { left, top } = MARGIN;
  const [right, bottom] = [box.width - MARGIN.right, box.height - MARGIN.bottom];
  const [first, last] = [frame.first, Math.max(frame.last, frame.first + 1)];
  const [low, high] = extent(chart);
  const x = (round) => left + ((round - first) / (last - first)) * (right - left);
  const y = (value) => bottom - ((value - low) / (high - low)) * (bottom - top);
  const within = (round) => Math.max(first, Math.min(last, round));
  const band = (rect, from, to) => {
    const width = Math.max(x(within(to)) - x(within(from)), 1);
    return fill(rect, { x: x(within(from)), width, y: top, height: bottom - top }, []);
  };

  const [from, to] = frame.window;
  if (from <= last && to >= first) plot.append(band(svg("rect", { class: "window" }), from, to));
  for (const value of ticks(low, high, 6, chart.unit === "count" ? 1 : 0)) {
    plot.append(
      svg("line", { class: "rule", x1: left, x2: right, y1: y(value), y2: y(value) }),
      svg("text", { x: left - 6, y: y(value) + 4, "text-anchor": "end" }, UNITS[chart.unit](value)),
    );
  }
  for (const round of ticks(first, last, (right - left) / (last < 1000 ? 40 : 55), 1)) {
    const anchor = x(round) > right - 12 ? "end" : "middle";
    plot.append(svg("text", { x: x(round), y: bottom + 16, "text-anchor": anchor }, count(round)));
  }
  for (const [label, points] of Object.entries(chart.lines)) {
    plot.append(...curve(label, points, x, y));
  }

  const brush = plot.appendChild(svg("rect", { class: "brush" }));
  const roundAt = (event) => {
    const share = (event.clientX - plot.getBoundingClientRect().left - left) / (right - left);
    return within(Math.round(first + share * (last - first)));
  };
  const highlight = (ends) => (ends ? band(brush, ...ends) : brush.setAttribute("width", 0));
  respond(plot, chart, frame, roundAt, highlight);
}

// A value that is not finite breaks the line, and a point with no neighbour is drawn as a dot.
function curve(label, points, x, y) {
  const finite = (index) => (points[index]?.[1] ?? null) !== null;
  const dots = [];
  const steps = points.map(([round, value], index) => {
    if (value === null) return "";
    if (!finite(index - 1) && !finite(index + 1)) {
      dots.push(svg("circle", { class: `dot ${label}`, cx: x(round), cy: y(value), r: 2.5 }));
    }
    return `${finite(index - 1) ? "L" : "M"}${x(round).toFixed(1)} ${y(value).toFixed(1)}`;
  });
  return [svg("path", { class: `curve ${label}`, d: steps.join("") }), ...dots];
}

function respond(plot, chart, frame, roundAt, highlight) {
  let pressed = null;
  const ends = (event) => [roundAt(pressed ?? event), roundAt(event)].sort((a, b) => a - b);
  plot.onpointerdown = (event) => {
    pressed = event;
    plot.setPointerCapture(event.pointerId);
  };
  plot.onpointermove = (event) => {
    highlight(ends(event));
    showTip(event, readings(chart, roundAt(event)));
  };
  plot.onpointerup = (event) => {
    const [first, last] = ends(event);
    const dragged = pressed && Math.abs(event.clientX - pressed.clientX) > 5 && last > first;
    pressed = null;
    frame.choose(dragged ? { first, last, round: last } : { round: roundAt(event) });
  };
  plot.onpointerleave = () => {
    pressed = null;
    highlight(null);
    hideTip();
  };
}

function readings(chart, round) {
  const nearer = (a, b) => (Math.abs(b[0] - round) < Math.abs(a[0] - round) ? b : a);
  return Object.entries(chart.lines)
    .filter(([, points]) => points.length)
    .map(([label, points]) => [label, ...points.reduce(nearer)])
    .map(([label, at, value]) => `${label} ${UNITS[chart.unit](value)} in round ${count(at)}`)
    .join("\n");
}
