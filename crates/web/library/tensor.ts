// Tensors as plain objects, which can be posted to and from a worker.

import { invalid, within } from "./errors.ts";
import { checkBytes, checkTensor, count, heldBytes } from "./limits.ts";
import { call } from "./native.ts";
import * as native from "./wasm/unspool.js";

/** The array that holds each element type. The first type that has an array is what that means alone. */
const ARRAYS = {
  float32: Float32Array,
  float64: Float64Array,
  int64: BigInt64Array,
  int32: Int32Array,
  int16: Int16Array,
  int8: Int8Array,
  uint8: Uint8Array,
  float16: Float32Array,
  bool: Uint8Array,
};

export type DType = keyof typeof ARRAYS;
export type TypedArray = Float32Array | Float64Array | BigInt64Array | Int32Array | Int16Array | Int8Array | Uint8Array;

/** Elements in row-major order. `float16` is held in a `Float32Array`, and `bool` in a `Uint8Array`. */
export interface Tensor {
  dtype: DType;
  shape: number[];
  data: TypedArray;
}

export type Nested = number | bigint | boolean | readonly Nested[];

/** A tensor, a typed array for a vector, a scalar, or nested arrays. */
export type TensorLike = { data: TypedArray; shape: readonly number[]; dtype?: DType } | TypedArray | Nested;
export type NamedTensors = Record<string, Tensor>;
export type NamedTensorsLike = Readonly<Record<string, TensorLike>>;
/** Inputs by name, or the first input alone. */
export type Inputs = NamedTensorsLike | TensorLike;
/** A tensor as the wasm gives it. */
export type Entry = [name: string, dtype: DType, shape: number[], data: TypedArray];

function fromNested(nested: Nested): Tensor {
  const shape: number[] = [];
  let level: Nested[] = [nested];
  while (Array.isArray(level[0])) {
    const size = level[0].length;
    if (!level.every((row) => Array.isArray(row) && row.length === size)) {
      throw invalid(`expected every array along axis ${shape.length} to have ${size} elements`);
    }
    shape.push(size);
    // This also ends the loop for an array that holds itself.
    checkTensor("float64", shape);
    level = (level as Nested[][]).flat();
  }
  if (level.length > 0 && level.every((element) => typeof element === "boolean")) {
    return { dtype: "bool", shape, data: Uint8Array.from(level, Number) };
  }
  const odd = level.findIndex((element) => typeof element !== "number" && typeof element !== "bigint");
  if (odd >= 0) throw invalid(`expected numbers, found ${typeof level[odd]}`);
  const numbers = level as (number | bigint)[];
  const fitsInt64 = (element: number | bigint): boolean =>
    typeof element === "bigint" ? BigInt.asIntN(64, element) === element : Number.isSafeInteger(element);
  return numbers.every(fitsInt64)
    ? { dtype: "int64", shape, data: BigInt64Array.from(numbers, BigInt) }
    : { dtype: "float64", shape, data: Float64Array.from(numbers, Number) };
}

function hasData(value: unknown): value is Extract<TensorLike, { data: TypedArray }> {
  return typeof value === "object" && value !== null && "data" in value && "shape" in value;
}

function toTensor(value: TensorLike): Tensor {
  if (ArrayBuffer.isView(value)) return toTensor({ data: value, shape: [value.length] });
  if (!hasData(value)) return fromNested(value);
  const { data, shape } = value;
  const fitting = (Object.keys(ARRAYS) as DType[]).filter((dtype) => data instanceof ARRAYS[dtype]);
  const dtype = value.dtype ?? fitting[0];
  if (dtype === undefined || !fitting.includes(dtype)) {
    throw invalid(`expected a typed array of ${dtype ?? "floats or signed integers"}, found ${data?.constructor.name}`);
  }
  if (!Array.isArray(shape)) throw invalid(`expected a shape that is an array, found ${shape}`);
  checkTensor(dtype, shape);
  if (data.length !== count(shape)) {
    throw invalid(`expected ${count(shape)} elements for the shape [${shape.join(", ")}], found ${data.length}`);
  }
  return { dtype, shape, data };
}

/** `names` are those of the inputs that are expected, the first of which may be given alone. */
export function byName(given: Inputs, names: readonly string[]): NamedTensorsLike {
  const isNamed = typeof given === "object" && given !== null && !Array.isArray(given) && !ArrayBuffer.isView(given);
  // A model's inputs may be called `data` and `shape` too.
  if (isNamed && (!hasData(given) || names.includes("shape"))) return given as NamedTensorsLike;
  if (names[0] === undefined) throw invalid("expected tensors by name");
  return { [names[0]]: given as TensorLike };
}

export function namesOf(ports: readonly { name: string }[]): string[] {
  return ports.map((port) => port.name);
}

/** Inputs that are well formed and within the limits. */
export type Checked = [name: string, tensor: Tensor][];

export function checked(given: Inputs, names: readonly string[] = []): Checked {
  const tensors: Checked = Object.entries(byName(given, names)).map(([name, value]) => {
    try {
      return [name, toTensor(value)];
    } catch (error) {
      throw within(`input '${name}'`, error);
    }
  });
  checkTotal(tensors);
  return tensors;
}

export function bytesOf(tensors: Checked): number {
  return tensors.reduce((sum, [, { dtype, shape }]) => sum + heldBytes(dtype, shape), 0);
}

export function checkTotal(tensors: Checked): void {
  checkBytes("the tensors of one call", bytesOf(tensors));
}

/** Copies tensors into the wasm. */
export function copyIn(tensors: Checked): native.Inputs {
  const inputs = new native.Inputs();
  for (const [name, { dtype, shape, data }] of tensors) {
    call(() => inputs.add(name, dtype, Uint32Array.from(shape), data));
  }
  return inputs;
}

export function fromEntries(entries: Entry[]): NamedTensors {
  return Object.fromEntries(entries.map(([name, dtype, shape, data]) => [name, { dtype, shape, data }]));
}
