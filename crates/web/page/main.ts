// Connects the page's controls to the worker's jobs.

import type { NamedTensors } from "../library/index.ts";
import { defaultRecipe } from "./arrays.ts";
import { byId, chart, download, element, onFiles } from "./dom.ts";
import type { Summary } from "./protocol.ts";
import { BUILT_IN, type BuiltInName } from "./samples.ts";
import { ask, Status } from "./status.ts";
import { choices, comparisonView, numberFields, summaryView, typeOf } from "./views.ts";

const modelStatus = new Status(byId("model"));
const runStatus = new Status(byId("run"));
const exportStatus = new Status(byId("export"));
const checkStatus = new Status(byId("check"));
const builtIn = byId<HTMLSelectElement>("built-in");
const prefix = byId<HTMLInputElement>("prefix");
const report = byId<HTMLTextAreaElement>("report");

let source: File | BuiltInName = "tagger";
let recipe = defaultRecipe([]);
let arrays: NamedTensors = {};

function setArrays(dropped: NamedTensors): void {
  arrays = dropped;
  const list = Object.entries(arrays).map(([name, tensor]) => `${name}: ${typeOf(tensor)}`);
  byId("dropped").textContent = list.join("; ");
  byId("forget-arrays").hidden = list.length === 0;
}

function enableControls(areEnabled: boolean): void {
  for (const id of ["run-controls", "export-controls"]) byId<HTMLFieldSetElement>(id).disabled = !areEnabled;
}

function forgetModel(): void {
  for (const id of ["summary", "sizes", "results", "batching"]) byId(id).replaceChildren();
  runStatus.clear();
  exportStatus.clear();
  setArrays({});
  enableControls(false);
}

function batchingChoices({ inputs, isBatched }: Summary): (Node | string)[] {
  if (isBatched) return [element("p", { class: "note" }, "This model takes a batch already.")];
  const labels = inputs.flatMap((port) => port.axes ?? []).filter((axis) => typeof axis === "string");
  const names = inputs.length > 1 ? inputs.map((port) => port.name) : [];
  return [
    element("p", { class: "note" }, "This model is for one example. The export runs many at once."),
    ...choices("Axes that differ between examples", "ragged", [...new Set(labels)], true),
    ...choices("Inputs that all examples share", "shared", names, false),
  ];
}

async function openModel(chosen: File | BuiltInName, module = ""): Promise<void> {
  source = chosen;
  prefix.value = module;
  builtIn.value = chosen instanceof File ? "" : chosen;
  byId("prefix-field").hidden = !(chosen instanceof File && chosen.name.endsWith(".safetensors"));
  forgetModel();
  const summary = await modelStatus.run("open", { source, prefix: module });
  if (!summary) return;
  recipe = defaultRecipe(summary.inputs);
  byId("summary").append(...summaryView(chosen instanceof File ? chosen.name : BUILT_IN[chosen], summary));
  byId("sizes").append(
    ...numberFields(recipe.sizes, "Size of", { min: "0" }),
    ...numberFields(recipe.scalars, "Value of", { step: "any" }),
  );
  byId("batching").append(...batchingChoices(summary));
  enableControls(true);
}

async function compare(event: Event): Promise<void> {
  event.preventDefault();
  byId("results").replaceChildren();
  const comparison = await runStatus.run("compare", { recipe, arrays });
  if (comparison) byId("results").append(...comparisonView(comparison));
}

async function exportBatched(event: Event): Promise<void> {
  event.preventDefault();
  const form = new FormData(byId<HTMLFormElement>("export-form"));
  const checked = (name: string): string[] => form.getAll(name).map(String);
  const content = await exportStatus.run("exportBatched", { ragged: checked("ragged"), shared: checked("shared") });
  if (!content) return;
  const name = `${source instanceof File ? source.name.replace(/\.[^.]*$/, "") : source}-batched.onnx`;
  download(name, content);
  exportStatus.say(`${name} has ${content.length.toLocaleString("en")} bytes.`);
}

async function check(): Promise<void> {
  byId("findings").hidden = true;
  const findings = await checkStatus.run("check", null);
  if (!findings) return;
  checkStatus.say(findings.verdict, !findings.hasPassed);
  byId("check-chart").replaceChildren(chart("Time, by batch, steps, features and hidden size", findings.timings));
  report.value = findings.report;
  byId("findings").hidden = false;
}

async function copyReport(): Promise<void> {
  try {
    await navigator.clipboard.writeText(report.value);
    checkStatus.say("The report is on the clipboard.");
  } catch {
    report.select();
    checkStatus.say("The browser did not allow that. The report is selected, so copy it yourself.");
  }
}

builtIn.append(element("option", { value: "", hidden: "" }, "None"));
for (const [name, title] of Object.entries(BUILT_IN)) builtIn.append(element("option", { value: name }, title));
builtIn.addEventListener("change", () => openModel(builtIn.value as BuiltInName));
prefix.addEventListener("change", () => openModel(source, prefix.value));
onFiles(byId("model-file"), ([file]) => file && openModel(file));
onFiles(byId("array-files"), async (files) => setArrays({ ...arrays, ...(await runStatus.run("readArrays", files)) }));
byId("forget-arrays").addEventListener("click", () => setArrays({}));
byId("run-form").addEventListener("submit", compare);
byId("export-form").addEventListener("submit", exportBatched);
byId("check-button").addEventListener("click", check);
byId("copy").addEventListener("click", copyReport);
// A file that misses its section would else replace the page.
for (const type of ["dragover", "drop"]) window.addEventListener(type, (event) => event.preventDefault());

ask("device", null).then(
  ({ kind, description, fallbackReason }) => {
    byId("device").textContent = kind === "gpu" ? `GPU: ${description}` : `CPU only: ${fallbackReason}`;
  },
  (error: Error) => {
    byId("device").textContent = error.message;
  },
);
openModel(source);
