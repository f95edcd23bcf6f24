// Reads a file from the network, the disk or memory, unless it is too large.

import { UnspoolError, within } from "./errors.ts";
import { checkBytes } from "./limits.ts";

export interface DownloadProgress {
  /** The bytes so far. */
  loaded: number;
  /** Unknown if the server does not say, or compresses the file. */
  total: number | undefined;
}

export interface DownloadOptions {
  signal?: AbortSignal | undefined;
  onProgress?: ((progress: DownloadProgress) => void) | undefined;
}

type Remote = string | URL | Response | Blob;
/** A file: its URL, a response that has it, a `File` or `Blob`, or its bytes. */
export type Source = Remote | ArrayBuffer | ArrayBufferView;

export function isSource(value: unknown): value is Source {
  const classes = [URL, Response, Blob, ArrayBuffer];
  return typeof value === "string" || ArrayBuffer.isView(value) || classes.some((own) => value instanceof own);
}

/** Puts a source's name before an error's message, if it has one. */
export function withinSource(source: unknown, error: unknown): unknown {
  if (typeof source === "string" || source instanceof URL) return within(String(source), error);
  if (source instanceof Response && source.url) return within(source.url, error);
  return source instanceof File ? within(source.name, error) : error;
}

async function open(source: Remote, signal: AbortSignal | undefined): Promise<[Response, number | undefined]> {
  if (source instanceof Blob) return [new Response(source), source.size];
  const response = source instanceof Response ? source : await fetch(source, { signal: signal ?? null });
  if (!response.ok) throw new UnspoolError("io", `the server answered with status ${response.status}`);
  const length = response.headers.has("content-encoding") ? null : response.headers.get("content-length");
  return [response, length === null ? undefined : Number(length)];
}

async function download(source: Remote, { signal, onProgress }: DownloadOptions): Promise<Uint8Array> {
  const parts: Uint8Array[] = [];
  let loaded = 0;
  const [response, total] = await open(source, signal);
  // An error in here also cancels the download.
  const collector = new WritableStream<Uint8Array>({
    start: async () => checkBytes("a file", total ?? 0),
    write(part: Uint8Array): void {
      loaded += part.length;
      checkBytes("a file", loaded);
      parts.push(part);
      onProgress?.({ loaded, total });
    },
  });
  await response.body?.pipeTo(collector, signal ? { signal } : {});
  const bytes = new Uint8Array(loaded);
  let end = 0;
  for (const part of parts) {
    bytes.set(part, end);
    end += part.length;
  }
  return bytes;
}

export async function read(source: Source, options: DownloadOptions): Promise<Uint8Array> {
  if (source instanceof ArrayBuffer) return read(new Uint8Array(source), options);
  if (ArrayBuffer.isView(source)) {
    checkBytes("a file", source.byteLength);
    return new Uint8Array(source.buffer, source.byteOffset, source.byteLength);
  }
  try {
    return await download(source, options);
  } catch (cause) {
    options.signal?.throwIfAborted();
    throw cause instanceof UnspoolError ? cause : new UnspoolError("io", `cannot read it: ${cause}`);
  }
}
