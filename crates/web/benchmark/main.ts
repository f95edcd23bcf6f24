// Times the package beside onnxruntime-web in one Chromium, and prints Markdown: main.js MODELS [FILTER]

import { readdirSync, readFileSync } from "node:fs";
import { gzipSync } from "node:zlib";
import { rounded } from "../page/timing.ts";
import { callInPage, launch, openBlank } from "../tools/chromium.ts";
import type { Outcome } from "./in-browser.ts";

const PEER = "target/web-peer/node_modules/onnxruntime-web/dist";
const RACES = "/build/benchmark/in-browser.js";

const [models = "", filter = ""] = process.argv.slice(2);
const browser = await launch({
  "/build/": "crates/web/build",
  "/package/": "target/web",
  "/peer/": PEER,
  "/models/": models,
});

function row(name: string, { own, peer, note }: Outcome): void {
  console.log(`| ${name}${note} | ${rounded(own)} | ${rounded(peer)} | ${rounded(peer / own)}x |`);
}

function megabytes(file: string): number {
  return gzipSync(readFileSync(file)).length / 1e6;
}

try {
  await openBlank(browser, { unspool: "/package/index.js" });
  console.log(`Chromium ${browser.version}, on ${await callInPage(browser.page, RACES, "adapter")}\n`);
  console.log("| | Unspool | onnxruntime-web | ratio |\n|---|--:|--:|--:|");
  const own = megabytes("target/web/wasm/unspool_bg.wasm");
  row("MB of wasm gzipped, against `/wasm`", { own, peer: megabytes(`${PEER}/ort-wasm-simd-threaded.wasm`), note: "" });
  if ("tagger".includes(filter)) row("CPU, ms: ragged tagger", await callInPage(browser.page, RACES, "tagger"));
  const layers = readdirSync(models).filter((file) => !file.startsWith("tagger") && file.includes(filter));
  for (const name of layers.map((file) => file.replace(".onnx", ""))) {
    row(`WebGPU, ms: ${name}`, await callInPage(browser.page, RACES, "layer", name));
  }
} finally {
  await browser.close();
}
