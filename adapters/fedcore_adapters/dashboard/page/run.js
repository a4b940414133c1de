// The page of one run.

const ABOVE_TIMELINE = 4;

function runPage(run) {
  const frame = {
    ...run,
    keys: true,
    marks: run.commands.rows.map(([round]) => round),
    styleOf: (line) => ({ label: line, hue: ["train", "val"].includes(line) ? line : "test" }),
  };
  const charts = chartCards(run.charts, frame);
  const crowded =
    view.client || run.timeline.of > run.timeline.rows.length || run.clients.of > run.clients.rows.length;
  return [
    run.error && h("div.notice.bad", { id: "error", role: "alert" }, explanation(run.error)),
    h("section", { id: "tiles", "aria-label": "Totals" }, tiles(run)),
    run.study && studyCard(run.study),
    run.warnings.of && warningsCard(run.warnings),
    controls(run),
    h("section.charts", { id: "charts" }, charts.slice(0, ABOVE_TIMELINE)),
    crowded && filter("client", "Filter clients", `${plural(run.clients.of, "client")} seen`),
    timelineCard(run),
    incidentsCard(run),
    h("div.cards", { id: "people" }, clientsCard(run.clients), run.results.of && resultsCard(run.results)),
    h(
      "div.cards",
      { id: "history" },
      run.commands.of && commandsCard(run.commands),
      !run.job && checkpointsCard(run),
    ),
    metricFilter(run),
    h("section.charts", { id: "more" }, charts.slice(ABOVE_TIMELINE)),
    h(
      "details.card",
      { id: "settings" },
      h("summary", "Settings and platform"),
      table([], run.settings, settingRow),
    ),
  ];
}

const settingRow = ([key, value]) => [key.replace("@", ", on "), String(value)];

function tiles({
  completed,
  rounds,
  elapsed,
  total,
  headline,
  privacy,
  best,
  model,
  rate,
  job,
  checkpoints,
}) {
  const tile = (label, value, remark, tip) =>
    h("div.card", { key: label, tip }, note(label), h("b", value), note(remark));
  const lost = ["failed", "rejected", "unused"].filter((status) => total[status]);
  const troubles = lost.map((status) => `${count(total[status])} ${STATUSES[status]}`).join(", ");
  const rates = [
    rate.given !== null && rate.given !== rate.now && `at first ${number(rate.given)}`,
    rate.now === null && "not in the log",
    rate.server !== null && `server ${number(rate.server)}`,
  ];
  return [
    tile(
      job ? "Questions" : "Rounds",
      count(completed) + (rounds === null ? "" : ` / ${count(rounds)}`),
      `in ${seconds(elapsed)}`,
    ),
    headline && tile(headline.name, number(headline.value), `in round ${count(headline.round)}`),
    !job && [
      best && tile("Best checkpoint", `Round ${count(best.round)}`, `${best.metric} ${number(best.value)}`),
      !best && tile("Best checkpoint", "–", checkpoints.of ? "none has a test" : "none is kept"),
      model.name &&
        tile("Model", model.name.split("(")[0], `${model.parameters} parameters`, () => model.layers),
      !model.name && tile("Model", model.parameters, "parameters", () => model.layers),
      tile("Learning rate", rate.now === null ? "–" : number(rate.now), rates.filter(Boolean).join("; ")),
    ],
    tile("Updates accepted", count(total.accepted), `${bytes(total.bytes)} uploaded`),
    tile("Updates left out", count(lost.reduce((sum, status) => sum + total[status], 0)), troubles),
    privacy &&
      tile(
        "Privacy spent",
        `ε = ${privacy.epsilon === null ? "∞" : number(privacy.epsilon)}`,
        `at δ = ${number(privacy.delta)}`,
      ),
  ];
}

function studyCard({ title, cells: [head = [], ...rows], notes }) {
  const headings = head.map((heading, place) => (place ? `#${heading}` : ` ${heading}`));
  return card(
    "study",
    title,
    "",
    table(headings, rows, (row) => row),
    notes.map((each) => h("p.note", each)),
  );
}

function warningsCard(warnings) {
  const row = ([round, code, message]) =>
    h("div.entry", h("div", tag("warn", code), note(`round ${count(round)}`)), message);
  return card(
    "warnings",
    "Warnings",
    partOf(warnings, "the first") || count(warnings.of),
    h("div.scrolls", warnings.rows.map(row)),
  );
}

function explanation({ cause, detail }) {
  return detail ? h("details", h("summary", cause), h("pre", detail)) : h("div.cause", cause);
}

function incidentsCard({ incidents, chosen, first, last }) {
  const scope = chosen
    ? roundsText(chosen, chosen)
    : view.first || view.last
      ? roundsText(first, last)
      : "all rounds";
  const link = (round) => h("button.link", { onclick: () => chooseRound(round) }, count(round));
  const row = (group) => {
    const when =
      group.first === group.last
        ? ["round ", link(group.first)]
        : ["rounds ", link(group.first), " to ", link(group.last)];
    const kind = tag(group.kind, STATUSES[group.kind] ?? group.kind);
    const facts = h(
      "div",
      kind,
      h("b.who", group.who),
      note(group.count > 1 && `${count(group.count)} times in `, when),
    );
    return h("div.incident", { key: group.key }, facts, explanation(group));
  };
  const remark = [`in ${scope}`, partOf(incidents, "choose a round for others")].filter(Boolean).join(", ");
  return card(
    "incidents",
    "Incidents",
    remark,
    incidents.of ? incidents.rows.map(row) : h("p.note", "None."),
  );
}

function clientsCard(clients) {
  const kinds = {
    failed: "Failed",
    rejected: "Rejected",
    untested: "Tests failed",
    unused: "Not used",
    straggled: "Slow",
  };
  const seen = Object.keys(kinds).filter((kind) => clients.rows.some((client) => client[kind]));
  const row = (client) => [
    client.name,
    count(client.accepted),
    ...seen.map((kind) => (client[kind] ? h(`b.count.${kind}`, count(client[kind])) : "–")),
    client.accepted > client.starting ? seconds(client.seconds / (client.accepted - client.starting)) : "–",
    bytes(client.bytes),
  ];
  const headings = ["Client", "#Accepted", ...seen.map((kind) => `#${kinds[kind]}`), "#Mean time", "#Sent"];
  return card(
    "clients",
    "Clients",
    partOf(clients, "most trouble first"),
    table(headings, clients.rows, row),
  );
}

function resultsCard(results) {
  const row = ({ client, round, examples, values }) => [
    client,
    ...results.columns.map((column) => (column in values ? number(values[column]) : "–")),
    count(examples),
    count(round),
  ];
  const headings = ["Client", ...[...results.columns, "Examples", "Round"].map((column) => `#${column}`)];
  return card(
    "results",
    "Each client's results",
    partOf(results, "the worst"),
    table(headings, results.rows, row),
  );
}

function commandsCard(commands) {
  const row = ([round, text]) => [count(round), text];
  return card(
    "commands",
    "Commands",
    partOf(commands, "the newest"),
    table(["From round", "The host"], commands.rows, row),
  );
}

function checkpointsCard({ checkpoints, best }) {
  const row = ({ round, bytes: size, path }) => [
    [count(round), " ", round === best?.round && tag("good", "best")],
    path ?? "in memory",
    bytes(size),
  ];
  const body = checkpoints.of
    ? table(["Round", "File", "#Size"], checkpoints.rows, row)
    : h("p.note", "None.");
  return card("checkpoints", "Checkpoints", partOf(checkpoints, "the newest and the best"), body);
}
