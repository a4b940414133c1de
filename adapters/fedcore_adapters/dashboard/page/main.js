// What the reader chose, which lives in the page's address, and asking the server to show it.

const POLL_MS = 1000;
// A zero means that no round is chosen.
const UNCHOSEN = { run: "", first: 0, last: 0, round: 0, match: "", client: "", show: [] };
const MOODS = {
  running: "good",
  failed: "bad",
  unreadable: "bad",
  error: "bad",
  paused: "warn",
  interrupted: "warn",
  stopped: "warn",
  offline: "warn",
  "no run": "warn",
};
const NOTICES = {
  offline: "The server does not answer. Trying again.",
  waiting: "The run has not begun. This page follows it as soon as it does.",
  "no run":
    "This is not a run folder, and it holds none. Name a federation's run_dir, or the folder of a sweep.",
  interrupted: "The run's process ended before the run did. Start it again to go on.",
};
let view = UNCHOSEN;
let shown = { state: "connecting" };
let problem = null;
let version = "";
let timer = 0;
let asked = 0;

const moodOf = (state) => MOODS[state] ?? "plain";
const whole = (text) => Math.min(Math.max(Math.floor(text) || 0, 0), 1e15);
const encoded = (values) =>
  new URLSearchParams(
    Object.entries(values).flatMap(([key, value]) =>
      [value]
        .flat()
        .filter(Boolean)
        .map((each) => [key, each]),
    ),
  );
const addressOf = (values) => `#${encoded(values)}`;

function readAddress() {
  const given = new URLSearchParams(location.hash.slice(1));
  const read = (key, usual) =>
    usual === 0 ? whole(given.get(key)) : usual === "" ? (given.get(key) ?? "") : given.getAll(key);
  view = Object.fromEntries(Object.entries(UNCHOSEN).map(([key, usual]) => [key, read(key, usual)]));
  reload();
}

function choose(change) {
  view = { ...view, ...change };
  location.replace(addressOf(view));
  draw();
  reload();
}

const showAllRounds = () => choose({ first: 0, last: 0, round: 0 });
const step = (by) => chooseRound(Math.max((view.round || shown.last) + by, 1));

function chooseRound(wanted) {
  const round = Math.min(wanted, shown.newest);
  const outside = round && (round < view.first || round > (view.last || round));
  choose(outside ? { first: 0, last: 0, round } : { round });
}

// A range that reaches an end of the run stays open there, so that it follows a live run.
function showRounds(...ends) {
  const [first, last] = ends.sort((a, b) => a - b);
  const round = view.round >= first && view.round <= last ? view.round : 0;
  choose({
    first: first > 1 ? Math.min(first, shown.newest) : 0,
    last: last < shown.newest ? last : 0,
    round,
  });
}

function zoom(factor) {
  const [first, last] = [view.first || 1, view.last || shown.newest];
  const width = Math.max(Math.round((last - first) * factor), 2);
  const from = Math.round((view.round || (first + last) / 2) - width / 2);
  const start = Math.max(Math.min(from, shown.newest - width), 1);
  showRounds(start, start + width);
}

function controls({ first, last, newest }) {
  const field = (id, label, placeholder, act) =>
    h("input", {
      id,
      type: "number",
      min: 1,
      value: view[id] || "",
      placeholder,
      "aria-label": label,
      onchange: ({ target }) => act(whole(target.value)),
    });
  // A button that has nothing to do is not disabled, since it would lose the focus.
  const button = (id, text, label, useful, onclick) =>
    h("button", { id, onclick, "aria-label": label, "aria-disabled": String(!useful) }, text);
  const zoomed = view.first || view.last;
  return h(
    "nav.bar",
    { id: "controls" },
    h(
      "div",
      h("span.roomy", "Rounds"),
      field("first", "First round shown", first, (round) => showRounds(round, view.last || newest)),
      "to",
      field("last", "Last round shown", last, (round) => showRounds(view.first, round || newest)),
      button("out", "−", "Zoom out", zoomed, () => zoom(2)),
      button("in", "+", "Zoom in", last - first > 2, () => zoom(0.5)),
      button("unzoom", "Show all rounds", null, zoomed || view.round, showAllRounds),
    ),
    h("span.note.roomy", "Drag on a chart to zoom, and click to choose a round."),
    h(
      "div",
      "Round",
      button("earlier", "‹", "Earlier round", (view.round || last) > 1, () => step(-1)),
      field("round", "Go to round", last, chooseRound),
      button("later", "›", "Later round", (view.round || last) < newest, () => step(1)),
      button("latest", "Latest", null, view.round || view.last, () => choose({ round: 0, last: 0 })),
    ),
  );
}

