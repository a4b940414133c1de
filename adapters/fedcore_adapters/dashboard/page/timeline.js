// A lane for each client and a column for each round, as wide as the round was long.

const STATUSES = {
  accepted: "accepted",
  starting: "worker starting",
  straggled: "straggler",
  unused: "not used",
  rejected: "rejected",
  failed: "failed",
  untested: "test failed",
};

function timelineCard({ timeline, chosen }) {
  const { columns, rows } = timeline;
  const longest = Math.max(...columns.map((column) => column.seconds));
  const widths = columns.map((column) => `minmax(76px, ${(100 * column.seconds) / longest}fr)`);
  const seen = new Set(rows.flatMap((lane) => lane.turns.map((turn) => turn.status)));
  const keys = Object.keys(STATUSES).filter((status) => seen.has(status));
  const marked = (kind, column) => `${kind}${column.round === chosen ? ".chosen" : ""}`;
  const heading = (column) =>
    h(
      marked("button.heading", column),
      { key: column.round, onclick: () => chooseRound(column.round) },
      h("b", count(column.round)),
      note(column.completed ? seconds(column.seconds) : "unfinished"),
    );
  const lane = ({ client, turns }) =>
    h(
      "div.lane",
      { key: client },
      h("div.client", client),
      columns.map((column) => {
        const own = turns.filter((turn) => turn.round === column.round);
        const tip = () => own.length && [h("b", `${client}, round ${count(column.round)}`), own.map(story)];
        return h(
          marked("div.cell", column),
          { tip },
          own.map((turn) => bar(turn, column.seconds)),
        );
      }),
    );
  return h(
    "section.card",
    { id: "timeline" },
    h(
      "div.bar",
      h("h2", "Timeline ", note(partOf(timeline, "those in trouble, then the slowest"))),
      keys.map((status) => h(`span.key.${status}`, STATUSES[status])),
    ),
    h(
      "div.lanes",
      { style: { gridTemplateColumns: `var(--names) ${widths.join(" ")}` } },
      h("div.lane", h("div"), columns.map(heading)),
      rows.map(lane),
    ),
  );
}

const isTimed = (turn) => ["accepted", "starting", "straggled"].includes(turn.status);

function story(turn) {
  const details = isTimed(turn) ? `${seconds(turn.seconds)}, ${bytes(turn.bytes)}` : turn.reason;
  return h(`div.key.${turn.status}`, `${STATUSES[turn.status]}: ${details}`);
}

function bar(turn, length) {
  if (!isTimed(turn))
    return h(`div.trouble.${turn.status}`, { key: turn.status }, turn.status !== "untested" && turn.reason);
  const style = {
    left: `${(100 * turn.start) / length}%`,
    width: `${Math.min((100 * turn.seconds) / length, 100)}%`,
  };
  return h(`div.turn.${turn.status}`, { key: "turn", style });
}
