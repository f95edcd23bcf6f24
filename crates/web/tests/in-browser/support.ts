// Assertions and files for the tests that run in the browser.

import { type Tensor, UnspoolError } from "unspool";
import { difference, TOLERANCE } from "../../page/arrays.ts";

export function assert(holds: unknown, message: string): asserts holds {
  if (!holds) throw new Error(message);
}

export function assertEqual(found: unknown, expected: unknown): void {
  const [own, wanted] = [found, expected].map((value) => JSON.stringify(value));
  assert(own === wanted, `expected ${wanted}, found ${own}`);
}

export function assertClose(found: Tensor | undefined, expected: Tensor | undefined, what: string): void {
  const gap = difference(found, expected);
  assert(gap <= TOLERANCE, `${what} differs by ${gap}: [${found?.shape}] and [${expected?.shape}]`);
}

export async function failure(work: () => unknown): Promise<unknown> {
  try {
    await work();
  } catch (error) {
    return error;
  }
  throw new Error(`expected an error from ${work}`);
}

export async function assertRefused(work: () => unknown, kind: string, ...words: string[]): Promise<void> {
  const error = await failure(work);
  assert(error instanceof UnspoolError, `expected an UnspoolError, found ${error}`);
  const fits = error.kind === kind && words.every((word) => error.message.includes(word));
  assert(fits, `expected ${kind} with ${words}, found ${error.kind}: ${error.message}`);
}

export async function bytesAt(url: string): Promise<Uint8Array<ArrayBuffer>> {
  const response = await fetch(url);
  assert(response.ok, `there is no ${url}`);
  return new Uint8Array(await response.arrayBuffer());
}

export async function all<T>(results: AsyncIterable<T>, into: T[] = []): Promise<T[]> {
  for await (const result of results) into.push(result);
  return into;
}
