// Models: loading, batching and exporting.

import { invalid } from "./errors.ts";
import { optionsAsJson } from "./limits.ts";
import { call, init } from "./native.ts";
import { type DownloadOptions, isSource, read, type Source, withinSource } from "./source.ts";
import { checked, copyIn, type DType, fromEntries, type NamedTensors, type NamedTensorsLike } from "./tensor.ts";
import * as native from "./wasm/unspool.js";

/** An input or an output. */
export interface Port {
  readonly name: string;
  readonly dtype: DType;
  /** For each axis its size, its label, or `null`. It is `null` itself if even the rank is open. */
  readonly axes: readonly (number | string | null)[] | null;
  readonly optional: boolean;
  /** The axes on which the examples of a batch can differ in size. */
  readonly raggedAxes: readonly number[];
  /** For an input that has each example's length: the label of the axis that it measures. */
  readonly lengthsOf: string | null;
  /** For an output that has each example's shape of another: the other's name. */
  readonly shapeOf: string | null;
}

export interface LoadOptions extends DownloadOptions {
  /** For a state dict: the module to take, if it has several. */
  prefix?: string;
  /** For a state dict: whether the batch axis comes before time. */
  batchFirst?: boolean;
  /** For the state dict of a plain RNN, which does not say. */
  nonlinearity?: "tanh" | "relu";
}

/** What differs between the examples of a batch. */
export interface Batching {
  /** The labels of the axes whose sizes differ between examples. */
  ragged?: readonly string[];
  /** The inputs that all examples have in common. */
  shared?: readonly string[];
  /** Fixes the sizes of labelled axes. */
  dims?: Readonly<Record<string, number>>;
}

export interface ExportOptions {
  opset?: number;
  /** For an input or output, a label for each axis that may vary, as in `{ x: { 0: "time" } }`. */
  dynamicAxes?: Readonly<Record<string, Readonly<Record<number, string>>>>;
  dims?: Readonly<Record<string, number>>;
  renameInputs?: Readonly<Record<string, string>>;
  renameOutputs?: Readonly<Record<string, string>>;
  renameParameters?: Readonly<Record<string, string>>;
  weights?: "initializers" | "inputs" | "inputs-with-defaults";
  /** Whether each node's doc string says which node of the loaded file it came from. */
  sourceLines?: boolean;
  foldConstants?: boolean;
  /** For a state dict: whether the file takes `lengths`. */
  lengths?: boolean;
  /** For a state dict: whether the file takes `h0` and `c0`. */
  initialState?: boolean;
}

const handles = new WeakMap<Model, native.Model>();

export function handleOf(model: Model): native.Model {
  const handle = handles.get(model);
  if (!handle) throw invalid("expected a model from `load` that has not been disposed of");
  return handle;
}

/** A program with its weights, as `load` gives it. Its sessions share those. */
export class Model {
  readonly inputs: readonly Port[];
  readonly outputs: readonly Port[];
  /**
   * The label of the axis along which it takes examples, or `null` if it is for one example.
   * @internal
   */
  readonly batchLabel: string | null;
  /** A file's `metadata_props`. */
  readonly metadata: Readonly<Record<string, string>>;
  readonly #operators: Readonly<Record<string, number>>;

  /** @internal */
  constructor(handle: native.Model) {
    handles.set(this, handle);
    const description = JSON.parse(handle.describe());
    this.inputs = description.inputs;
    this.outputs = description.outputs;
    this.batchLabel = description.batchLabel;
    this.metadata = description.metadata;
    this.#operators = description.operators;
  }

  /** A copy of its weights. */
  parameters(): NamedTensors {
    return fromEntries(call(() => handleOf(this).parameters()));
  }

  /** How often it has each operator. */
  operators(): Record<string, number> {
    return { ...this.#operators };
  }

  /** The program as text. */
  graph(): string {
    return call(() => handleOf(this).graph());
  }

  /** The model for a batch of what this one takes. */
  batch(batching: Batching = {}): Model {
    return new Model(call(() => handleOf(this).batch(optionsAsJson(batching))));
  }

  /** The content of an ONNX file. */
  toOnnx(options: ExportOptions = {}): Uint8Array<ArrayBuffer> {
    return call(() => handleOf(this).to_onnx(optionsAsJson(options))) as Uint8Array<ArrayBuffer>;
  }

  /** Frees its memory once its sessions are disposed of too, without waiting for the garbage collector. */
  dispose(): void {
    handles.get(this)?.free();
    handles.delete(this);
  }
}

/** Loads an ONNX or safetensors file from a URL, a response, a file or bytes, or a state dict from its tensors. */
export async function load(
  source: Source | NamedTensorsLike,
  { signal, onProgress, ...others }: LoadOptions = {},
): Promise<Model> {
  try {
    const options = optionsAsJson(others);
    signal?.throwIfAborted();
    const reading = isSource(source) ? read(source, { signal, onProgress }) : checked(source);
    const [content] = await Promise.all([reading, init()]);
    signal?.throwIfAborted();
    if (content instanceof Uint8Array) return new Model(call(() => native.Model.from_bytes(content, options)));
    return new Model(call(() => native.Model.from_state_dict(copyIn(content), options)));
  } catch (error) {
    throw withinSource(source, error);
  }
}
