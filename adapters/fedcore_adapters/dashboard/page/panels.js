// The header, the totals and the tables.

const MOODS = { running: "good", failed: "bad", interrupted: "warn", stopped: "warn", offline: "warn" };
const NOTICES = {
  waiting: "The run has not begun. This page follows it as soon as it does.",
  interrupted: "The run's process ended before the run did. Start it again to go on.",
};

function drawState(state, notice = NOTICES[state]) {
  byId("state").textContent = state;
  byId("state").className = MOODS[state] ?? "";
  byId("notice").textContent = notice ?? "";
  byId("notice").hidden = !notice;
}

const plural = (amount, noun) => `${count(amount)} ${noun}${amount === 1 ? "" : "s"}`;

function drawPanels(run) {
  document.title = `${run.name} · fedcore`;
  byId("name").textContent = run.name;
  const resumed = run.starts > 1 ? [`resumed ${plural(run.starts - 1, "time")}`] : [];
  byId("about").textContent = [plural(run.population, "client"), `seed ${run.seed}`, ...resumed].join(" · ");
  byId("tiles").replaceChildren(...tiles(run));
  byId("seen").textContent = run.seen > run.clients.length ? `most trouble first, of ${count(run.seen)}` : "";
  byId("kept").textContent = run.kept > run.checkpoints.length ? `newest of ${count(run.kept)}` : "";
  byId("warned").hidden = !run.warnings.length;
  drawTable("warnings", ["Round", "", "Cause and fix"], run.warnings, warningRow);
  drawTable("incidents", ["Round", "", "Who", "Reason"], run.incidents, incidentRow);
  const columns = ["Client", "Accepted", "Slow", "Rejected", "Failed", "Mean time", "Sent"];
  drawTable("clients", columns, run.clients, clientRow);
  drawTable("checkpoints", ["Round", "Size"], run.checkpoints, checkpointRow);
  drawTable("settings", [], Object.entries(run.settings), (entry) => entry);
}

function tiles({ completed, rounds, elapsed, total, headline, privacy }) {
  const tile = (label, value, note) =>
    html("div", "card", clipped(label, "note"), html("b", "", value), clipped(note, "note"));
  const each = (sum, parts) => (parts ? sum / parts : 0);
  const epsilon = privacy?.epsilon === null ? "∞" : privacy && number(privacy.epsilon);
  return [
    tile("Rounds", `${count(completed)} / ${rounds === null ? "∞" : count(rounds)}`, `in ${seconds(elapsed)}`),
    headline && tile(headline.name, number(headline.value), `in round ${count(headline.round)}`),
    tile("Updates accepted", count(total.accepted), `${count(total.straggled)} from stragglers`),
    tile(
      "Updates left out",
      count(total.rejected + total.failed),
      `${count(total.rejected)} rejected, ${count(total.failed)} failed`,
    ),
    tile("Uploaded", bytes(total.bytes), `${bytes(each(total.bytes, total.accepted))} an update`),
    privacy && tile("Privacy spent", `ε = ${epsilon}`, `at δ = ${number(privacy.delta)}`),
  ].filter(Boolean);
}

const tableContents = new Map();

// A table is left alone while its rows are the same, which keeps a selection or an open traceback.
function drawTable(id, headings, items, cellsOf) {
  const contents = JSON.stringify(items);
  if (tableContents.get(id) === contents) return;
  tableContents.set(id, contents);
  const row = (tag, cells) => html("tr", "", ...cells.map((each) => html(tag, "", each)));
  const rows = items.map((item) => row("td", cellsOf(item)));
  const table = html("table", "", row("th", headings), ...rows);
  byId(id).replaceChildren(rows.length ? table : html("p", "note", "None so far."));
}

function warningRow({ round, code, message }) {
  return [count(round), html("span", "tag warn", code), message];
}

function incidentRow({ round, kind, who, reason, detail }) {
  const why = detail ? html("details", "", html("summary", "", reason), html("pre", "", detail)) : reason;
  return [count(round), html("span", `tag ${kind}`, kind), clipped(who), why];
}

function clientRow(client) {
  const marked = (kind) => (client[kind] ? html("span", `count ${kind}`, count(client[kind])) : "–");
  return [
    clipped(client.name),
    count(client.accepted),
    ...["straggled", "rejected", "failed"].map(marked),
    client.accepted ? seconds(client.seconds / client.accepted) : "–",
    bytes(client.bytes),
  ];
}

function checkpointRow({ round, bytes: size, path }) {
  return [fill(html("span"), { title: path ?? "in memory" }, [count(round)]), bytes(size)];
}
