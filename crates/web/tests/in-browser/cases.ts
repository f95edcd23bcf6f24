// Tests of the installed package. Known results are PyTorch's and ONNX Runtime's.

import {
  type DeviceName,
  findDevice,
  load,
  type Model,
  type NamedTensors,
  readArrays,
  Session,
  Streams,
  type Tensor,
} from "unspool";
import { difference, seeded, uniform } from "../../page/arrays.ts";
import { limits } from "./limits.ts";
import { all, assert, assertClose, assertEqual, assertRefused, bytesAt, failure } from "./support.ts";

const LSTM = "/data/lstm.safetensors";

async function sample(name: string): Promise<{ batched: Model; examples: Tensor[]; expected: Tensor[] }> {
  const arrays = async (kind: string): Promise<Tensor[]> =>
    Object.values(await readArrays(`/samples/${name}-${kind}.npz`));
  const batched = (await load(`/samples/${name}.onnx`)).batch({ ragged: ["time"] });
  return { batched, examples: await arrays("inputs"), expected: await arrays("expected") };
}

async function checkSample(name: string, output: string, device: DeviceName): Promise<Session> {
  const { batched, examples, expected } = await sample(name);
  const session = await Session.create(batched, { device });
  const results = await all(session.map(examples));
  assertEqual(results.length, expected.length);
  for (const [index, result] of results.entries()) assertClose(result[output], expected[index], `example ${index}`);
  return session;
}

/** A zip64 file whose index has this many numbered entries for the first array of `npz`, whose name has five letters. */
function withCopies(npz: Uint8Array<ArrayBuffer>, count: number): Blob {
  const little = (number: number, width: number): Uint8Array<ArrayBuffer> =>
    Uint8Array.from({ length: width }, (_, at) => Math.floor(number / 256 ** at) % 256);
  const start = new DataView(npz.buffer).getUint32(npz.length - 6, true);
  const fields = npz.slice(start, start + 46).fill(0, 30, 34);
  const entryBytes = 46 + "00000.npy".length;
  const index = new Uint8Array(count * entryBytes);
  for (let number = 0; number < count; number++) {
    index.set(fields, number * entryBytes);
    index.set(new TextEncoder().encode(`${number}.npy`.padStart(9, "0")), number * entryBytes + 46);
  }
  const sizes = [count, count, index.length, start].map((number) => little(number, 8));
  const record = ["PK\x06\x06", little(44, 8), little(0, 12), ...sizes];
  const locator = ["PK\x06\x07", little(0, 4), little(start + index.length, 8), little(1, 4)];
  const end = npz.slice(-22).fill(255, 8, 12);
  return new Blob([npz.slice(0, start), index, ...record, ...locator, end]);
}

