// Many sequences that arrive in chunks, with their state kept on the device between calls.

import { type Device, type Opened, open, type SessionOptions } from "./devices.ts";
import { invalid } from "./errors.ts";
import { optionAsJson, optionsAsJson } from "./limits.ts";
import { handleOf, type Model, type Port } from "./model.ts";
import { call } from "./native.ts";
import { type CallOptions, Queue } from "./queue.ts";
import {
  checked,
  checkTotal,
  copyIn,
  type Entry,
  fromEntries,
  type Inputs,
  type NamedTensors,
  type NamedTensorsLike,
  namesOf,
} from "./tensor.ts";
import * as native from "./wasm/unspool.js";

export interface StreamOptions extends SessionOptions {
  /** Feeds outputs to inputs of the next call. Without any, the state is found in the model. */
  state?: readonly (readonly [output: string, input: string, batchAxis?: number])[];
  /** Gives inputs one value for all streams and calls. */
  shared?: NamedTensorsLike;
}

/** Names one open stream. */
export class Stream {
  /** @internal */
  readonly handle: native.Stream;

  /** @internal */
  constructor(handle: native.Stream) {
    this.handle = handle;
  }
}

function streamHandle(stream: Stream): native.Stream {
  if (!(stream instanceof Stream)) throw invalid("expected a stream from `await streams.open()`");
  return stream.handle;
}

/** Results do not depend on how a sequence is cut into chunks, or on which other streams share a call. */
export class Streams {
  readonly device: Device;
  /** What each chunk has. */
  readonly inputs: readonly Port[];
  /** What a call can give for each chunk. */
  readonly outputs: readonly Port[];
  readonly #queue: Queue<native.Streams>;

  private constructor(handle: native.Streams, opened: Opened) {
    const ports = JSON.parse(handle.describe());
    this.device = opened.device;
    this.inputs = ports.inputs;
    this.outputs = ports.outputs;
    this.#queue = new Queue(handle, opened);
  }

  static async create(
    model: Model,
    { device = "auto", state = [], shared = {}, ...others }: StreamOptions = {},
  ): Promise<Streams> {
    const options = optionsAsJson(others);
    const triples = state.map(([output, input, batchAxis]) => [output, input, batchAxis ?? null]);
    const named = optionAsJson("state", triples);
    const opened = await open(device);
    const fixed = copyIn(checked(shared));
    const handle = call(() => new native.Streams(handleOf(model), opened.handle, options, named, fixed));
    return new Streams(handle, opened);
  }

  /** Starts a stream. */
  open(): Promise<Stream> {
    return this.#queue.add((streams) => new Stream(streams.open()));
  }

  /** Puts a stream back at its start. */
  reset(stream: Stream): Promise<void> {
    return this.#queue.add((streams) => streams.reset(streamHandle(stream)));
  }

  /** Ends a stream, and frees its slot. */
  close(stream: Stream): Promise<void> {
    return this.#queue.add((streams) => streams.close(streamHandle(stream)));
  }

  /** A copy of a stream's state. */
  async save(stream: Stream, { signal }: CallOptions = {}): Promise<NamedTensors> {
    return fromEntries(await this.#queue.add((streams) => streams.save(streamHandle(stream)), signal));
  }

  /** Replaces a stream's state by one that was saved, from any stream of the same model on any device. */
  async restore(stream: Stream, state: NamedTensorsLike): Promise<void> {
    const tensors = copyIn(checked(state));
    await this.#queue.add((streams) => streams.restore(streamHandle(stream), tensors));
  }

  /**
   * Advances some streams, each by a chunk of its own length, in one batch. Gives these `outputs` for each chunk,
   * and reads back nothing else. A call that fails or is aborted leaves every stream as it was.
   */
  async advance(
    chunks: Iterable<readonly [Stream, Inputs]>,
    outputs: readonly string[] = this.outputs.map((port) => port.name),
    { signal }: CallOptions = {},
  ): Promise<NamedTensors[]> {
    const all = [...chunks];
    const handles = all.map(([stream]) => streamHandle(stream).copy());
    const tensors = all.map(([, chunk]) => checked(chunk, namesOf(this.inputs)));
    checkTotal(tensors.flat());
    const inputs = tensors.map(copyIn);
    const names = outputs.map(String);
    const results: Entry[][] = await this.#queue.add((streams) => streams.advance(handles, inputs, names), signal);
    return results.map(fromEntries);
  }

  /** Frees its memory after the calls so far, without waiting for the garbage collector. */
  dispose(): Promise<void> {
    return this.#queue.dispose();
  }
}
