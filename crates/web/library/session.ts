// Running a model on a device.

import { type Device, type Opened, open, type SessionOptions } from "./devices.ts";
import { invalid, translated, within } from "./errors.ts";
import { optionsAsJson } from "./limits.ts";
import { handleOf, type Model } from "./model.ts";
import { call } from "./native.ts";
import { type CallOptions, Queue } from "./queue.ts";
import {
  byName,
  bytesOf,
  type Checked,
  checked,
  copyIn,
  type Entry,
  fromEntries,
  type Inputs,
  type NamedTensors,
  type NamedTensorsLike,
  namesOf,
} from "./tensor.ts";
import * as native from "./wasm/unspool.js";

export interface Progress {
  /** The milliseconds since the call began. */
  elapsed: number;
  /** An estimate from 0 to 1. Unknown if a loop ends on its data. */
  fraction: number | undefined;
}

export interface RunOptions extends CallOptions {
  /** Called up to 20 times a second, once a call has taken 50 ms. */
  onProgress?: ((progress: Progress) => void) | undefined;
}

export interface MapOptions extends CallOptions {
  /** The inputs that all examples have in common. */
  shared?: NamedTensorsLike;
}

/** What a call did. On the CPU only `peakBytes` is counted. */
export interface Counters {
  dispatches: number;
  submits: number;
  readbacks: number;
  uploadedBytes: number;
  downloadedBytes: number;
  peakBytes: number;
}

type Examples = Iterable<Inputs> | AsyncIterable<Inputs>;

/** `map` reads no more examples ahead than this, and fewer if they take more bytes than that. */
const MAX_STRETCH = 1024;
const MAX_STRETCH_BYTES = 16 << 20;

function checkedExample(example: Inputs, names: string[], number: number): Checked {
  try {
    return checked(example, names);
  } catch (error) {
    throw within(`example ${number}`, error);
  }
}

/** Copies examples into the wasm, a stretch at a time. An error comes after the examples before it. */
async function* stretches(examples: Examples, names: string[]): AsyncGenerator<native.Inputs[]> {
  let stretch: native.Inputs[] = [];
  let bytes = 0;
  let number = 0;
  try {
    for await (const example of examples) {
      const tensors = checkedExample(example, names, number);
      stretch.push(copyIn(tensors));
      bytes += bytesOf(tensors);
      number += 1;
      if (stretch.length >= MAX_STRETCH || bytes >= MAX_STRETCH_BYTES) {
        yield stretch;
        stretch = [];
        bytes = 0;
      }
    }
  } catch (error) {
    yield stretch;
    throw error;
  }
  yield stretch;
}

/** Runs one model on one device, and keeps working memory between calls. Calls that overlap take turns. */
export class Session {
  readonly model: Model;
  readonly device: Device;
  readonly #queue: Queue<native.Session>;
  /** The wasm keeps this alive, so it must not refer to the session. */
  readonly #listener: Pick<RunOptions, "onProgress">;

  private constructor(model: Model, opened: Opened, options: string) {
    const listener: Pick<RunOptions, "onProgress"> = {};
    const report = (elapsed: number, fraction?: number): void => listener.onProgress?.({ elapsed, fraction });
    const handle = call(() => new native.Session(handleOf(model), opened.handle, options, report));
    this.model = model;
    this.device = opened.device;
    this.#queue = new Queue(handle, opened);
    this.#listener = listener;
  }

  static async create(model: Model, { device = "auto", ...options }: SessionOptions = {}): Promise<Session> {
    const json = optionsAsJson(options);
    return new Session(model, await open(device), json);
  }

  /** The outputs by name. The inputs are copied before this returns. */
  async run(given: Inputs, { signal, onProgress }: RunOptions = {}): Promise<NamedTensors> {
    const inputs = copyIn(checked(given, namesOf(this.model.inputs)));
    const run = async (session: native.Session): Promise<Entry[]> => {
      this.#listener.onProgress = onProgress;
      try {
        return await session.run(inputs);
      } finally {
        this.#listener.onProgress = undefined;
      }
    };
    return fromEntries(await this.#queue.add(run, signal));
  }

  /**
   * Each example's outputs, lazily and in order. An error comes after all the results before it.
   * If the model has a batch axis, examples leave it out and run together. Otherwise they run one by one.
   */
  map(examples: Examples, { shared = {}, signal }: MapOptions = {}): AsyncGenerator<NamedTensors, void> {
    const names = namesOf(this.model.inputs).filter((name) => !Object.hasOwn(shared, name));
    return this.model.batchLabel === null
      ? this.#oneByOne(examples, names, shared, signal)
      : this.#together(stretches(examples, names), shared, signal);
  }

  async *#oneByOne(
    examples: Examples,
    names: string[],
    shared: NamedTensorsLike,
    signal?: AbortSignal,
  ): AsyncGenerator<NamedTensors, void> {
    const run = async (example: Inputs): Promise<NamedTensors> => {
      const own = byName(example, names);
      const twice = Object.keys(own).find((name) => Object.hasOwn(shared, name));
      if (twice !== undefined) throw invalid(`input '${twice}' is given twice`);
      return this.run({ ...shared, ...own }, { signal });
    };
    let number = 0;
    for await (const example of examples) {
      yield run(example).catch((error: unknown) => {
        throw within(`example ${number}`, error);
      });
      number += 1;
    }
  }

  async *#together(
    all: AsyncIterable<native.Inputs[]>,
    shared: NamedTensorsLike,
    signal?: AbortSignal,
  ): AsyncGenerator<NamedTensors, void> {
    let done = 0;
    for await (const stretch of all) {
      let results: Entry[][] = [];
      const run = async (session: native.Session): Promise<void> => {
        const [own, error] = await session.map(done, stretch, copyIn(checked(shared)));
        results = own;
        if (error) throw translated(error);
      };
      try {
        await this.#queue.add(run, signal);
      } catch (error) {
        if (!signal?.aborted) yield* results.map(fromEntries);
        throw error;
      }
      for (const result of results) {
        signal?.throwIfAborted();
        yield fromEntries(result);
      }
      done += results.length;
    }
  }

  /** What the latest call did. */
  counters(): Promise<Counters> {
    return this.#queue.add((session) => JSON.parse(session.counters()));
  }

  /** Frees its memory after the calls so far, without waiting for the garbage collector. */
  dispose(): Promise<void> {
    return this.#queue.dispose();
  }
}
