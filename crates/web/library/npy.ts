// Reads one array in NumPy's format.

import { numberAt, text } from "./bytes.ts";
import { damaged, UnspoolError } from "./errors.ts";
import { checkTensor, count } from "./limits.ts";
import type { DType, Tensor, TypedArray } from "./tensor.ts";

function fromHalf(bits: number): number {
  const [exponent, fraction] = [(bits >> 10) & 31, (bits & 1023) / 1024];
  const normal = exponent === 31 ? (fraction ? NaN : Infinity) : (1 + fraction) * 2 ** (exponent - 15);
  return (bits >> 15 ? -1 : 1) * (exponent === 0 ? fraction * 2 ** -14 : normal);
}

/** For each of NumPy's types, Unspool's and how to read little-endian elements. */
const TYPES: Record<string, [DType, (buffer: ArrayBuffer) => TypedArray]> = {
  b1: ["bool", (buffer) => new Uint8Array(buffer)],
  f2: ["float16", (buffer) => Float32Array.from(new Uint16Array(buffer), fromHalf)],
  f4: ["float32", (buffer) => new Float32Array(buffer)],
  f8: ["float64", (buffer) => new Float64Array(buffer)],
  i1: ["int8", (buffer) => new Int8Array(buffer)],
  i2: ["int16", (buffer) => new Int16Array(buffer)],
  i4: ["int32", (buffer) => new Int32Array(buffer)],
  i8: ["int64", (buffer) => new BigInt64Array(buffer)],
  u1: ["uint8", (buffer) => new Uint8Array(buffer)],
  u2: ["int64", (buffer) => BigInt64Array.from(new Uint16Array(buffer), BigInt)],
  u4: ["int64", (buffer) => BigInt64Array.from(new Uint32Array(buffer), BigInt)],
};

/** In Fortran's order the first axis changes fastest. */
function inRowMajorOrder(elements: Uint8Array, shape: number[]): Uint8Array<ArrayBuffer> {
  const total = count(shape);
  const width = elements.length / total;
  const ordered = new Uint8Array(elements.length);
  for (let from = 0; from < total; from++) {
    let [to, rest] = [0, from];
    for (const size of shape) {
      to = to * size + (rest % size);
      rest = Math.floor(rest / size);
    }
    ordered.set(elements.subarray(from * width, (from + 1) * width), to * width);
  }
  return ordered;
}

export function isNpy(bytes: Uint8Array): boolean {
  return text(bytes.subarray(1, 6)) === "NUMPY";
}

export function readNpy(bytes: Uint8Array): Tensor {
  if (!isNpy(bytes)) throw damaged("not an npy array");
  // After the magic come a version, and the length of a header that is a Python dict.
  const lengthBytes = bytes[6] === 1 ? 2 : 4;
  const start = 8 + lengthBytes + numberAt(bytes, 8, lengthBytes);
  const header = text(bytes.subarray(8 + lengthBytes, start));
  const [, sizes] = /'shape': *\(([\d, ]*)\)/.exec(header) ?? [];
  if (sizes === undefined) throw damaged("not an npy array: its header has no shape");
  const [, kind = ""] = /'descr': *'[<|](\w\d)'/.exec(header) ?? [];
  const type = TYPES[kind];
  if (!type) {
    throw new UnspoolError("unsupported", `expected little-endian numbers, found ${header.trim()}`);
  }
  const [dtype, read] = type;
  const shape = (sizes.match(/\d+/g) ?? []).map(Number);
  checkTensor(dtype, shape);
  const needed = count(shape) * Number(kind[1]);
  const found = Math.max(0, bytes.length - start);
  if (found < needed) throw damaged(`${dtype}[${shape}] needs ${needed} bytes, found ${found}`);
  const elements = bytes.slice(start, start + needed);
  const ordered = /'fortran_order': *True/.test(header) ? inRowMajorOrder(elements, shape) : elements;
  return { dtype, shape, data: read(ordered.buffer) };
}
