// As much of the zip format as NumPy's npz files use. The offsets are those of the format's records.

import { numberAt, text } from "./bytes.ts";
import { damaged } from "./errors.ts";

const FIRST_HEADER = 0x04034b50;
const END = 0x06054b50;
const END_BYTES = 22;
const ZIP64_LOCATOR = 0x07064b50;
const ZIP64_LOCATOR_BYTES = 20;

/** A file in an archive, as the index describes it. */
export interface Member {
  name: string;
  /** Once it is unpacked. */
  size: number;
  storedSize: number;
  isCompressed: boolean;
  checksum: number;
  /** Where its own header is. */
  header: number;
}

export function isZip(bytes: Uint8Array): boolean {
  return bytes.length >= 4 && [FIRST_HEADER, END].includes(numberAt(bytes, 0, 4));
}

/** NumPy writes no comment, so the record that leads to the index is at the very end. */
function findIndex(bytes: Uint8Array): { start: number; count: number } {
  const end = bytes.length - END_BYTES;
  if (end < 0 || numberAt(bytes, end, 4) !== END) throw damaged("not a whole npz file");
  const locator = end - ZIP64_LOCATOR_BYTES;
  if (locator < 0 || numberAt(bytes, locator, 4) !== ZIP64_LOCATOR) {
    return { start: numberAt(bytes, end + 16, 4), count: numberAt(bytes, end + 10, 2) };
  }
  // Only this record can count more than 65,535 files.
  const record = numberAt(bytes, locator + 8, 8);
  return { start: numberAt(bytes, record + 48, 8), count: numberAt(bytes, record + 32, 8) };
}

export function members(bytes: Uint8Array): Member[] {
  const { start, count } = findIndex(bytes);
  const all: Member[] = [];
  for (let entry = start; all.length < count; ) {
    const field = (offset: number, width: number): number => numberAt(bytes, entry + offset, width);
    const nameEnd = entry + 46 + field(28, 2);
    all.push({
      name: text(bytes.subarray(entry + 46, nameEnd)),
      size: field(24, 4),
      storedSize: field(20, 4),
      isCompressed: field(10, 2) !== 0,
      checksum: field(16, 4),
      header: field(42, 4),
    });
    // After the name come extra fields and a comment.
    entry = nameEnd + field(30, 2) + field(32, 2);
  }
  return all;
}

const CRC_TABLE = Int32Array.from({ length: 256 }, (_, byte) => {
  let crc = byte;
  for (let bit = 0; bit < 8; bit++) crc = (crc >>> 1) ^ (0xedb88320 & -(crc & 1));
  return crc;
});

function crc32(bytes: Uint8Array): number {
  return ~bytes.reduce((crc, byte) => (crc >>> 8) ^ (CRC_TABLE[(crc ^ byte) & 255] ?? 0), -1) >>> 0;
}

/** It stops at `size` bytes, so an index that understates a size cannot get round the limit. */
async function inflated(stored: Uint8Array, size: number): Promise<Uint8Array> {
  const content = new Uint8Array(size);
  let end = 0;
  const write = (part: Uint8Array): void => {
    content.set(part, end);
    end += part.length;
  };
  try {
    const parts = new Blob([stored.slice()]).stream().pipeThrough(new DecompressionStream("deflate-raw"));
    await parts.pipeTo(new WritableStream({ write }));
  } catch {
    throw damaged(`its compressed data is damaged, or holds more than the ${size} bytes that the index says`);
  }
  return content.subarray(0, end);
}

export async function contentOf(bytes: Uint8Array, member: Member): Promise<Uint8Array> {
  const { header, size } = member;
  const start = header + 30 + numberAt(bytes, header + 26, 2) + numberAt(bytes, header + 28, 2);
  const stored = bytes.subarray(start, start + member.storedSize);
  const content = member.isCompressed ? await inflated(stored, size) : stored;
  if (content.length !== size) throw damaged(`expected ${size} bytes, found ${content.length}`);
  if (crc32(content) !== member.checksum) throw damaged("its checksum is wrong");
  return content;
}
