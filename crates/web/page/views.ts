// What the page shows of a model and of its results.

import type { Port } from "../library/index.ts";
import { count } from "../library/limits.ts";
import { TOLERANCE } from "./arrays.ts";
import { type Child, chart, element, table } from "./dom.ts";
import type { Comparison, Summary } from "./protocol.ts";

export function typeOf({ dtype, shape }: { dtype: Port["dtype"]; shape: Port["axes"] }): string {
  return `${dtype}[${shape?.map((axis) => axis ?? "?").join(", ") ?? "…"}]`;
}

export function summaryView(name: string, { inputs, outputs, parameters, operators }: Summary): Child[] {
  const port = (own: Port): Child[] => {
    const type = typeOf({ dtype: own.dtype, shape: own.axes });
    return [own.name, own.optional ? `${type}, optional` : type];
  };
  const folded = (title: string, headings: string[], rows: Child[][]): Child =>
    element("details", {}, element("summary", {}, title), table("", headings, rows));
  const total = parameters.reduce((sum, { shape }) => sum + count(shape), 0);
  const counts = Object.entries(operators);
  return [
    element("h3", {}, name),
    table("Inputs", ["Name", "Type"], inputs.map(port)),
    table("Outputs", ["Name", "Type"], outputs.map(port)),
    folded(
      `Parameters: ${total.toLocaleString("en")} in ${parameters.length} tensors`,
      ["Name", "Type"],
      parameters.map((own) => [own.name, typeOf(own)]),
    ),
    folded(
      `Operators: ${counts.length} kinds`,
      ["Operator", "Count"],
      counts.map(([operator, times]) => [operator, String(times)]),
    ),
  ];
}

function agreement(difference: number | undefined): Child {
  if (difference === undefined) return "no GPU";
  if (difference === 0) return "equal";
  if (difference <= TOLERANCE) return `within ${difference.toExponential(0)}`;
  return element(
    "span",
    { class: "bad" },
    difference === Infinity ? "differs" : `differs by ${difference.toExponential(0)}`,
  );
}

export function comparisonView({ outputs, timings }: Comparison): Child[] {
  const rows = outputs.map((output): Child[] => {
    const values = output.first.join(", ") + (count(output.shape) > output.first.length ? ", …" : "");
    const content = element("div", { class: "note" }, element("div", {}, typeOf(output)), values);
    return [element("div", {}, output.name, content), agreement(output.difference)];
  });
  return [table("Results", ["Output", "GPU against CPU"], rows), chart("Time", timings)];
}

/** A field for each entry, which keeps the map up to date. */
export function numberFields(values: Map<string, number>, title: string, limits: Record<string, string>): Child[] {
  return [...values].map(([name, value]) => {
    const input = element("input", { type: "number", value: String(value), required: "", ...limits });
    input.addEventListener("input", () => values.set(name, input.valueAsNumber));
    return element("label", {}, `${title} ${name}`, input);
  });
}

/** A checkbox for each value, of which a form gives the checked ones under `name`. */
export function choices(legend: string, name: string, values: string[], isChecked: boolean): Child[] {
  const box = (value: string): Child => {
    const input = element("input", { type: "checkbox", name, value });
    input.checked = isChecked;
    return element("label", {}, input, ` ${value}`);
  };
  const boxes = element("div", { class: "choices" }, ...values.map(box));
  return values.length === 0 ? [] : [element("fieldset", {}, element("legend", {}, legend), boxes)];
}
