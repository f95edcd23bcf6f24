// Made-up tensors, and comparing results.

import type { NamedTensors, NamedTensorsLike, Port, Tensor, TensorLike } from "../library/index.ts";
import { checkBytes, count, heldBytes } from "../library/limits.ts";

export type Random = () => number;

/** Seeded numbers from 0 to 1, by Marsaglia's xorshift. */
export function seeded(): Random {
  let state = 2463534242;
  return () => {
    state ^= state << 13;
    state ^= state >>> 17;
    state ^= state << 5;
    return (state >>> 0) / 2 ** 32;
  };
}

export function uniform(random: Random, shape: number[], scale = 1): Tensor {
  const data = new Float32Array(count(shape)).map(() => (2 * random() - 1) * scale);
  return { dtype: "float32", shape, data };
}

const GATES = { LSTM: 4, GRU: 3, RNN: 1 };
export type Cell = keyof typeof GATES;

/** The random state dict of a recurrent layer. */
export function stateDict(cell: Cell, features: number, hidden: number, isBidirectional = false): NamedTensorsLike {
  const random = seeded();
  const rows = GATES[cell] * hidden;
  const shapes = { weight_ih: [rows, features], weight_hh: [rows, hidden], bias_ih: [rows], bias_hh: [rows] };
  const weights: NamedTensors = {};
  for (const suffix of isBidirectional ? ["_l0", "_l0_reverse"] : ["_l0"]) {
    for (const [name, shape] of Object.entries(shapes)) weights[name + suffix] = uniform(random, shape, hidden ** -0.5);
  }
  return weights;
}

/** What the visitor chooses about made-up inputs: the sizes of open axes, and the values of scalars. */
export interface Recipe {
  sizes: Map<string, number>;
  scalars: Map<string, number>;
}

/** Each axis's size, or the name under which a recipe has it. */
export function axesOf(port: Port): (number | string)[] {
  return (port.axes ?? []).map((axis, index) => axis ?? `${port.name}, axis ${index}`);
}

export function isMadeUp(port: Port): boolean {
  return !port.optional;
}

export function defaultRecipe(ports: readonly Port[]): Recipe {
  const recipe: Recipe = { sizes: new Map(), scalars: new Map() };
  for (const port of ports.filter(isMadeUp)) {
    if (port.axes?.length === 0) recipe.scalars.set(port.name, 1);
    for (const axis of axesOf(port)) {
      if (typeof axis === "string") recipe.sizes.set(axis, /batch/i.test(axis) ? 4 : 32);
    }
  }
  return recipe;
}

function shapeOf(port: Port, { sizes }: Recipe): number[] {
  if (port.axes === null) throw new Error(`input '${port.name}' has no declared rank, so drop an array for it`);
  return axesOf(port).map((axis) => (typeof axis === "number" ? axis : (sizes.get(axis) ?? 1)));
}

/** A tensor for each port. Sizes that the package would refuse are refused before any is made. */
export function makeUp(ports: readonly Port[], recipe: Recipe): NamedTensorsLike {
  const bytes = ports.reduce((sum, port) => sum + heldBytes(port.dtype, shapeOf(port, recipe)), 0);
  checkBytes("made-up inputs", bytes);
  const random = seeded();
  return Object.fromEntries(ports.map((port) => [port.name, madeUp(port, recipe, random)]));
}

function madeUp(port: Port, recipe: Recipe, random: Random): TensorLike {
  const scalar = recipe.scalars.get(port.name);
  if (scalar !== undefined) return scalar;
  const shape = shapeOf(port, recipe);
  if (port.dtype.startsWith("float")) return uniform(random, shape);
  // Lengths are spread over their axis. Other integers are 0 or 1, which any table has.
  const longest = port.lengthsOf === null ? undefined : recipe.sizes.get(port.lengthsOf);
  const total = count(shape);
  const value = (_: number, index: number): number =>
    longest === undefined ? Math.round(random()) : longest - Math.floor((index * longest) / total);
  if (port.dtype === "bool") return { dtype: "bool", shape, data: new Uint8Array(total).map(value) };
  return { shape, data: new Int32Array(total).map(value) };
}

/**
 * The largest difference, relative to the largest expected magnitude. It is infinite if the shapes differ, an
 * integer does, or a value is finite in only one.
 */
export function difference(found: Tensor | undefined, expected: Tensor | undefined): number {
  if (!found || !expected || String(found.shape) !== String(expected.shape)) return Infinity;
  let largest = 0;
  let scale = 0;
  for (const [index, wanted] of expected.data.entries()) {
    const own = found.data[index];
    if (Number.isFinite(wanted)) scale = Math.max(scale, Math.abs(Number(wanted)));
    if (own === wanted || Object.is(own, wanted)) continue;
    const gap = Math.abs(Number(own) - Number(wanted));
    if (!expected.dtype.startsWith("float") || !Number.isFinite(gap)) return Infinity;
    largest = Math.max(largest, gap);
  }
  return largest === 0 ? 0 : largest / scale;
}

/** What float32 in another order of summing stays within. */
export const TOLERANCE = 1e-4;
