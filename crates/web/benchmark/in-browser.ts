// The races of the package and onnxruntime-web. Each contender's time includes its copies in and out.

import { findDevice, load, Session, type Tensor } from "unspool";
import { difference, seeded, TOLERANCE, uniform } from "../page/arrays.ts";
import { race } from "../page/timing.ts";

/** The part of onnxruntime-web that is used here. Only the benchmark installs it. */
interface Peer {
  env: { wasm: { numThreads: number } };
  Tensor: new (type: string, data: Tensor["data"], shape: number[]) => object;
  InferenceSession: {
    create(
      url: string,
      options: object,
    ): Promise<{
      run(inputs: Record<string, object>): Promise<Record<string, { data: Float32Array; dims: number[] }>>;
      release(): Promise<void>;
    }>;
  };
}

export interface Outcome {
  own: number;
  peer: number;
  /** How the peer did best. */
  note: string;
}

const ROUNDS = 3;
const BUCKET_SIZES = [1, 8, 16, 32, 64, 200];

async function importPeer(build: string): Promise<Peer> {
  const peer: Peer = await import(`/peer/ort.${build}.min.mjs`);
  peer.env.wasm.numThreads = 1;
  return peer;
}

function ensureClose(own: Tensor | undefined, peer: Tensor | undefined): void {
  const gap = difference(own, peer);
  if (!(gap <= TOLERANCE)) throw new Error(`the contenders differ by ${gap}`);
}

export async function adapter(): Promise<string> {
  return (await findDevice("gpu")).description;
}

/** `name` ends in the batch, steps, features and hidden size. */
export async function layer(name: string): Promise<Outcome> {
  const [batch = 0, steps = 0, features = 0] = name.replace(/.* /, "").split(",").map(Number);
  const input = uniform(seeded(), [steps, batch, features]);
  const url = `/models/${name}.onnx`;
  const session = await Session.create(await load(url), { device: "gpu" });
  const ort = await importPeer("webgpu");
  const onlyGpu = { executionProviders: ["webgpu"], extra: { session: { disable_cpu_ep_fallback: "1" } } };
  const other = await ort.InferenceSession.create(url, onlyGpu);

  const runOwn = async (): Promise<Tensor | undefined> => (await session.run(input)).output;
  const runPeer = async (): Promise<Tensor | undefined> => {
    const { output } = await other.run({ input: new ort.Tensor("float32", input.data, input.shape) });
    return output && { dtype: "float32", shape: output.dims, data: output.data };
  };
  ensureClose(await runOwn(), await runPeer());
  const [own = NaN, peer = NaN] = await race([runOwn, runPeer], ROUNDS);
  await Promise.all([session.dispose(), other.release()]);
  return { own, peer, note: "" };
}

/** 200 sentences, whose lengths are log-normal with a median of 18, as in the native benchmark. */
function sentences(): BigInt64Array[] {
  const random = seeded();
  return Array.from({ length: 200 }, () => {
    const normal = Math.sqrt(-2 * Math.log(1 - random())) * Math.cos(2 * Math.PI * random());
    return new BigInt64Array(Math.ceil(18 * Math.exp(0.6 * normal))).map(() => BigInt(Math.floor(10_000 * random())));
  });
}

export async function tagger(): Promise<Outcome> {
  const TAGS = 48;
  const examples = sentences();
  const model = (await load("/models/tagger.onnx")).batch({ ragged: ["time"] });
  const session = await Session.create(model, { device: "cpu" });
  const ort = await importPeer("wasm");
  const other = await ort.InferenceSession.create("/models/tagger-padded.onnx", { executionProviders: ["wasm"] });

  const runOwn = async (): Promise<(Tensor | undefined)[]> => {
    const results = [];
    for await (const { tags } of session.map(examples)) results.push(tags);
    return results;
  };
  const runPeer = async (bucketSize: number): Promise<Tensor[]> => {
    const results: Tensor[] = [];
    const longestFirst = [...examples.entries()].sort(([, a], [, b]) => b.length - a.length);
    for (let first = 0; first < examples.length; first += bucketSize) {
      const bucket = longestFirst.slice(first, first + bucketSize);
      const lengths = Int32Array.from(bucket, ([, words]) => words.length);
      const shape = [lengths[0] ?? 0, bucket.length];
      const padded = new BigInt64Array((lengths[0] ?? 0) * bucket.length);
      for (const [column, [, words]] of bucket.entries()) {
        for (let step = 0; step < words.length; step++) padded[step * bucket.length + column] = words[step] ?? 0n;
      }
      const inputs = {
        words: new ort.Tensor("int64", padded, shape),
        lengths: new ort.Tensor("int32", lengths, [bucket.length]),
      };
      const all = (await other.run(inputs)).tags?.data ?? new Float32Array();
      for (const [column, [number, { length }]] of bucket.entries()) {
        const data = new Float32Array(length * TAGS);
        for (let step = 0; step < length; step++) {
          const start = (step * bucket.length + column) * TAGS;
          data.set(all.subarray(start, start + TAGS), step * TAGS);
        }
        results[number] = { dtype: "float32", shape: [length, TAGS], data };
      }
    }
    return results;
  };

  const found = await runOwn();
  for (const size of BUCKET_SIZES) {
    for (const [number, wanted] of (await runPeer(size)).entries()) ensureClose(found[number], wanted);
  }
  const [own = NaN, ...peers] = await race([runOwn, ...BUCKET_SIZES.map((size) => () => runPeer(size))], ROUNDS);
  const peer = Math.min(...peers);
  return { own, peer, note: `, sorted buckets of ${BUCKET_SIZES[peers.indexOf(peer)]}` };
}
