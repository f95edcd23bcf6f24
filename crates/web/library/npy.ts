// Reads NumPy's files. The crate's reader would add a tenth to the wasm, while a bundler drops this if it is unused.

import { UnspoolError, within } from "./errors.ts";
import { call, init } from "./native.ts";
import { type DType, fromEntries, type Tensor, type Tensors, type TypedArray, toBytes } from "./tensor.ts";
import { read_safetensors } from "./wasm/unspool.js";

function damaged(message: string): UnspoolError {
  return new UnspoolError("damaged", message);
}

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
  u2: ["int32", (buffer) => Int32Array.from(new Uint16Array(buffer))],
  u4: ["int64", (buffer) => BigInt64Array.from(new Uint32Array(buffer), BigInt)],
};

function text(bytes: Uint8Array): string {
  return new TextDecoder().decode(bytes);
}

/** A little-endian number of some bytes. */
function numberAt(bytes: Uint8Array, at: number, width: number): number {
  if (at < 0 || at + width > bytes.length) throw damaged("the file is cut short");
  return bytes.subarray(at, at + width).reduceRight((higher, byte) => 256 * higher + byte, 0);
}

/** In Fortran's order the first axis changes fastest. */
function inRowMajorOrder(elements: Uint8Array, shape: number[]): Uint8Array<ArrayBuffer> {
  const count = shape.reduce((product, size) => product * size, 1);
  const width = elements.length / count;
  const ordered = new Uint8Array(elements.length);
  for (let from = 0; from < count; from++) {
    let [to, rest] = [0, from];
    for (const size of shape) {
      to = to * size + (rest % size);
      rest = Math.floor(rest / size);
    }
    ordered.set(elements.subarray(from * width, (from + 1) * width), to * width);
  }
  return ordered;
}

function readNpy(bytes: Uint8Array): Tensor {
  if (text(bytes.subarray(1, 6)) !== "NUMPY") throw damaged("not an npy array");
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
  const needed = shape.reduce((product, size) => product * size, Number(kind[1]));
  const elements = bytes.slice(start, start + needed);
  if (elements.length < needed) throw damaged(`${dtype}[${shape}] needs ${needed} bytes, found ${elements.length}`);
  const ordered = /'fortran_order': *True/.test(header) ? inRowMajorOrder(elements, shape) : elements;
  return { dtype, shape, data: read(ordered.buffer) };
}

function crc32(bytes: Uint8Array): number {
  let crc = -1;
  for (const byte of bytes) {
    crc ^= byte;
    for (let bit = 0; bit < 8; bit++) crc = (crc >>> 1) ^ (0xedb88320 & -(crc & 1));
  }
  return ~crc >>> 0;
}

async function inflated(bytes: Uint8Array): Promise<Uint8Array> {
  try {
    const stream = new Blob([bytes.slice()]).stream().pipeThrough(new DecompressionStream("deflate-raw"));
    return new Uint8Array(await new Response(stream).arrayBuffer());
  } catch {
    throw damaged("its compressed data is damaged");
  }
}

/** Follows the zip file's index, which NumPy puts at its very end. */
async function readNpz(bytes: Uint8Array): Promise<Tensors> {
  const end = bytes.length - 22;
  if (end < 0 || numberAt(bytes, end, 4) !== 0x06054b50) throw damaged("not a whole npz file");
  const arrays: [string, Tensor][] = [];
  let entry = numberAt(bytes, end + 16, 4);
  for (let left = numberAt(bytes, end + 10, 2); left > 0; left--) {
    const field = (offset: number, width: number): number => numberAt(bytes, entry + offset, width);
    const [isCompressed, checksum, size, header] = [field(10, 2) !== 0, field(16, 4), field(20, 4), field(42, 4)];
    const name = text(bytes.subarray(entry + 46, entry + 46 + field(28, 2))).replace(/\.npy$/, "");
    try {
      const start = header + 30 + numberAt(bytes, header + 26, 2) + numberAt(bytes, header + 28, 2);
      const stored = bytes.subarray(start, start + size);
      const content = isCompressed ? await inflated(stored) : stored;
      if (crc32(content) !== checksum) throw damaged("its checksum is wrong");
      arrays.push([name, readNpy(content)]);
    } catch (error) {
      throw within(`array '${name}'`, error);
    }
    // After its fixed fields come a name, extra fields and a comment.
    entry += 46 + field(28, 2) + field(30, 2) + field(32, 2);
  }
  return Object.fromEntries(arrays);
}

/** The arrays in an `.npz` or `.safetensors` file, or that of an `.npy` file under the name "". */
export async function readArrays(file: ArrayBuffer | ArrayBufferView): Promise<Tensors> {
  const bytes = toBytes(file);
  if (text(bytes.subarray(1, 6)) === "NUMPY") return { "": readNpy(bytes) };
  if (text(bytes.subarray(0, 2)) === "PK" && bytes[2] !== 0) return readNpz(bytes);
  await init();
  return fromEntries(call(() => read_safetensors(bytes)));
}
