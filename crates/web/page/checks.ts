// The checks and the benchmark of the visitor's GPU, and their report.

import type { DeviceName, Inputs, Model, SessionOptions, Tensor } from "../library/index.ts";
import { findDevice, load, Session, Streams } from "../library/index.ts";
import { type Cell, difference, seeded, stateDict, TOLERANCE, uniform } from "./arrays.ts";
import type { Context, Findings, Timings } from "./protocol.ts";
import { collect, loadSample, SAMPLES, type SampleName } from "./samples.ts";
import { race, rounded } from "./timing.ts";

type Sizes = [batch: number, steps: number, features: number, hidden: number];

interface Check {
  name: string;
  tolerance?: number;
  /** Gives the largest difference from what is expected. */
  run(device: DeviceName, signal: AbortSignal): Promise<number>;
}

const TIMED: Sizes[] = [
  [1, 100, 64, 128],
  [32, 64, 128, 128],
];
/** Too slow for a software driver. */
const TIMED_ON_HARDWARE: Sizes[] = [[64, 100, 256, 256]];

async function withSession<T>(
  model: Model,
  options: SessionOptions,
  work: (session: Session) => Promise<T>,
): Promise<T> {
  const session = await Session.create(model, options);
  return work(session).finally(() => session.dispose());
}

function sample(name: SampleName): Check {
  const run: Check["run"] = async (device, signal) => {
    const { model, examples, expected } = await loadSample(name);
    const batched = model.batch({ ragged: ["time"] });
    const results = await withSession(batched, { device }, (session) => collect(session.map(examples, { signal })));
    return Math.max(...expected.map((wanted, index) => difference(Object.values(results[index] ?? {})[0], wanted)));
  };
  return { name: `${name}, batched`, run };
}

/** A ragged bidirectional layer, against the reference. */
function layer(cell: Cell, sizes: Sizes, { scale = 1, halfWeights = false } = {}): Check {
  const [batch, steps, features, hidden] = sizes;
  const run: Check["run"] = async (device, signal) => {
    const model = await load(stateDict(cell, features, hidden, true));
    const lengths = Array.from({ length: batch }, (_, index) => steps - ((7 * index) % steps));
    const inputs = { input: uniform(seeded(), [steps, batch, features], scale), lengths };
    const on = (options: SessionOptions) => withSession(model, options, (session) => session.run(inputs, { signal }));
    const found = await on({ device, halfWeights });
    const expected = Object.entries(await on({ device: "reference" }));
    return Math.max(...expected.map(([name, wanted]) => difference(found[name], wanted)));
  };
  const remark = halfWeights ? ", float16 weights" : scale > 1 ? ", large inputs" : "";
  // Float16 rounds each weight by up to 1 part in 2,048.
  return { name: `${cell} ${sizes}${remark}`, tolerance: halfWeights ? 2e-3 : TOLERANCE, run };
}

/** The last of a sequence's chunks, against the end of the known result for all of it. */
async function stream(device: DeviceName, signal: AbortSignal): Promise<number> {
  const { model, examples, expected } = await loadSample("min-gru");
  const rows = ({ dtype, shape: [all = 0, width = 0], data }: Tensor, from: number, to = all): Tensor => ({
    dtype,
    shape: [to - from, width],
    data: data.subarray(from * width, to * width),
  });
  const [input, wanted] = [examples[0], expected[0]] as [Tensor, Tensor];
  const streams = await Streams.create(model, { device });
  const own = await streams.open();
  await streams.advance([[own, rows(input, 0, 38)]], [], { signal });
  const [result] = await streams.advance([[own, rows(input, 38)]], ["states"], { signal });
  await streams.dispose();
  return difference(result?.states, rows(wanted, 38));
}

/** The layers' sizes reach the persistent kernel, the tiled one, odd edges, and many submits. */
const CHECKS: Check[] = [
  ...(Object.keys(SAMPLES) as SampleName[]).map(sample),
  { name: "min-gru, streamed", run: stream },
  layer("LSTM", [1, 1200, 8, 32]),
  layer("LSTM", [19, 12, 33, 150]),
  layer("GRU", [3, 40, 16, 64]),
  layer("GRU", [70, 6, 20, 131]),
  layer("RNN", [5, 20, 7, 9]),
  layer("LSTM", [4, 30, 16, 32], { scale: 100 }),
  layer("LSTM", [4, 30, 16, 32], { halfWeights: true }),
];

