"use strict";
// The view of a target: source ops, the nodes that are written for them, and the partitions that hold those.

const PLACES = { partition: "on the target", host: "on the host" };

/** Give each item the lists `sources`, `primitives` and `steps`. Those of one origin share theirs. */
function connect({ sources, primitives, steps, origins }) {
  const groups = origins.map((remarks) => ({ remarks: remarks.join("\n"), sources: [], primitives: [], steps: [] }));
  const groupOf = (item) => groups[item.origin] ?? { sources: [], primitives: [], steps: [] };
  for (const step of steps) Object.assign(step, { primitives: [], steps: [step] });
  for (const node of primitives) {
    const step = steps[node.step];
    const { sources, remarks, primitives } = groupOf(node);
    Object.assign(node, { sources, remarks, primitives: [node], steps: [step], leftOut: step.kind === "host" });
    primitives.push(node);
    step.primitives.push(node);
  }
  for (const step of steps) {
    const own = [...new Set([step, ...step.primitives].map(groupOf))];
    for (const group of own) group.steps.push(step);
    Object.assign(step, { groups: own, leftOut: step.kind === "host" });
  }
  for (const source of sources) {
    const { sources, primitives, steps, remarks } = groupOf(source);
    const leftOut = steps.some((step) => step.remarks);
    Object.assign(source, { sources: [source], primitives, steps, remarks, leftOut });
    sources.push(source);
  }
  for (const step of steps) step.sources = step.groups.flatMap((group) => group.sources);
}

function describePrimitive(node) {
  const [step] = node.steps;
  const origin = node.leftOut ? PLACES.host : step.name;
  return { call: node.operands || node.attributes, results: node.results, origin, strong: !node.leftOut };
}

function describeStep(step) {
  const origin = `${counted(step.primitives.length, "node")} ${PLACES[step.kind]}`;
  const call = step.remarks || step.summary || namesOf(step.primitives);
  return { call, results: "", origin, strong: !step.leftOut };
}

function opPane(op) {
  const gone = "no node of its own: it is unused, changes nothing, was folded, or is part of another node";
  return factsPane(op, {
    remarks: op.remarks,
    node: op.label,
    results: op.results && [op.results, op.types].filter(Boolean).join(" : "),
    operands: op.operands,
    attributes: op.attributes,
    from: op.location,
    "by rule": op.rules,
    "lowers to": op.column === sources && (namesOf(op.primitives) || gone),
    "runs in": [...new Set(op.steps.map((step) => (step.leftOut ? "the host" : step.name)))].join(", "),
  });
}

function stepPane(step) {
  return factsPane(step, {
    runs: PLACES[step.kind],
    because: step.remarks || step.summary,
    from: step.leftOut && step.types,
    reads: step.operands,
    writes: step.results && `${step.results} : ${step.types}`,
    nodes: namesOf(step.primitives),
    "source ops": namesOf(step.sources),
  });
}

function panes(item) {
  return item.column === steps ? [stepPane(item)] : [opPane(item), ...item.steps.slice(0, 1).map(stepPane)];
}

const stepsNote = () => (stepCount("host") ? `+ ${number(stepCount("host"))} on the host` : "");

const view = { connect, describePrimitive, describeStep, panes, stepsNote, countedKind: "partition" };