/** These run once on each device. */
export const onEachDevice: Record<string, (device: DeviceName) => Promise<void>> = {
  async "state dicts give PyTorch's results"(device) {
    const known = await readArrays("/data/results.safetensors");
    for (const prefix of ["lstm", "projected", "gru", "relu"]) {
      const model = await load("/data/modules.safetensors", {
        prefix,
        nonlinearity: prefix === "relu" ? "relu" : "tanh",
      });
      const session = await Session.create(model, { device });
      assertEqual(session.device.kind, device);
      const inputs = model.inputs.map(({ name }) => [name, known[`${prefix}.${name}`] ?? known[name]]);
      const outputs = await session.run(Object.fromEntries(inputs));
      for (const { name } of model.outputs) assertClose(outputs[name], known[`${prefix}.${name}`], `${prefix}.${name}`);
    }
  },

  async "a batched decoder spells each word as it does alone"(device) {
    await checkSample("decoder", "spelling", device);
  },

  async "a ragged tagger gives each sentence's tags"(device) {
    await checkSample("tagger", "tags", device);
  },

  async "a scan is compiled"(device) {
    const { dispatches } = await (await checkSample("min-gru", "states", device)).counters();
    assert(device === "cpu" || (dispatches > 0 && dispatches < 20), `200 steps took ${dispatches} dispatches`);
  },

  async "Silero VAD runs as streams, which can be saved and restored"(device) {
    const voices = await readArrays("/project/voices.npz");
    const model = await load("/published/silero-vad/model.onnx");
    const streams = await Streams.create(model, { device, state: [["stateN", "state", 1]], shared: { sr: 16000 } });
    const runs = await Promise.all(
      [0, 1].map(async (number) => {
        const [sound, speech] = [voices[`sound${number}`], voices[`speech${number}`]] as [Tensor, Tensor];
        return { stream: await streams.open(), sound, speech, found: [] as number[] };
      }),
    );
    for (let step = 0; step < 16; step++) {
      const live = runs.filter(({ speech }) => step < speech.data.length);
      const chunks = live.map(({ stream, sound }) => {
        return [stream, { shape: [1, 576], data: sound.data.subarray(576 * step, 576 * (step + 1)) }] as const;
      });
      const results = await streams.advance(chunks, ["output"]);
      for (const [index, run] of live.entries()) {
        run.found.push(Number(results[index]?.output?.data[0]));
        if (step !== 6) continue;
        const state = await streams.save(run.stream);
        await streams.close(run.stream);
        await assertRefused(() => streams.reset(run.stream), "invalid", "is closed");
        run.stream = await streams.open();
        await streams.restore(run.stream, state);
      }
    }
    for (const { speech, found } of runs) assertClose({ ...speech, data: Float32Array.from(found) }, speech, "speech");
  },

  async "an error in a list names its example, after the results before it"(device) {
    const { batched, examples, expected } = await sample("tagger");
    const session = await Session.create(batched, { device });
    const bad: [unknown, string][] = [
      [[3, 1000], "1000"],
      [[1, "two"], "found string"],
    ];
    for (const [example, word] of bad) {
      const results: NamedTensors[] = [];
      const list = [...examples.slice(0, 2), example as number[], ...examples];
      await assertRefused(() => all(session.map(list), results), "invalid", "example 2", word);
      assertEqual(results.length, 2);
      assertClose(results[1]?.tags, expected[1], "the result before");
    }
  },

  async "an abort stops a call that would never end, and the session goes on"(device) {
    const session = await Session.create(await load("/project/counter.onnx"), { device, maxTrips: 2 ** 50 });
    const controller = new AbortController();
    // From a timer, which only fires if the call lets events in.
    const onProgress = (): unknown => setTimeout(() => controller.abort("enough"));
    const endless = session.run({ x: [0], count: 2 ** 49 }, { signal: controller.signal, onProgress });
    const waiting = session.run({ x: [0], count: 2 ** 49 }, { signal: controller.signal });
    const next = session.run({ x: [1], count: 3 });
    assertEqual(await Promise.all([failure(() => endless), failure(() => waiting)]), ["enough", "enough"]);
    assertEqual([...((await next).y?.data ?? [])], [4]);
  },

  async "sessions overlap, and copy their inputs at once"(device) {
    const { batched, examples, expected } = await sample("decoder");
    const sessions = await Promise.all([0, 1].map(() => Session.create(batched, { device })));
    const calls = examples.map((example, index) => {
      const data = example.data.slice() as BigInt64Array;
      const call = sessions[index % 2]?.run({
        letters: { data, shape: [1, data.length] },
        time_lengths: [data.length],
      });
      data.fill(-99n);
      return call;
    });
    for (const [index, result] of (await Promise.all(calls)).entries()) {
      assertEqual(String(result?.spelling?.data), String(expected[index]?.data));
    }
  },
};