/** Runs a model on each device, and gives the time of the first call and the median of later ones. */
export async function timeOn(
  model: Model,
  devices: readonly ("gpu" | "cpu")[],
  inputs: Inputs,
  { signal, report }: Context,
): Promise<{ outputs: Record<string, Tensor>[]; first: Timings["bars"]; later: Timings["bars"] }> {
  const sessions: Session[] = [];
  try {
    const outputs = [];
    const first = [];
    for (const kind of devices) {
      const text = `Running on the ${kind.toUpperCase()}…`;
      report(text);
      const began = performance.now();
      const session = await Session.create(model, { device: kind });
      sessions.push(session);
      outputs.push(await session.run(inputs, { signal, onProgress: ({ fraction }) => report(text, fraction) }));
      first.push({ kind, milliseconds: performance.now() - began });
    }
    const calls = sessions.map((session) => () => session.run(inputs, { signal }));
    report("Timing…", 0);
    const medians = await race(calls, 3, (fraction) => report("Timing…", fraction));
    return { outputs, first, later: devices.map((kind, index) => ({ kind, milliseconds: medians[index] ?? NaN })) };
  } finally {
    await Promise.all(sessions.map((session) => session.dispose()));
  }
}

export async function checkDevice({ signal, report }: Context): Promise<Findings> {
  const { kind, description, fallbackReason } = await findDevice();
  const devices = kind === "gpu" ? (["cpu", "gpu"] as const) : (["cpu"] as const);
  const sizes = kind === "gpu" && !description.includes("software") ? [...TIMED, ...TIMED_ON_HARDWARE] : TIMED;
  const workloads = (["LSTM", "GRU"] as const).flatMap((cell) => sizes.map((own) => [cell, own] as const));
  const lines = [`Device: ${description}`, ...(fallbackReason ? [`No GPU: ${fallbackReason}`] : [])];
  lines.push(`Browser: ${navigator.userAgent}`, "", "Checks, with their relative differences:");

  let steps = 0;
  let failures = 0;
  /** A failure is a finding, and the rest goes on. */
  const attempt = async (name: string, work: () => Promise<string>): Promise<void> => {
    signal.throwIfAborted();
    report(`${name}…`, steps++ / (CHECKS.length + workloads.length));
    try {
      lines.push(`ok     ${name}: ${await work()}`);
    } catch (error) {
      signal.throwIfAborted();
      failures += 1;
      lines.push(`FAILED ${name}: ${(error as Error).message}`);
    }
  };
  const within = (found: number, tolerance = TOLERANCE): string => {
    if (found <= tolerance) return found.toExponential(1);
    throw new Error(`differs by ${found.toExponential(1)}, where ${tolerance} is allowed`);
  };

  for (const { name, run, tolerance } of CHECKS) {
    await attempt(name, async () => within(await run(kind, signal), tolerance));
  }
  lines.push("", "Median milliseconds, by batch, steps, features and hidden size:");
  const timings: Timings[] = [];
  for (const [cell, [batch, length, features, hidden]] of workloads) {
    const name = `${cell} ${[batch, length, features, hidden]}`;
    await attempt(name, async () => {
      const model = await load(stateDict(cell, features, hidden));
      const input = uniform(seeded(), [length, batch, features]);
      const { outputs, later } = await timeOn(model, devices, input, { signal, report: () => {} });
      within(difference(outputs.at(-1)?.output, outputs[0]?.output));
      timings.push({ name, bars: later });
      return later.map((bar) => `${bar.kind.toUpperCase()} ${rounded(bar.milliseconds)}`).join(", ");
    });
  }
  const where = kind === "gpu" ? "the GPU" : "the CPU, since there is no GPU";
  const verdict = `${steps - failures} of ${steps} passed on ${where}.`;
  return { verdict, hasPassed: failures === 0, report: [`Unspool: ${verdict}`, ...lines].join("\n"), timings };
}
