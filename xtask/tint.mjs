// Gives Tint each { label, code } of a JSON file, and fails unless it accepts them all.
import { readFile } from "node:fs/promises";
import * as dawn from "webgpu";

// The null back end validates as any other does, and needs no driver.
const instance = dawn.create(["backend=null"]);
const adapter = await instance.requestAdapter();
const device = await adapter.requestDevice({ requiredFeatures: ["subgroups"] });

/** @type {(label: string, code: string) => Promise<GPUError | null>} */
function objection(label, code) {
  device.pushErrorScope("validation");
  device.createShaderModule({ label, code });
  return device.popErrorScope();
}

if (!(await objection("control", "const mixed = true && false || true;"))) {
  throw new Error("Tint accepted a module that is known to be invalid");
}
const kernels = JSON.parse(await readFile(process.argv[2], "utf8"));
let accepted = 0;
for (const { label, code } of kernels) {
  const error = await objection(label, code);
  if (error) console.error(`${label}: ${error.message}`);
  else accepted += 1;
}
console.log(`${accepted} of ${kernels.length} kernels are valid WGSL`);
// Dawn keeps the process alive for as long as the instance is.
process.exit(instance && accepted === kernels.length ? 0 : 1);
