// The three columns and their links. The script before this one says, in `view`, what their items are.
// What comes from the model reaches the page only as text nodes.

const ROW_HEIGHT = 42;
const SPARE_ROWS = 6;
const INDENT = 14;
const MOST_LINKS = 400;

const byId = (id) => document.getElementById(id);
const data = JSON.parse(byId("data").textContent);
const search = byId("search");
let selection = null;

function element(tag, className, ...children) {
  const made = document.createElement(tag);
  made.className = className;
  for (const child of children) made.append(child);
  return made;
}

function button(className, onClick, ...children) {
  const made = element("button", className, ...children);
  made.addEventListener("click", onClick);
  return made;
}

const number = (count) => count.toLocaleString("en");
const stepCount = (kind) => data.steps.filter((step) => step.kind === kind).length;
const counted = (count, noun) => `${number(count)} ${noun}${count === 1 ? "" : "s"}`;

function tally(items) {
  const counts = new Map();
  for (const { name } of items) counts.set(name, (counts.get(name) ?? 0) + 1);
  return [...counts].sort((a, b) => b[1] - a[1]);
}

// ---- The columns

/** A list that makes elements only for the rows in view, so that its length costs nothing. */
class Column {
  constructor(id, describe, note) {
    Object.assign(this, { id, describe, note, items: data[id], related: new Set(), drawn: new Map() });
    this.list = byId(id).querySelector(".list");
    this.rows = byId(id).querySelector(".rows");
    for (const item of this.items) item.column = this;
    this.list.addEventListener("scroll", draw);
    this.list.addEventListener("keydown", (event) => this.onKey(event));
  }

  /** Keep the items that have every word, and those of the selection. */
  filter(words) {
    const matches = words.length ? this.items.filter((item) => hasWords(item, words)) : this.items;
    const kept = new Set([...matches, ...this.related]);
    this.shown = this.items.filter((item) => kept.has(item));
    this.places = new Map(this.shown.map((item, place) => [item, place]));
    this.rows.style.height = `${this.shown.length * ROW_HEIGHT}px`;
    this.rows.replaceChildren();
    this.drawn.clear();
    const found = words.length ? `${number(matches.length)} found` : this.note;
    const linked = selection && selection.column !== this ? `${number(this.related.size)} linked` : "";
    byId(this.id).querySelector("small").textContent = [linked, found].filter(Boolean).join(" · ");
    this.firstMatch = matches[0];
  }

  draw() {
    const first = Math.max(Math.floor(this.list.scrollTop / ROW_HEIGHT) - SPARE_ROWS, 0);
    const count = Math.ceil(this.list.clientHeight / ROW_HEIGHT) + 2 * SPARE_ROWS;
    const wanted = this.shown.slice(first, first + count);
    this.drawn = new Map(wanted.map((item) => [item, this.drawn.get(item) ?? this.row(item)]));
    this.rows.replaceChildren(...this.drawn.values());
  }

  row(item) {
    const { call, results, origin, strong } = this.describe(item);
    const span = (className, text) => element("span", className, element("bdi", "", text));
    const above = element("div", "", span("name", item.name), span("call", call), span("results", results));
    const below = element("div", "", span("types", item.types), span("origin", origin));
    const row = element("div", "row", above, below);
    row.classList.toggle("strong", strong);
    row.classList.toggle("left-out", Boolean(item.leftOut));
    row.classList.toggle("related", this.related.has(item));
    row.classList.toggle("selected", item === selection);
    row.setAttribute("role", "option");
    row.setAttribute("aria-selected", item === selection);
    row.style.top = `${this.places.get(item) * ROW_HEIGHT}px`;
    row.style.height = `${ROW_HEIGHT}px`;
    row.style.paddingLeft = `${12 + Math.min(item.depth ?? 0, 8) * INDENT}px`;
    row.addEventListener("click", () => select(item));
    return row;
  }

  /** How far the middle of an item's row is below the top of the list. */
  offsetOf(item) {
    return (this.places.get(item) + 0.5) * ROW_HEIGHT - this.list.scrollTop;
  }

  highlightsInView(item) {
    return this.related.has(item) && this.offsetOf(item) >= 0 && this.offsetOf(item) <= this.list.clientHeight;
  }

  scrollTo(item, offset) {
    const margin = ROW_HEIGHT / 2;
    this.list.scrollTop += this.offsetOf(item) - Math.min(Math.max(offset, margin), this.list.clientHeight - margin);
  }

  /** Bring the screenful that has the most related rows into view, as near to `offset` as it fits. */
  reveal(offset) {
    const related = this.shown.filter((item) => this.related.has(item));
    const everyRun = related.filter((item) => item.kind !== "setup");
    const items = everyRun.length ? everyRun : related;
    if (!items.length) return;
    const room = Math.max(this.list.clientHeight - ROW_HEIGHT, 0);
    const distance = (from, to) => (this.places.get(items[to]) - this.places.get(items[from])) * ROW_HEIGHT;
    let best = [0, 0];
    for (let first = 0, last = 0; last < items.length; last++) {
      while (distance(first, last) > room) first++;
      if (last - first > best[1] - best[0]) best = [first, last];
    }
    const height = distance(...best);
    this.scrollTo(items[best[0]], Math.min(offset - height / 2, room + ROW_HEIGHT / 2 - height));
  }

