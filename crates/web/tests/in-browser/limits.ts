// Each limit of docs/browser.md. Nothing here takes the memory that it claims, so a late refusal would be another error.

import { load, readArrays, Session, Streams } from "unspool";
import { all, assert, assertEqual, assertRefused, bytesAt } from "./support.ts";

const LSTM = "/data/lstm.safetensors";
const LIMIT = "1073741824 bytes";
const MIB = 2 ** 20;

/** A response that never ends, and what became of it. */
function endless(headers: Record<string, string>): {
  response: Response;
  body: { sent: number; isCancelled: boolean };
} {
  const part = new Uint8Array(16 * MIB);
  const body = { sent: 0, isCancelled: false };
  const stream = new ReadableStream({
    pull(controller): void {
      body.sent += part.length;
      controller.enqueue(part);
    },
    cancel(): void {
      body.isCancelled = true;
    },
  });
  return { response: new Response(stream, { headers }), body };
}

function npyHeader(type: string, shape: string): Uint8Array {
  const header = `{'descr': '${type}', 'fortran_order': False, 'shape': (${shape}), }`;
  return Uint8Array.from(`\x93NUMPY\x01\x00${String.fromCharCode(header.length)}\x00${header}`, (own) =>
    own.charCodeAt(0),
  );
}

/** An npz file whose index gives its first array another unpacked size. */
async function claiming(size: number): Promise<Uint8Array> {
  const bytes = await bytesAt("/project/compressed.npz");
  const fields = new DataView(bytes.buffer);
  const index = fields.getUint32(bytes.length - 6, true);
  fields.setUint32(index + 24, size, true);
  return bytes;
}

export const limits: Record<string, () => Promise<void>> = {
  async "a file past the limit is refused, and its download ends"() {
    const blob = new Blob([new Uint8Array(MIB)]);
    for (const read of [load, readArrays]) {
      await assertRefused(() => read(new File(Array(1025).fill(blob), "huge")), "limit", "huge", LIMIT, "1074790400");
      await assertRefused(() => read(new ArrayBuffer(2 ** 30 + 1)), "limit", LIMIT, "1073741825");

      const declared = endless({ "content-length": "5000000000" });
      await assertRefused(() => read(declared.response), "limit", LIMIT, "5000000000");
      assert(declared.body.isCancelled && declared.body.sent <= 32 * MIB, JSON.stringify(declared.body));
      const undeclared = endless({});
      await assertRefused(() => read(undeclared.response), "limit", LIMIT, "1090519040");
      assert(undeclared.body.isCancelled, "the download goes on");
    }
  },

  async "arrays past the limits are refused by their headers"() {
    await assertRefused(() => readArrays(npyHeader("<f4", "2, 200000000")), "limit", LIMIT, "1600000000");
    await assertRefused(() => readArrays(npyHeader("|i1", "200000000,")), "limit", "int8", "1600000000");
    await assertRefused(() => readArrays(npyHeader("<f4", "0, 3000000000")), "limit", "2147483647", "3000000000");
    await assertRefused(() => readArrays(npyHeader("<f4", "1,".repeat(16))), "limit", "rank is 15, found 16");
    await assertRefused(() => readArrays(npyHeader("<f4", `${2 ** 28},`)), "damaged", "found 0");
    await assertRefused(async () => readArrays(await claiming(2 ** 31)), "limit", "unpacked", LIMIT);
    await assertRefused(async () => readArrays(await claiming(9)), "damaged", "'half'", "more than the 9 bytes");
  },

  async "inputs past the limits are refused before they are copied"() {
    const model = await load(LSTM);
    const session = await Session.create(model, { device: "cpu" });
    const bytes = new Int8Array(2 ** 27 + 1);
    await assertRefused(() => session.run(bytes), "limit", "'input'", LIMIT, "1073741832");
    await assertRefused(() => all(session.map([bytes])), "limit", "example 0", LIMIT);
    await assertRefused(() => load({ weight_ih_l0: bytes }), "limit", "'weight_ih_l0'", LIMIT);
    const half = bytes.subarray(0, 2 ** 26 + 1);
    await assertRefused(() => session.run({ input: half, h0: half }), "limit", "one call", LIMIT, "1073741840");
    const streams = await Streams.create(model, { device: "cpu" });
    const chunks = [[await streams.open(), half] as const, [await streams.open(), half] as const];
    await assertRefused(() => streams.advance(chunks), "limit", "one call", LIMIT);

    const row: number[] = Array(100_000).fill(0);
    await assertRefused(() => session.run(Array(100_000).fill(row)), "limit", "[100000, 100000]", LIMIT);
    const itself: number[] = [];
    itself.push(itself as never);
    await assertRefused(() => session.run(itself), "limit", "rank is 15");
    assertEqual((await session.run([[[1, 2, 3, 4]]])).output?.shape, [1, 1, 8]);
  },

  async "a number in an option is whole and within its limit"() {
    const model = await load(LSTM);
    const create = (options: object) => () => Session.create(model, { device: "cpu", ...options });
    await assertRefused(create({ maxTrips: Infinity }), "limit", "'maxTrips'", "9007199254740991", "Infinity");
    await assertRefused(create({ memoryBudget: 2 ** 33 }), "limit", "'memoryBudget'", "4294967296", "8589934592");
    for (const seed of [NaN, -1, 0.5]) await assertRefused(create({ seed }), "invalid", "'seed'", String(seed));
    await assertRefused(() => model.batch({ dims: { time: 2 ** 32 } }), "limit", "'dims'", "2147483647", "4294967296");
    await assertRefused(() => model.toOnnx({ opset: NaN }), "invalid", "'opset'", "NaN");
    await assertRefused(() => Streams.create(model, { state: [["h_n", "h0", 15]] }), "limit", "'state'", "14", "15");
    await create({ memoryBudget: 2 ** 32, maxTrips: Number.MAX_SAFE_INTEGER, seed: undefined })();
  },
};
