// Holds the model and does the page's work, so that the page stays responsive.

import { findDevice, load, type Model, readArrays, type Tensor } from "../library/index.ts";
import { checkBytes } from "../library/limits.ts";
import { difference, isMadeUp, makeUp, stateDict } from "./arrays.ts";
import { checkDevice, timeOn } from "./checks.ts";
import type { Answer, Context, Jobs, Request, Update } from "./protocol.ts";
import { sampleUrl } from "./samples.ts";

let model: Model | undefined;

function present(): Model {
  if (!model) throw new Error("there is no model");
  return model;
}

function read({ source, prefix }: Request<"open">, { signal, report }: Context): Promise<Model> {
  if (source === "LSTM" || source === "GRU") return load(stateDict(source, 64, 128), { signal });
  return load(source instanceof File ? source : sampleUrl(`${source}.onnx`), {
    ...(prefix ? { prefix } : {}),
    signal,
    onProgress: ({ loaded, total }) => report("Loading…", total ? loaded / total : undefined),
  });
}

function firstValues({ dtype, data }: Tensor): string[] {
  const first = [...data.subarray(0, 4)];
  return first.map((value) => String(dtype.startsWith("float") ? Number(Number(value).toPrecision(3)) : value));
}

const jobs: { [Job in keyof Jobs]: (request: Request<Job>, context: Context) => Promise<Answer<Job>> } = {
  device: () => findDevice(),

  async open(request, context) {
    model?.dispose();
    model = undefined;
    model = await read(request, context);
    const { inputs, outputs, batchLabel } = model;
    const parameters = Object.entries(model.parameters()).map(([name, { dtype, shape }]) => ({ name, dtype, shape }));
    return { inputs, outputs, operators: model.operators(), parameters, isBatched: batchLabel !== null };
  },

  /** A lone array is the input that its file is named after, or else the first. */
  async readArrays(files, { signal }) {
    const bytes = files.reduce((sum, file) => sum + file.size, 0);
    checkBytes("the files of one drop", bytes);
    const names = present().inputs.map((port) => port.name);
    const all: [string, Tensor][] = [];
    for (const file of files) {
      const arrays = await readArrays(file, { signal });
      const stem = file.name.replace(/\.npy$/, "");
      const own = names.includes(stem) || files.length > 1 ? stem : (names[0] ?? stem);
      for (const [name, tensor] of Object.entries(arrays)) all.push([name || own, tensor]);
    }
    return Object.fromEntries(all);
  },

  async compare({ recipe, arrays }, context) {
    const missing = present().inputs.filter((port) => isMadeUp(port) && !Object.hasOwn(arrays, port.name));
    const inputs = { ...makeUp(missing, recipe), ...arrays };
    const hasGpu = (await findDevice()).kind === "gpu";
    const { outputs, first, later } = await timeOn(present(), hasGpu ? ["cpu", "gpu"] : ["cpu"], inputs, context);
    const [onCpu = {}, onGpu] = outputs;
    return {
      outputs: Object.entries(onCpu).map(([name, tensor]) => ({
        name,
        dtype: tensor.dtype,
        shape: tensor.shape,
        first: firstValues(tensor),
        difference: onGpu && difference(onGpu[name], tensor),
      })),
      timings: [
        { name: "The first call, which prepares the model", bars: first },
        { name: "The median of later calls", bars: later },
      ],
    };
  },

  async exportBatched(options) {
    if (present().batchLabel !== null) return present().toOnnx();
    const batched = present().batch(options);
    try {
      return batched.toOnnx();
    } finally {
      batched.dispose();
    }
  },

  check: (_, context) => checkDevice(context),
};

/** Jobs take turns, so that none changes another's model or spoils its timing. */
let latest: Promise<void> = Promise.resolve();

function start<Job extends keyof Jobs>(job: Job, request: Request<Job>, port: MessagePort): void {
  const controller = new AbortController();
  const send = (update: Update<Answer<Job>>): void => port.postMessage(update);
  const context: Context = { signal: controller.signal, report: (text, fraction) => send({ text, fraction }) };
  port.onmessage = () => controller.abort(new Error("Cancelled."));
  latest = latest.then(async () => {
    try {
      controller.signal.throwIfAborted();
      send({ answer: await jobs[job](request, context) });
    } catch (error) {
      send({ error: error instanceof Error ? error.message : String(error) });
    }
    port.close();
  });
}

self.onmessage = ({ data, ports: [port] }: MessageEvent) => port && start(data.job, data.request, port);
