// Runs the package in Chromium, as a fresh project has installed it from its tarball.

import assert from "node:assert/strict";
import { execFileSync } from "node:child_process";
import { readdirSync, readFileSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { after, test } from "node:test";
import { gzipSync } from "node:zlib";
import { type Browser, callInPage, launch, openBlank } from "../tools/chromium.ts";

const project = process.env.UNSPOOL_PROJECT ?? "";
const CASES = "/build/tests/in-browser/cases.js";
const INSTALLED = "/project/node_modules/unspool/index.js";

async function start(hasGpu: boolean): Promise<Browser> {
  const mounts = {
    "/build/": "crates/web/build",
    "/project/": project,
    "/data/": "tests/data",
    "/samples/": "target/web-page/samples",
    "/published/": "target/published",
    "/operators/": "target/operator-tests",
  };
  const browser = await launch(mounts, hasGpu);
  await openBlank(browser, { unspool: INSTALLED });
  return browser;
}

const browser = await start(true);
const { page } = browser;
const cases = await callInPage<{ onEachDevice: string[]; once: string[] }>(page, CASES, "names");
after(() => browser.close());

for (const name of cases.onEachDevice) {
  for (const device of ["cpu", "gpu"]) test(`${device}: ${name}`, () => callInPage(page, CASES, "run", name, device));
}
for (const name of cases.once) test(name, () => callInPage(page, CASES, "run", name));

test("ONNX's operator tests pass with 32-bit addresses and wasm SIMD", async () => {
  const all = readdirSync("target/operator-tests").filter((name) => !name.endsWith(".txt"));
  assert.ok(all.length > 1000);
  assert.deepEqual(await callInPage(page, CASES, "operatorTests", all, "cpu"), []);
});

test("the examples of the docs have the right types, and print what they say", async () => {
  const blocks = readFileSync("docs/browser.md", "utf8").matchAll(/```js\r?\n(.*?)```/gs);
  const source = Array.from(blocks, ([, code]) => code).join("\n");
  writeFileSync(join(project, "docs.js"), source);
  const options = "--ignoreConfig --noEmit --strict --allowJs --checkJs --target esnext --module nodenext docs.js";
  // The shim in `.bin` is a shell script, which Windows cannot run.
  const compiler = join(process.cwd(), "crates/web/node_modules/typescript/bin/tsc");
  execFileSync(process.execPath, [compiler, ...options.split(" ")], { cwd: project, stdio: "inherit" });

  const printed = await page.evaluate(`(async () => {
    const lines = [];
    console.log = (...values) => lines.push(values.join(" "));
    await import("/project/docs.js");
    return lines;
  })()`);
  const promised = Array.from(source.matchAll(/console\.log.*\/\/ (.*)/g), ([, text]) => text);
  assert.ok(promised.length > 0);
  assert.deepEqual(printed, promised);
});

test("it exports the released names, which later releases keep", async () => {
  const names = await page.evaluate(`import("${INSTALLED}").then(Object.keys)`);
  assert.deepEqual(names, ["Session", "Streams", "UnspoolError", "findDevice", "init", "load", "readArrays"]);
});

test("it runs on the GPU in a worker", async () => {
  const script = `import { load, Session } from "${INSTALLED}";
    const session = await Session.create(await load("/data/lstm.safetensors"));
    const { output } = await session.run([[[1, 2, 3, 4]]]);
    postMessage([session.device.kind, output.shape]);`;
  writeFileSync(join(project, "worker.js"), script);
  const answer = await page.evaluate(() => {
    const worker = new Worker("/project/worker.js", { type: "module" });
    return new Promise((resolve) => {
      worker.onmessage = ({ data }) => resolve(data);
      worker.onerror = ({ message }) => resolve(message);
    });
  });
  assert.deepEqual(answer, ["gpu", [1, 1, 8]]);
});

test("nothing was thrown unseen, refused by WebGPU, or fetched from elsewhere", () => {
  assert.deepEqual(browser.mishaps, []);
});

test("a panic or a trap is an error, and the module goes on", () => callInPage(page, CASES, "afterBugs"));

test("without an adapter or relaxed SIMD it takes the CPU and the portable wasm, and says why", async () => {
  const plain = await start(false);
  const fetched = (own: Browser): Promise<string> =>
    own.page.evaluate(() => String(performance.getEntriesByType("resource").map((entry) => entry.name)));
  try {
    await plain.page.evaluate("WebAssembly.validate = () => false");
    await callInPage(plain.page, CASES, "withoutAnAdapter");
    assert.match(await fetched(plain), /portable\.wasm/);
    assert.match(await fetched(browser), /unspool_bg\.wasm/);
  } finally {
    await plain.close();
  }
});

test("the wasm is at most 1.5 MB gzipped", () => {
  for (const file of ["unspool_bg.wasm", "portable.wasm"]) {
    const { length } = gzipSync(readFileSync(join(project, "node_modules/unspool/wasm", file)));
    assert.ok(length <= 1_500_000, `${file} has ${length} bytes`);
  }
});
