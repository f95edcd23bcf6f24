// Starts the wasm, and makes calls into it.

import { translated, UnspoolError } from "./errors.ts";
import instantiate, { start } from "./wasm/unspool.js";

let started: Promise<void> | undefined;
let latestPanic: UnspoolError | undefined;
/** How to fail each async call in progress. */
const inProgress = new Set<(error: UnspoolError) => void>();

/** A module whose one function has an instruction of relaxed SIMD. */
const RELAXED_SIMD = "AGFzbQEAAAABBgFgAXsBewMCAQAKDQELACAAIAAgAP2FAgs=";

/** The fused multiply-add of relaxed SIMD makes products up to half as fast again. */
function bestWasm(): URL {
  return WebAssembly.validate(Uint8Array.from(atob(RELAXED_SIMD), (letter) => letter.charCodeAt(0)))
    ? new URL("./wasm/unspool_bg.wasm", import.meta.url)
    : new URL("./wasm/portable.wasm", import.meta.url);
}

function onPanic(message: string): void {
  latestPanic = new UnspoolError("bug", `a bug in Unspool: ${message}`);
  for (const fail of inProgress) fail(latestPanic);
}

/** A trap in an async call rejects no promise. It reaches only the page's handler of uncaught errors. */
function watchForTraps(address: string): void {
  globalThis.addEventListener?.("error", ({ error }) => {
    if (!String(error?.stack).includes(address)) return;
    const cause = trapped(error);
    for (const fail of inProgress) fail(cause);
  });
}

/** Without a panic before it, a trap is most often a failure to allocate. */
function trapped(trap: Error): UnspoolError {
  const panic = latestPanic;
  latestPanic = undefined;
  return panic ?? new UnspoolError("bug", `Unspool's wasm has stopped, perhaps for lack of memory: ${trap.message}`);
}

export type Wasm = string | URL | BufferSource | WebAssembly.Module;

async function begin(wasm: Wasm): Promise<void> {
  await instantiate({ module_or_path: wasm });
  start(onPanic);
  if (typeof wasm === "string" || wasm instanceof URL) watchForTraps(String(wasm));
}

/**
 * Fetches and compiles the wasm, which the first `load` does otherwise.
 * Give its URL or its bytes if it does not lie beside this module.
 */
export function init(wasm?: Wasm): Promise<void> {
  started ??= begin(wasm ?? bestWasm()).catch((cause: unknown) => {
    started = undefined;
    throw new UnspoolError("io", `cannot start Unspool's wasm: ${cause}`);
  });
  return started;
}

function explained(thrown: unknown): unknown {
  return thrown instanceof WebAssembly.RuntimeError ? trapped(thrown) : translated(thrown);
}

export function call<T>(work: () => T): T {
  try {
    return work();
  } catch (thrown) {
    throw explained(thrown);
  }
}

export function callAsync<T>(work: () => T | Promise<T>): Promise<T> {
  return new Promise<T>((resolve, reject) => {
    inProgress.add(reject);
    new Promise<T>((settle) => settle(work()))
      .then(resolve, (thrown: unknown) => reject(explained(thrown)))
      .finally(() => inProgress.delete(reject));
  });
}
