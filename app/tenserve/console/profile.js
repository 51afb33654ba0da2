// Where a run's time went, by operator type or by node.

import { fill, h } from "./dom.js";
import * as format from "./format.js";
import { linkTo } from "./route.js";
import { bars, card, growing, segmented } from "./widgets.js";

const GROUPINGS = [
  ["node", "By node"],
  ["operator", "By operator"],
];

export function profileCard(model, steps) {
  const total = steps.reduce((sum, step) => sum + step.seconds, 0);
  const chart = h("div.profile");

  function draw(grouping) {
    const rows = grouping === "node" ? byNode(model, steps) : byOperator(steps);
    rows.sort((a, b) => b.value - a.value);
    const amounts = ({ value }) => [
      h("span", format.duration(value)),
      h("span.muted", format.percent(value / (total || 1))),
    ];
    const render = (shown) => bars(shown.map((row) => ({ ...row, text: amounts(row) })));
    fill(chart, growing(rows, 10, render));
  }

  draw("node");
  const summary = `${format.duration(total)} in ${format.plural(steps.length, "step")}`;
  return card(
    ["Profile", h("span.muted.small", summary), segmented("Group", GROUPINGS, draw)],
    chart,
  );
}

function byNode(model, steps) {
  return steps.map(
    ({ name, op_type, kernel, no_kernel_reason: reason, seconds, node_ids: [id] }) => ({
      label: name,
      note: [op_type, kernel, reason && `no kernel: ${reason}`].filter(Boolean).join(" · "),
      value: seconds,
      href: id !== undefined && linkTo(model, "nodes", { node: id }),
    }),
  );
}

function byOperator(steps) {
  return [...Map.groupBy(steps, (step) => step.op_type)].map(([label, group]) => ({
    label,
    note: `×${group.length}`,
    value: group.reduce((sum, step) => sum + step.seconds, 0),
  }));
}
