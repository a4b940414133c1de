// The page of several runs. A group is the runs that differ in their seed alone.

const COLOURS = 10;

function comparisonPage(all) {
  const groups = new Map(all.groups.map((group) => [group.key, group]));
  const styleOf = (key) => ({ ...groups.get(key), hue: `colour-${groups.get(key).colour}` });
  const frame = { ...all, marks: [], styleOf };
  const unread = all.runs - all.absent.length - all.groups.flatMap((group) => group.runs).length;
  const absent = all.absent.map(([name, state, why]) =>
    h("p", tag(moodOf(state), state), ` ${name} `, note(why)),
  );
  return [
    unread && h("p.notice", `${plural(unread, "more run")} not compared. Name fewer folders to see them.`),
    card("runs", "What differs", comparisonRemark(all), all.groups.length && groupsTable(all), absent),
    all.groups.length && [
      controls(all),
      metricFilter(all),
      h("section.charts.large", { id: "charts" }, chartCards(all.charts, frame)),
    ],
  ];
}

function comparisonRemark({ groups, differing }) {
  const unshown = differing.slice(groups[0]?.settings.length);
  return [
    groups.length && !differing.length && "No logged setting differs, except perhaps the seed.",
    groups.some((group) => group.runs.length > 1) &&
      "Figures and bands are the mean ± the standard deviation over seeds.",
    groups.length > COLOURS && `Up to ${COLOURS} rows are drawn at a time.`,
    unshown.length && `${plural(unshown.length, "more setting")} not shown.`,
  ]
    .filter(Boolean)
    .join(" ");
}

function groupsTable({ groups, differing, metrics, chosen }) {
  const drawn = groups.filter((group) => group.colour !== null).map((group) => group.key);
  const toggle = ({ key, colour, label, runs }) => {
    const checked = colour !== null;
    const onclick = (event) => {
      event.preventDefault(); // The answer ticks it.
      choose({ show: checked ? drawn.filter((each) => each !== key) : [...drawn.slice(1 - COLOURS), key] });
    };
    const disabled = checked && drawn.length === 1;
    const box = h(`input.colour-${colour}`, {
      type: "checkbox",
      checked,
      disabled,
      onclick,
      "aria-label": `Draw ${label}`,
    });
    const name = runs.length > 1 ? label : h("a", { href: addressOf({ run: key }) }, label);
    return h("div.name", box, h("div", name, " ", stateTags(runs)));
  };
  const figure = (values, runs) =>
    values
      ? [
          h("b", withSpread("number", ...values)),
          values[2] < runs.length && note(` (${values[2]} of ${runs.length})`),
        ]
      : "–";
  const row = (group) => [
    toggle(group),
    ...group.figures.map((values) => figure(values, group.runs)),
    ...[...group.settings, group.runs.map(seedLink), roundsDone(group.runs)].map((each) =>
      h("div.setting", each || "–"),
    ),
  ];
  const settings = differing.slice(0, groups[0].settings.length).map((key) => ` ${key}`);
  const figures = metrics.map((metric) =>
    chosen ? `#${metric}, round ${count(chosen)}` : `#Last ${metric}`,
  );
  const headings = ["Run", ...figures, ...settings, "Seeds", "Rounds"];
  return table(headings, groups, row, (group) => group.key);
}

function seedLink({ name, seed, state }) {
  return h(
    `a.tag.${moodOf(state)}`,
    { href: addressOf({ run: name }), tip: () => `${name}: ${state}` },
    seed,
  );
}

function roundsDone(runs) {
  const rounds = runs.map((run) => run.completed);
  return [...new Set([Math.min(...rounds), Math.max(...rounds)])].map(count).join("–");
}

function stateTags(runs) {
  const states = [...new Set(runs.map((run) => run.state))].filter((state) => state !== "completed");
  const warnings = runs.reduce((sum, run) => sum + run.warnings, 0);
  return [
    ...states.map((state) => tag(moodOf(state), state)),
    warnings && tag("warn", plural(warnings, "warning")),
  ];
}
