"use strict";
// The view of a model that cannot become a program: its file's nodes, and the ops among them that pirkit lacks.

const REMEDY = "register a composite under its name, in a file that --rules gives";

/** Give each item the lists `sources`, `primitives` and `steps` of the items that it highlights. */
function connect({ sources, steps }) {
  for (const source of sources) Object.assign(source, { sources: [source], primitives: [], steps: [] });
  for (const step of steps) {
    const nodes = step.sources.map((place) => sources[place]);
    Object.assign(step, { sources: nodes, primitives: [], steps: [step], types: "", leftOut: true });
    for (const node of nodes) Object.assign(node, { steps: [step], leftOut: true, remarks: "unknown" });
  }
}

const describeStep = (step) => ({ call: "", results: "", origin: counted(step.sources.length, "node"), strong: false });

function panes(item) {
  const facts = {
    results: [item.results, item.types].filter(Boolean).join(" : "),
    operands: item.operands,
    attributes: item.attributes,
    from: item.sources.map((source) => source.location).join(", "),
    "to supply it": item.leftOut && REMEDY,
  };
  return [factsPane(item, facts)];
}

const view = { connect, describeStep, panes, stepsNote: () => "", countedKind: "unknown" };
