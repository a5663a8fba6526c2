"use strict";
// The view of the CPU backend: source ops, primitives and fused kernels.

const STEP_KINDS = { kernel: "in each call", host: "on the host", setup: "once, on the weights" };

let shownText = "loops";

/** Give each item the lists `sources`, `primitives` and `steps` of the items that it highlights. */
function connect({ sources, primitives, steps }) {
  for (const source of sources) Object.assign(source, { sources: [source], primitives: [], steps: [] });
  for (const primitive of primitives) {
    Object.assign(primitive, { sources: [sources[primitive.source]], primitives: [primitive], steps: [] });
    primitive.sources[0].primitives.push(primitive);
  }
  for (const step of steps) {
    step.sources = step.sources.map((place) => sources[place]);
    step.primitives = step.primitives.map((place) => primitives[place]);
    step.steps = [step];
    for (const item of [...step.sources, ...step.primitives]) item.steps.push(step);
  }
  // No kernel is credited to a literal, but it should still lead to those that use it.
  for (const source of sources.filter((each) => !each.steps.length)) {
    source.steps = [...new Set(source.primitives.flatMap((primitive) => primitive.steps))];
  }
}

function describePrimitive(op) {
  return { call: op.operands || op.attributes, results: op.results, origin: op.rules, strong: false };
}

function describeStep(step) {
  const origin = step.kind === "kernel" ? counted(step.primitives.length, "primitive") : STEP_KINDS[step.kind];
  return { call: step.summary, results: "", origin, strong: step.kind === "kernel" };
}

function opPane(op) {
  const isSource = op.column === sources;
  const gone = "nothing of its own: it is unused, changes nothing, was folded, or equals an earlier op";
  const free = op.primitives.length ? "no kernel: it is only a view, a constant or a check, or was rewritten away" : "";
  return factsPane(op, {
    results: op.results && `${op.results} : ${op.types}`,
    operands: op.operands,
    attributes: op.attributes,
    from: op.location,
    "by rule": op.rules,
    "lowers to": isSource && (namesOf(op.primitives) || gone),
    "runs in": namesOf(op.steps) || free,
  });
}

function stepPane(step) {
  return factsPane(step, {
    runs: STEP_KINDS[step.kind],
    writes: step.types,
    "source ops": namesOf(step.sources),
    primitives: namesOf(step.primitives),
    from: [...new Set(step.sources.map((source) => source.location))].filter(Boolean).join(", "),
  });
}

function codePane(step) {
  const text = element("pre", "");
  const tabs = Object.entries({ loops: "Loop IR", code: "Generated source" }).map(([kind, label]) =>
    Object.assign(button("", () => show(kind), label), { value: kind }),
  );
  function show(kind) {
    shownText = kind;
    text.textContent = data.texts[step[kind]];
    for (const tab of tabs) tab.setAttribute("aria-pressed", tab.value === kind);
  }
  show(shownText);
  return element("div", "code of-steps", element("div", "", ...tabs, step.name), text);
}

const byPrimitiveCount = (a, b) => b.primitives.length - a.primitives.length;

function panes(item) {
  // Of an op's kernels, the one that computes the most: the others only prepare its operands.
  const [kernel] = item.steps.filter((step) => "code" in step).sort(byPrimitiveCount);
  return [item.column === steps ? stepPane(item) : opPane(item), ...(kernel ? [codePane(kernel)] : [])];
}

function stepsNote() {
  return Object.entries({ host: "on the host", setup: "for setup" })
    .filter(([kind]) => stepCount(kind))
    .map(([kind, where]) => `+ ${number(stepCount(kind))} ${where}`)
    .join(" ");
}

const view = { connect, describePrimitive, describeStep, panes, stepsNote, countedKind: "kernel" };