export const once: Record<string, () => Promise<void>> = {
  ...limits,

  async "auto takes WebGPU, and says so"() {
    const { device } = await Session.create(await load(LSTM));
    assert(device.kind === "gpu" && /^\w.*WebGPU/.test(device.description), JSON.stringify(device));
  },

  async "a download reports its progress, and can be aborted"() {
    const reports: [number, number | undefined][] = [];
    const url = "/samples/tagger.onnx";
    await load(url, { onProgress: ({ loaded, total }) => reports.push([loaded, total]) });
    const { length } = await bytesAt(url);
    assertEqual(reports.at(-1), [length, length]);
    const controller = new AbortController();
    assertEqual(
      await failure(() => load(url, { signal: controller.signal, onProgress: () => controller.abort(7) })),
      7,
    );
  },

  async "NumPy's files are read, unless they are damaged or big-endian"() {
    const { half, flag } = await readArrays("/project/compressed.npz");
    assertEqual([half?.dtype, half?.shape, [...(half?.data ?? [])]], ["float16", [1, 2], [1.5, -(2 ** -24)]]);
    assertEqual([flag?.dtype, flag?.shape, flag?.data[0]], ["bool", [], 1]);
    await assertRefused(() => readArrays("/data/fortran.npy"), "unsupported", ">u2");
    await assertRefused(() => readArrays("/data/objects.npy"), "unsupported", "|O");
    const changed = (await bytesAt("/data/batch.npz")).fill(7, 300, 304);
    await assertRefused(() => readArrays(changed), "damaged", "array 'input'", "checksum");
  },

  async "an npz file of more arrays than a plain zip file can count is read whole"() {
    const arrays = await readArrays(withCopies(await bytesAt("/data/batch.npz"), 66_000));
    assertEqual(Object.keys(arrays).length, 66_000);
    assertClose(arrays["65999"], (await readArrays("/data/batch.npz")).input, "the last array");
  },

  async "ports say what is ragged"() {
    const { batched } = await sample("decoder");
    const marks = [...batched.inputs, ...batched.outputs].map((port) => [
      port.raggedAxes,
      port.lengthsOf,
      port.shapeOf,
    ]);
    assertEqual(marks, [
      [[1], null, null],
      [[], "time", null],
      [[1], null, null],
      [[], null, "spelling"],
    ]);
  },

  async "an export can be loaded again"() {
    const { batched, examples, expected } = await sample("min-gru");
    const model = await load(batched.toOnnx({ opset: 18, renameOutputs: { states: "y" } }));
    const results = await all((await Session.create(model, { device: "cpu" })).map(examples));
    assertClose(results[3]?.y, expected[3], "the export");
  },

  async "map is lazy, numbers examples across stretches, and takes an unbatched model too"() {
    const model = await load(LSTM);
    const session = await Session.create(model, { device: "cpu" });
    async function* endless(): AsyncGenerator<number[][]> {
      for (let number = 0; ; number++) yield [number === 2500 ? [1, 2, 3] : [1, 2, 3, 4]];
    }
    const results: NamedTensors[] = [];
    await assertRefused(() => all(session.map(endless()), results), "invalid", "example 2500", "input");
    assertEqual(results.length, 2500);

    const counter = await Session.create(await load("/project/counter.onnx"), { device: "cpu" });
    const sums = await all(counter.map([[1], [5]], { shared: { count: 2 } }));
    assertEqual(
      sums.map(({ y }) => y?.data[0]),
      [3, 7],
    );
    const twice = counter.map([[1], { x: [5], count: 1 }], { shared: { count: 2 } });
    await assertRefused(() => all(twice), "invalid", "example 1", "'count' is given twice");
  },

  async "mistakes are errors with the library's words, and the module works afterwards"() {
    const whole = await bytesAt("/samples/tagger.onnx");
    await assertRefused(() => load(whole.subarray(0, 5000)), "damaged");
    await assertRefused(() => load(new File(["words"], "notes.onnx")), "damaged", "notes.onnx");
    await assertRefused(() => load("/missing.onnx"), "io", "/missing.onnx", "404");
    await assertRefused(() => load(whole, { prefix: "a" }), "invalid", "state dicts");
    await assertRefused(() => load("/data/modules.safetensors"), "invalid", "prefix");

    const model = await load(LSTM);
    await assertRefused(() => model.batch({ raged: [] } as object), "invalid", "raged", "ragged");
    await assertRefused(() => Session.create(model, { device: "tpu" as "cpu" }), "invalid", "tpu");
    const session = await Session.create(model, { device: "cpu" });
    const input = uniform(seeded(), [3, 1, 4]);
    const before = await session.run(input);
    await assertRefused(() => session.run({ inptu: input }), "invalid", "inptu");
    await assertRefused(() => session.run([[[1, 2, 3]]]), "invalid", "'input'", "[1, 1, 3]");
    await assertRefused(() => session.run([[1], [1, 2]]), "invalid", "'input'", "axis 1");
    await assertRefused(() => session.run({ ...input, shape: [2, 1, 4] }), "invalid", "'input'");
    await assertRefused(() => session.run({ ...input, shape: [-3, 1, 4] }), "invalid", "shape");
    await assertRefused(() => session.run({ ...input, dtype: "int64" }), "invalid", "Float32Array");
    // Its low 32 bits alone would be a valid length.
    await assertRefused(() => session.run({ input, lengths: [2 ** 32 + 1] }), "invalid", "4294967297");
    await assertRefused(() => session.run({ shape: [0, 2 ** 30, 4], data: new Float32Array() }), "limit", "too large");
    assertEqual(difference((await session.run(input)).output, before.output), 0);

    model.dispose();
    await assertRefused(() => model.graph(), "invalid", "disposed");
    await session.run(input);
    await session.dispose();
    await assertRefused(() => session.run(input), "invalid", "disposed");
  },

  async "a lost GPU is an error, and a new session opens it again"() {
    const model = await load(LSTM);
    const input = uniform(seeded(), [3, 1, 4]);
    const session = await Session.create(model, { device: "gpu" });
    const before = await session.run(input);
    // The package keeps its device to itself, so it is caught at its next use.
    const prototype = GPUDevice.prototype;
    const original = prototype.createCommandEncoder;
    prototype.createCommandEncoder = function (this: GPUDevice, ...values) {
      this.destroy();
      prototype.createCommandEncoder = original;
      return original.apply(this, values);
    };
    await assertRefused(() => session.run(input), "device", "GPU");
    const again = await Session.create(model, { device: "gpu" });
    assertClose((await again.run(input)).output, before.output, "the new session");
  },
};

