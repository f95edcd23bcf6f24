// The built-in models. Their weights are random.

import type { Model, NamedTensors, Tensor } from "../library/index.ts";
import { load, readArrays } from "../library/index.ts";

/** Those that are files, each for one example, with known results. */
export const SAMPLES = {
  tagger: "Tagger: embedding, BiLSTM and head",
  decoder: "Decoder: a loop that ends on its data",
  "min-gru": "minGRU: a custom cell as a scan",
};
export type SampleName = keyof typeof SAMPLES;

export const BUILT_IN = { ...SAMPLES, LSTM: "LSTM: a state dict", GRU: "GRU: a state dict" };
export type BuiltInName = keyof typeof BUILT_IN;

export function sampleUrl(file: string): URL {
  return new URL(`../samples/${file}`, import.meta.url);
}

export interface Sample {
  model: Model;
  examples: Tensor[];
  expected: Tensor[];
}

export async function loadSample(name: SampleName): Promise<Sample> {
  const arrays = async (kind: string): Promise<Tensor[]> =>
    Object.values(await readArrays(sampleUrl(`${name}-${kind}.npz`)));
  const model = await load(sampleUrl(`${name}.onnx`));
  return { model, examples: await arrays("inputs"), expected: await arrays("expected") };
}

export async function collect(results: AsyncIterable<NamedTensors>): Promise<NamedTensors[]> {
  const all: NamedTensors[] = [];
  for await (const result of results) all.push(result);
  return all;
}
