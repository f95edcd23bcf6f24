// Drives the page as a visitor would. It leaves screenshots in target/web-screenshots.

import assert from "node:assert/strict";
import { readFileSync } from "node:fs";
import { after, test } from "node:test";
import { launch } from "../tools/chromium.ts";

const browser = await launch({ "/": "target/web-page" });
const { page } = browser;
await page.goto(browser.origin);
after(() => browser.close());

/** Waits until a section's job has ended, and gives the section's text. */
async function settled(section: string): Promise<string> {
  await page.locator(`${section} progress`).waitFor({ state: "hidden" });
  return page.locator(section).innerText();
}

async function drop(section: string, name: string, content: Uint8Array): Promise<void> {
  const dataTransfer = await page.evaluateHandle(
    (file) => {
      const transfer = new DataTransfer();
      transfer.items.add(new File([Uint8Array.from(atob(file.content), (letter) => letter.charCodeAt(0))], file.name));
      return transfer;
    },
    { name, content: Buffer.from(content).toString("base64") },
  );
  await page.dispatchEvent(section, "drop", { dataTransfer });
}

async function compare(): Promise<string> {
  await page.getByRole("button", { name: "Run and compare" }).click();
  return settled("#run");
}

test("the keyboard alone runs the first model", async () => {
  assert.match(await settled("#model"), /words\s+int64\[time\].*Parameters: 431,/s);
  assert.match(await page.locator("#device").innerText(), /^GPU: .*WebGPU/);
  const stops = [];
  for (let press = 0; press < 5; press++) {
    await page.keyboard.press("Tab");
    stops.push(await page.evaluate(() => document.activeElement?.id || document.activeElement?.localName));
  }
  assert.deepEqual(stops, ["model-file", "built-in", "summary", "summary", "input"]);
  await page.keyboard.type("7");
  await page.keyboard.press("Enter");
  assert.match(await settled("#run"), /float32\[7, 48\].*(within|equal).*CPU.* ms.*GPU.* ms/s);
});

test("each built-in model runs, and the devices agree", async () => {
  for (const name of ["decoder", "min-gru", "LSTM", "GRU"]) {
    await page.selectOption("#built-in", name);
    await settled("#model");
    const text = await compare();
    assert.match(text, /within|equal/, name);
    assert.doesNotMatch(text, /differs/, name);
  }
});

test("a damaged file is named, and the next one works on dropped arrays", async () => {
  await drop("#model", "cut.onnx", readFileSync("target/web-page/samples/tagger.onnx").subarray(0, 999));
  assert.match(await settled("#model"), /cut\.onnx: .*ONNX/);
  assert.ok(await page.getByRole("button", { name: "Run and compare" }).isDisabled());

  await page.setInputFiles("#model-file", "tests/data/lstm.safetensors");
  assert.match(await settled("#model"), /h0\s+float32\[1, batch, 8\], optional/);
  await drop("#run", "cut.npz", readFileSync("tests/data/batch.npz").subarray(0, 99));
  assert.match(await settled("#run"), /cut\.npz: not a whole npz file/);
  await drop("#run", "batch.npz", readFileSync("tests/data/batch.npz"));
  assert.match(await settled("#run"), /lengths: int64\[3\]/);
  assert.match(await compare(), /float32\[6, 3, 8\]/);
});

test("sizes and files past the limits are refused, and the page goes on", async () => {
  await page.selectOption("#built-in", "LSTM");
  await settled("#model");
  await page.getByLabel("Size of time").fill("1000000");
  await page.getByLabel("Size of batch").fill("1000");
  assert.match(await compare(), /the limit for made-up inputs is 1073741824 bytes, found 256000000000/);
  await page.getByLabel("Size of time").fill("0");
  assert.match(await compare(), /float32\[0, 1000, 128\]/);

  // The parts are one blob, so the file takes little memory.
  const dataTransfer = await page.evaluateHandle(() => {
    const transfer = new DataTransfer();
    transfer.items.add(new File(Array(1025).fill(new Blob([new Uint8Array(2 ** 20)])), "huge"));
    return transfer;
  });
  for (const section of ["#run", "#model"]) {
    await page.dispatchEvent(section, "drop", { dataTransfer });
    assert.match(await settled(section), /the limit for .*file.* is 1073741824 bytes, found 1074790400/);
  }
});

test("a state dict of several modules asks for a prefix", async () => {
  await page.setInputFiles("#model-file", "tests/data/modules.safetensors");
  assert.match(await settled("#model"), /modules\.safetensors: .*prefix/);
  await page.getByLabel("Module prefix").fill("gru");
  await page.keyboard.press("Enter");
  assert.match(await settled("#model"), /h_n/);
});

test("names stay text, and the page answers and cancels during an endless run", async () => {
  await page.setInputFiles("#model-file", `${process.env.UNSPOOL_PROJECT}/markup.onnx`);
  assert.match(await settled("#model"), /<img src=x>/);
  assert.match(await compare(), /<b>y<\/b>/);
  assert.equal(await page.locator("main img, main b").count(), 0);

  await page.getByLabel("Size of <i>n</i>").fill("100000");
  await page.getByLabel("Value of count").fill("999999");
  await page.getByRole("button", { name: "Run and compare" }).click();
  await page.waitForFunction(() => (document.querySelector<HTMLProgressElement>("#run progress")?.value ?? 0) > 0);
  await page.getByRole("button", { name: "Cancel" }).click();
  assert.match(await settled("#run"), /Cancelled/);
  await page.getByLabel("Value of count").fill("2");
  assert.match(await compare(), /float32\[100000\]/);
});

test("the batched export is downloaded, and takes a batch", async () => {
  await page.selectOption("#built-in", "tagger");
  await settled("#model");
  const arriving = page.waitForEvent("download");
  await page.getByRole("button", { name: "Download the ONNX file" }).click();
  const download = await arriving;
  assert.equal(download.suggestedFilename(), "tagger-batched.onnx");
  await drop("#model", download.suggestedFilename(), readFileSync(await download.path()));
  assert.match(await settled("#model"), /words\s+int64\[batch, time\].*time_lengths/s);
  assert.match(await compare(), /float32\[4, 32, 48\]/);
});

test("the checks pass, and their report can be copied", async () => {
  await page.getByRole("button", { name: "Run the checks" }).click();
  await settled("#check");
  await page.getByRole("button", { name: "Copy the report" }).click();
  await page.getByText("The report is on the clipboard.").waitFor();
  const report = await page.evaluate(() => navigator.clipboard.readText());
  assert.match(
    report,
    /^Unspool: (\d\d) of \1 passed on the GPU.*Device: .*LSTM 1,100,64,128: CPU [\d.]+, GPU/s,
    report,
  );
});

test("it fits a phone and a desktop", async () => {
  for (const width of [360, 1280]) {
    await page.setViewportSize({ width, height: 800 });
    await page.screenshot({ path: `target/web-screenshots/${width}.png`, fullPage: true });
    assert.equal(await page.evaluate(() => document.documentElement.scrollWidth), width);
  }
});

test("nothing was thrown unseen, refused by WebGPU, or fetched from elsewhere", () => {
  assert.deepEqual(browser.mishaps, []);
});