function filter(id, label, remark) {
  const oninput = ({ target }) => choose({ [id]: target.value });
  return h(
    "div.bar",
    { key: id },
    note(remark),
    h("input", { id, type: "search", value: view[id], placeholder: label, "aria-label": label, oninput }),
  );
}

const metricFilter = ({ hidden }) =>
  (hidden || view.match) &&
  filter("match", "Filter metrics", hidden && `${plural(hidden, "more metric")} not shown`);

function header({ name, runs, groups, total, job, strategy, population, seed }, state) {
  const about = job
    ? [job, plural(population, "site")]
    : total
      ? [strategy, plural(population, "client"), `seed ${seed}`]
      : [];
  return h(
    "header",
    h("span.brand", "fedcore"),
    view.run && h("a", { id: "back", href: "#" }, runs > 1 ? `‹ All ${count(runs)} runs` : "‹ Back"),
    h("h1", { id: "name" }, name),
    h(`span.tag.${moodOf(state)}`, { id: "state", role: "status" }, state),
    h("span.note", { id: "about" }, groups ? plural(runs, "run") : about.join(" · ")),
  );
}

function draw() {
  const [state, focused] = [problem?.state ?? shown.state, document.activeElement];
  const notice = problem?.text ?? NOTICES[state];
  document.title = shown.name ? `${shown.name} · fedcore` : "fedcore";
  render(document.querySelector("main"), [
    header(shown, state),
    notice && h("p.notice", { id: "notice", role: "alert" }, notice),
    shown.groups ? comparisonPage(shown) : shown.total && runPage(shown),
  ]);
  if (focused !== document.activeElement) focused.focus({ preventScroll: true }); // Its row moved.
  drawTip();
}

// As many rounds as the timeline can show without scrolling sideways.
function columns() {
  const width = document.documentElement.clientWidth;
  return Math.max(Math.floor((width > 620 ? 0.7 * (width - 70) : width - 50) / 76), 1);
}

async function ask() {
  // The page's own address may hold the token, and fetch refuses an address with credentials.
  const folder = location.origin + location.pathname.replace(/\/?$/, "/");
  const response = await fetch(`${folder}summary?${encoded({ ...view, columns: columns(), version })}`);
  if (!response.ok) throw new Error(await response.text());
  return response.status === 204 ? null : response.json();
}

async function refresh() {
  clearTimeout(timer);
  const turn = ++asked;
  const answer = version && document.hidden ? null : await ask().catch((error) => error);
  if (turn !== asked) return; // The reader has chosen something else meanwhile.
  timer = setTimeout(refresh, answer?.state === "loading" ? 0 : POLL_MS);
  if (answer instanceof Error) {
    problem = answer instanceof TypeError ? { state: "offline" } : { state: "error", text: answer.message };
    version = "";
  } else if (answer) {
    [shown, problem, version] = [answer, null, answer.version];
  }
  if (answer) draw();
}

function reload() {
  version = "";
  refresh();
}

addEventListener("hashchange", () => encoded(view).toString() === location.hash.slice(1) || readAddress());
addEventListener("resize", reload);
readAddress();
draw();
