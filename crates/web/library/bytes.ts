// Reads the fields of a binary file.

import { damaged } from "./errors.ts";

const decoder = new TextDecoder();

export function text(bytes: Uint8Array): string {
  return decoder.decode(bytes);
}

/** A little-endian number of `width` bytes. */
export function numberAt(bytes: Uint8Array, at: number, width: number): number {
  if (at < 0 || at + width > bytes.length) throw damaged("the file is cut short");
  return bytes.subarray(at, at + width).reduceRight((higher, byte) => 256 * higher + byte, 0);
}
