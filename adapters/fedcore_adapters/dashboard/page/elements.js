// The page is described anew for each answer, and `render` changes only what differs. Elements stay
// where they are, so focus, selections, scrolling and open tracebacks survive. Text from a run only
// ever becomes text nodes.

const SVG_TAGS = new Set(["svg", "g", "path", "line", "text"]);

// h("td.figure", { title: "..." }, "text", [more], condition && child); the attributes are optional.
function h(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const attributes = children[0]?.constructor === Object && !children[0].tag ? children.shift() : {};
  return { tag, attributes: { class: classes.join(" ") || null, ...attributes }, children };
}

function render(parent, children) {
  const keyed = children.flat(Infinity).flatMap((child, place) => {
    if (child?.tag) return [[`${child.tag} ${child.attributes.id ?? child.attributes.key ?? place}`, child]];
    return child && child !== true ? [[place, String(child)]] : [];
  });
  const old = new Map([...parent.childNodes].map((node) => [node.key, node]));
  const nodes = keyed.map(([key, child]) => {
    const node = old.get(key) ?? Object.assign(create(child), { key });
    old.delete(key);
    update(node, child);
    return node;
  });
  const kept = new Set(nodes);
  for (const node of [...parent.childNodes]) if (!kept.has(node)) node.remove();
  nodes.forEach((node, place) => {
    if (parent.childNodes[place] !== node) parent.insertBefore(node, parent.childNodes[place] ?? null);
  });
}

function create({ tag }) {
  if (!tag) return document.createTextNode("");
  return SVG_TAGS.has(tag)
    ? document.createElementNS("http://www.w3.org/2000/svg", tag)
    : document.createElement(tag);
}

function update(node, wanted) {
  if (!wanted.tag) return node.data === wanted || (node.data = wanted);
  const before = node.given ?? {};
  for (const name of Object.keys({ ...before, ...wanted.attributes })) {
    const value = wanted.attributes[name] ?? null;
    // A field that is being typed in is left alone, unless its value was chosen anew.
    if (name === "value" && node !== document.activeElement) node.value = value;
    if (value === (before[name] ?? null) || name === "key") continue;
    if (/^(on.*|tip|value|checked)$/.test(name)) node[name] = value;
    else if (name === "style") Object.assign(node.style, value);
    else if (value === null || value === false) node.removeAttribute(name);
    else node.setAttribute(name, value);
  }
  node.given = wanted.attributes;
  render(node, wanted.children);
}

const note = (...text) => h("span.note", ...text);
const tag = (hue, text) => h(`span.tag.${hue}`, text);
const card = (id, title, remark, ...body) =>
  h("section.card", { id }, h("h2", title, " ", note(remark)), ...body);

// A heading that begins with "#" stands over figures, which are set to the right.
function table(headings, rows, cellsOf, keyOf = () => null) {
  const line = (cell, key, cells) =>
    h(
      "tr",
      { key },
      cells.map((each, n) => h(cell + (headings[n]?.startsWith("#") ? ".figure" : ""), each)),
    );
  const head = line(
    "th",
    "head",
    headings.map((heading) => heading.replace(/^#/, "")),
  );
  const body = rows.map((row) => line("td", keyOf(row), cellsOf(row)));
  return h("div.scrolls", h("table", headings.length && h("thead", head), h("tbody", body)));
}

// What a list says when the server sent only part of it.
const partOf = ({ rows, of }, which) =>
  of > rows.length ? `${count(rows.length)} of ${count(of)}: ${which}` : "";
