// Reads a model's file from the network or the disk.

import { UnspoolError } from "./errors.ts";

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

export type Remote = string | URL | Response | Blob;

/** The name by which errors know a source, if it has one. */
export function nameOf(source: Remote): string | undefined {
  if (source instanceof Response) return source.url || undefined;
  if (source instanceof Blob) return source instanceof File ? source.name : undefined;
  return String(source);
}

async function open(source: Remote, signal: AbortSignal | undefined): Promise<[Response, number | undefined]> {
  if (source instanceof Blob) return [new Response(source), source.size];
  const response = source instanceof Response ? source : await fetch(source, { signal: signal ?? null });
  if (!response.ok) throw new UnspoolError("io", `the server answered with status ${response.status}`);
  const length = response.headers.has("content-encoding") ? null : response.headers.get("content-length");
  return [response, length === null ? undefined : Number(length)];
}

export async function download(source: Remote, { signal, onProgress }: DownloadOptions): Promise<Uint8Array> {
  const parts: Uint8Array<ArrayBuffer>[] = [];
  let loaded = 0;
  try {
    const [response, total] = await open(source, signal);
    const collector = new WritableStream<Uint8Array<ArrayBuffer>>({
      write(part: Uint8Array<ArrayBuffer>): void {
        parts.push(part);
        loaded += part.length;
        onProgress?.({ loaded, total });
      },
    });
    await response.body?.pipeTo(collector, signal ? { signal } : {});
  } catch (cause) {
    signal?.throwIfAborted();
    throw cause instanceof UnspoolError ? cause : new UnspoolError("io", `cannot read it: ${cause}`);
  }
  const bytes = new Uint8Array(loaded);
  let end = 0;
  for (const part of parts) {
    bytes.set(part, end);
    end += part.length;
  }
  return bytes;
}
