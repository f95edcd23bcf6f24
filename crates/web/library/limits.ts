// What the package refuses before it allocates. The wasm has 4 GiB of addresses, and running out of them may trap.

import { invalid, UnspoolError } from "./errors.ts";

/** Of a file, and of the tensors of one call. The wasm holds a model's bytes, its weights and their packed form. */
export const MAX_BYTES = 2 ** 30;
export const MAX_RANK = 15;
/** Of one axis. */
export const MAX_SIZE = 2 ** 31 - 1;

/** For the numbers in an option. Any other option's need only be exact. */
const OPTION_LIMITS = new Map([
  ["memoryBudget", 2 ** 32],
  ["dims", MAX_SIZE],
  ["state", MAX_RANK - 1],
]);

function checkLimit(what: string, found: number, limit: number, unit = ""): void {
  if (found > limit) throw new UnspoolError("limit", `the limit for ${what} is ${limit}${unit}, found ${found}`);
}

export function checkBytes(what: string, bytes: number): void {
  checkLimit(what, bytes, MAX_BYTES, " bytes");
}

export function count(shape: readonly number[]): number {
  return shape.reduce((product, size) => product * size, 1);
}

/** What the wasm takes for a tensor: it holds every integer in 8 bytes, and float16 in 4. */
export function heldBytes(dtype: string, shape: readonly number[]): number {
  if (dtype === "bool") return count(shape);
  return count(shape) * (dtype === "float32" || dtype === "float16" ? 4 : 8);
}

export function checkTensor(dtype: string, shape: readonly number[]): void {
  checkLimit("a tensor's rank", shape.length, MAX_RANK);
  for (const size of shape) {
    if (!Number.isInteger(size) || size < 0) throw invalid(`expected a shape of whole sizes, found [${shape}]`);
    checkLimit("the size of an axis", size, MAX_SIZE);
  }
  checkBytes(`a tensor such as ${dtype}[${shape.join(", ")}]`, heldBytes(dtype, shape));
}

/** One option as JSON, which would make `null`, and so the default, of NaN and Infinity. */
export function optionAsJson(name: string, value: unknown): string {
  return JSON.stringify(value, (_, part: unknown) => {
    if (typeof part !== "number" && typeof part !== "bigint") return part;
    const number = Number(part);
    checkLimit(`the option '${name}'`, number, OPTION_LIMITS.get(name) ?? Number.MAX_SAFE_INTEGER);
    if (Number.isInteger(number) && number >= 0) return number;
    throw invalid(`expected the option '${name}' to be a whole number of 0 or more, found ${number}`);
  });
}

/** Options as the wasm takes them. It checks their names and types. */
export function optionsAsJson(options: object): string {
  const given = Object.entries(options).filter(([, value]) => value !== undefined);
  return `{${given.map(([name, value]) => `${JSON.stringify(name)}:${optionAsJson(name, value) ?? null}`)}}`;
}