  onKey(event) {
    const down = { ArrowUp: -1, ArrowDown: 1 }[event.key];
    const across = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
    if (!down && !across) return;
    event.preventDefault();
    const neighbour = columns[columns.indexOf(this) + across];
    const place = selection?.column === this ? this.places.get(selection) + down : 0;
    const next = down ? this.shown[place] : neighbour && selection?.[neighbour.id][0];
    if (next) select(next);
  }
}

function hasWords(item, words) {
  const { name, results, operands, attributes, types, location, rules, summary, remarks } = item;
  item.text ??= [name, results, operands, attributes, types, location, rules, summary, remarks].join(" ").toLowerCase();
  return words.every((word) => (word.startsWith("op:") ? isNamed(item, word.slice(3)) : item.text.includes(word)));
}

const isNamed = (item, name) => item.name.toLowerCase() === name;

function describeSource(op) {
  return { call: op.operands || op.attributes, results: op.results, origin: op.location, strong: op.composite };
}

function drawLinks(svg, left, right, pairs) {
  const width = svg.clientWidth;
  const top = left.list.getBoundingClientRect().top - svg.getBoundingClientRect().top;
  const curves = pairs
    .filter(([from, to]) => left.highlightsInView(from) && right.highlightsInView(to))
    .slice(0, MOST_LINKS)
    .map(([from, to]) => [top + left.offsetOf(from), top + right.offsetOf(to)])
    .map(([start, end]) => `M0 ${start}C${width / 2} ${start} ${width / 2} ${end} ${width} ${end}`);
  svg.firstChild.setAttribute("d", curves.join(""));
}

function draw() {
  for (const column of columns) column.draw();
  const inView = [...primitives.drawn.keys()].filter((primitive) => primitives.related.has(primitive));
  const lowered = inView.flatMap((primitive) => primitive.sources.map((source) => [source, primitive]));
  const fused = inView.flatMap((primitive) => primitive.steps.map((step) => [primitive, step]));
  drawLinks(byId("lowering-links"), sources, primitives, lowered);
  drawLinks(byId("fusion-links"), primitives, steps, fused);
}

// ---- The panel below

const namesOf = (items) => tally(items).map(([name, count]) => (count > 1 ? `${name} ×${count}` : name)).join(", ");

function factsPane(item, facts) {
  const list = element("dl", "");
  for (const [label, text] of Object.entries(facts)) {
    if (text) list.append(element("dt", "", label), element("dd", "", text));
  }
  return element("div", `of-${item.column.id}`, element("h3", "", item.name), list);
}

function countsPane(column, heading) {
  const counts = tally(column.items);
  const bars = element("div", "counts");
  for (const [name, count] of counts) {
    const query = /\s/.test(name) ? name : `op:${name}`;
    const bar = button("count", () => find(query), element("span", "", name), element("b", "", number(count)));
    bar.style.setProperty("--share", `${(100 * count) / counts[0][1]}%`);
    bars.append(bar);
  }
  const title = `${heading}: ${counted(column.items.length, "op")} of ${counted(counts.length, "kind")}`;
  return element("div", `of-${column.id}`, element("h3", "", title), bars);
}

// ---- What the user does

/** Highlight an item and its relatives, or nothing for null. Its row stays where it is on the screen. */
function select(item) {
  const offset = item?.column.offsetOf(item);
  const words = search.value.toLowerCase().split(/\s+/).filter(Boolean);
  selection = item;
  const counts = () => [countsPane(sources, "Before lowering"), countsPane(primitives, "After lowering")];
  byId("details").replaceChildren(...(item ? view.panes(item) : counts()));
  for (const column of columns) {
    column.related = new Set(item?.[column.id]);
    column.filter(words);
  }
  if (item) {
    item.column.scrollTo(item, offset);
    item.column.list.focus();
    for (const column of columns) if (column !== item.column) column.reveal(item.column.offsetOf(item));
  }
  draw();
}

function find(query) {
  if (search.value !== query) search.value = query;
  for (const column of columns) column.list.scrollTop = 0;
  select(null);
}

function onKey(event) {
  if (event.key === "/" && event.target !== search) {
    event.preventDefault();
    search.select();
  } else if (event.key === "Enter" && event.target === search) {
    select(columns.find((column) => column.firstMatch)?.firstMatch ?? null);
  } else if (event.key === "Escape") {
    if (selection && event.target !== search) select(null);
    else if (search.value) find("");
  }
}

view.connect(data);
const sources = new Column("sources", describeSource, "");
const primitives = new Column("primitives", view.describePrimitive, "");
const steps = new Column("steps", view.describeStep, view.stepsNote());
const columns = [sources, primitives, steps];

document.title = `${data.title} · pirkit`;
byId("title").textContent = data.title;
byId("signature").textContent = byId("signature").title = `(${data.inputs.join(", ")}) → ${data.outputs.join(", ")}`;
for (const column of columns) {
  const count = column === steps ? stepCount(view.countedKind) : column.items.length;
  byId(column.id).querySelector("b").textContent = number(count);
}
search.addEventListener("input", () => find(search.value));
byId("show-counts").addEventListener("click", () => select(null));
document.addEventListener("keydown", onKey);
window.addEventListener("resize", draw);
select(null);