export function names(): { onEachDevice: string[]; once: string[] } {
  return { onEachDevice: Object.keys(onEachDevice), once: Object.keys(once) };
}

export function run(name: string, device: DeviceName): Promise<void> | undefined {
  return (onEachDevice[name] ?? once[name])?.(device);
}

export async function withoutAnAdapter(): Promise<void> {
  await checkSample("min-gru", "states", "auto");
  const session = await checkSample("tagger", "tags", "auto");
  assertEqual([session.device.kind, session.device.fallbackReason?.includes("no GPU adapter")], ["cpu", true]);
  await assertRefused(() => findDevice("gpu"), "device", "no GPU adapter");
}

/** wgpu panics if a write throws, and lets what a submit throws pass through the wasm. */
export async function afterBugs(): Promise<void> {
  const input = uniform(seeded(), [3, 1, 4]);
  const start = async (): Promise<Session> => Session.create(await load(LSTM), { device: "gpu" });
  const before = await (await start()).run(input);
  for (const method of ["writeBuffer", "submit"]) {
    const session = await start();
    const original = Reflect.get(GPUQueue.prototype, method);
    Reflect.set(GPUQueue.prototype, method, () => assert(false, "on purpose"));
    await assertRefused(() => session.run(input), "bug", "on purpose");
    Reflect.set(GPUQueue.prototype, method, original);
    await assertRefused(() => session.run(input), "bug", "on purpose");
    assertClose((await (await start()).run(input)).output, before.output, "a new session");
  }
}

/** Says for each of ONNX's operator tests that fails how it does. */
export async function operatorTests(cases: string[], device: DeviceName): Promise<string[]> {
  const failures: string[] = [];
  for (const name of cases) {
    try {
      const model = await load(`/operators/${name}/model.onnx`);
      const session = await Session.create(model, { device });
      const outputs = await session.run(await readArrays(`/operators/${name}/inputs-0.npz`));
      for (const [output, wanted] of Object.entries(await readArrays(`/operators/${name}/expected-0.npz`))) {
        const gap = difference(outputs[output], wanted);
        assert(gap <= (wanted.dtype === "float16" ? 2e-3 : 1e-3), `'${output}' differs by ${gap}`);
      }
      await session.dispose();
      model.dispose();
    } catch (error) {
      failures.push(`${name}: ${error instanceof Error && "kind" in error ? `${error.kind}: ` : ""}${error}`);
    }
  }
  return failures;
}
