// Asking the server for the summary of what the reader chose, and drawing it.

const POLL_MS = 1000;
// A zero means the run's own first or newest round.
const view = { first: 0, last: 0, round: 0, match: "" };
let shown = null;
let version = "";
let timer = 0;
let asked = 0;
let pressing = false;

function choose(change) {
  Object.assign(view, change);
  version = "";
  refresh();
}

async function ask() {
  // The page's own address may hold the token, and fetch refuses an address with credentials.
  const folder = location.origin + location.pathname.replace(/\/?$/, "/");
  const response = await fetch(`${folder}summary?${new URLSearchParams({ ...view, version })}`);
  if (!response.ok) throw new Error(await response.text());
  return response.status === 204 ? null : response.json();
}

async function refresh() {
  clearTimeout(timer);
  const turn = ++asked;
  const idle = version && (document.hidden || pressing);
  const answer = idle ? null : await ask().catch((error) => error);
  if (turn !== asked) return; // The reader has chosen something else meanwhile.
  timer = setTimeout(refresh, answer?.state === "loading" ? 0 : POLL_MS);
  if (answer instanceof Error) {
    version = "";
    const gone = answer instanceof TypeError;
    drawState("offline", gone ? "The server does not answer. Trying again." : answer.message);
  } else if (answer && !pressing) {
    [shown, version] = [answer, answer.version];
    drawState(shown.state, shown.error ?? undefined);
    draw();
  }
}

function draw() {
  byId("run").hidden = !shown?.timeline;
  if (byId("run").hidden) return;
  hideTip();
  drawPanels(shown);
  drawTimeline(shown.timeline);
  const rounds = shown.timeline.columns.map((column) => column.round);
  const [from, to] = [rounds[0] ?? 0, rounds.at(-1) ?? 0];
  const [first, last] = [view.first || 1, view.last || Math.max(shown.completed, 1)];
  drawCharts(shown.charts, { first, last, window: [from, to], choose });

  byId("range").textContent =
    `Rounds ${count(first)} to ${count(last)}. Drag on a chart to zoom; click to move the timeline.`;
  byId("unzoom").hidden = !view.last;
  byId("filter").hidden = !shown.hidden && !view.match;
  byId("hidden").textContent = shown.hidden ? `${plural(shown.hidden, "more metric")} not shown` : "";
  byId("earlier").disabled = from <= 1;
  byId("later").disabled = byId("latest").disabled = !view.round;
  byId("earlier").onclick = () => choose({ round: from - 1 });
  const next = to + rounds.length;
  byId("later").onclick = () => choose({ round: next < shown.completed ? next : 0 });
}

byId("unzoom").onclick = () => choose({ first: 0, last: 0 });
byId("latest").onclick = () => choose({ round: 0 });
byId("match").oninput = ({ target }) => choose({ match: target.value });
byId("round").onchange = ({ target }) =>
  choose({ round: Math.min(Math.max(Math.floor(target.value), 0), 1e15) });
// Drawing replaces the charts, which would end a drag on one.
addEventListener("pointerdown", ({ target }) => (pressing = target instanceof SVGElement));
for (const type of ["pointerup", "pointercancel"]) addEventListener(type, () => (pressing = false));
addEventListener("resize", draw);
refresh();
