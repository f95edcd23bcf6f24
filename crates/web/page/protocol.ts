// What the page and its worker say to each other. All work on a model is the worker's.

import type { Device, NamedTensors, Port, Tensor } from "../library/index.ts";
import type { Recipe } from "./arrays.ts";
import type { BuiltInName } from "./samples.ts";

export interface Context {
  signal: AbortSignal;
  /** Says what is being done, and which part of the job is over if that is known. */
  report(text: string, fraction?: number): void;
}

export type Outline = Pick<Tensor, "dtype" | "shape"> & { name: string };

export interface Summary {
  inputs: readonly Port[];
  outputs: readonly Port[];
  parameters: Outline[];
  operators: Readonly<Record<string, number>>;
  isBatched: boolean;
}

/** One workload's milliseconds on each device. */
export interface Timings {
  name: string;
  bars: { kind: Device["kind"]; milliseconds: number }[];
}

export interface Comparison {
  /** `difference` is the GPU's from the CPU, if there is a GPU. */
  outputs: (Outline & { first: string[]; difference: number | undefined })[];
  timings: Timings[];
}

export interface Findings {
  verdict: string;
  hasPassed: boolean;
  report: string;
  timings: Timings[];
}

export interface Jobs {
  device(request: null): Device;
  open(request: { source: File | BuiltInName; prefix: string }): Summary;
  readArrays(request: File[]): NamedTensors;
  compare(request: { recipe: Recipe; arrays: NamedTensors }): Comparison;
  exportBatched(request: { ragged: string[]; shared: string[] }): Uint8Array<ArrayBuffer>;
  check(request: null): Findings;
}

export type Request<Job extends keyof Jobs> = Parameters<Jobs[Job]>[0];
export type Answer<Job extends keyof Jobs> = ReturnType<Jobs[Job]>;

/** Each job has a port of its own. The worker sends these on it, and any message from the page aborts the job. */
export type Update<T> = { text: string; fraction: number | undefined } | { answer: T } | { error: string };
