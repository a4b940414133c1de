// A lane for each client and a column for each round, as wide as the round was long.

function drawTimeline({ columns, lanes, clients }) {
  const grid = byId("timeline");
  const longest = Math.max(...columns.map((column) => column.seconds));
  const widths = columns.map((column) => `minmax(72px, ${(100 * column.seconds) / longest}fr)`);
  grid.style.gridTemplateColumns = `max-content ${widths.join(" ")}`;
  const byName = (a, b) => a.client.localeCompare(b.client, "en", { numeric: true });
  grid.replaceChildren(
    html("div"),
    ...columns.map(heading),
    ...[...lanes].sort(byName).flatMap((lane, index) => [
      clipped(lane.client, "client"),
      ...columns.map((column) => cell(lane, column, index)),
    ]),
  );
  byId("lanes").textContent =
    clients > lanes.length ? `the ${lanes.length} slowest or in trouble, of ${count(clients)}` : "";
}

function heading({ round, seconds: length, completed }) {
  const note = html("span", "note", completed ? seconds(length) : "unfinished");
  return html("div", "heading clipped", html("b", "", count(round)), " ", note);
}

function cell(lane, column, index) {
  const turns = lane.turns.filter((turn) => turn.round === column.round);
  const bars = turns.map((turn) => bar(lane.client, turn, column.seconds));
  return html("div", index % 2 ? "cell" : "cell odd", ...bars);
}

function bar(client, turn, length) {
  const node = html("div", `turn ${turn.status}`);
  let story = turn.reason;
  if (turn.status === "rejected" || turn.status === "failed") {
    node.classList.add("clipped");
    node.append(turn.reason);
  } else {
    node.style.left = `${(100 * turn.start) / length}%`;
    node.style.width = `${Math.min((100 * turn.seconds) / length, 100)}%`;
    story = `${seconds(turn.seconds)}, ${bytes(turn.bytes)}`;
  }
  const text = `${client}, round ${count(turn.round)}: ${turn.status}\n${story}`;
  node.onpointermove = (event) => showTip(event, text);
  node.onpointerleave = hideTip;
  return node;
}
