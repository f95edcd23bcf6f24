// Serves folders on the loopback address.

import { readFile } from "node:fs/promises";
import { createServer, type Server } from "node:http";
import type { AddressInfo } from "node:net";
import { extname, join, resolve, sep } from "node:path";

const TYPES: Record<string, string> = {
  ".css": "text/css",
  ".html": "text/html; charset=utf-8",
  ".js": "text/javascript",
  ".mjs": "text/javascript",
  ".wasm": "application/wasm",
};

/** These give a page a finer clock. */
const ISOLATION = { "cross-origin-opener-policy": "same-origin", "cross-origin-embedder-policy": "require-corp" };

/** For each start of a path, such as `/` or `/data/`, its folder. */
export type Mounts = Record<string, string>;

function fileAt(url: string, mounts: Mounts): string {
  const path = decodeURIComponent(new URL(url, "http://127.0.0.1").pathname).replace(/\/$/, "/index.html");
  const longestFirst = Object.entries(mounts).sort(([a], [b]) => b.length - a.length);
  const [start = "/", folder] = longestFirst.find(([own]) => path.startsWith(own)) ?? [];
  if (folder === undefined) throw new Error("no folder has it");
  const file = resolve(join(folder, path.slice(start.length)));
  if (!file.startsWith(resolve(folder) + sep)) throw new Error("it is outside its folder");
  return file;
}

/** Port 0 takes any that is free. */
export async function serve(mounts: Mounts, port = 0): Promise<{ server: Server; origin: string }> {
  const server = createServer(async (request, response) => {
    try {
      const file = fileAt(request.url ?? "/", mounts);
      const content = await readFile(file);
      const type = TYPES[extname(file)] ?? "application/octet-stream";
      response.writeHead(200, { "content-type": type, "content-length": content.length, ...ISOLATION }).end(content);
    } catch {
      response.writeHead(404).end("not found");
    }
  });
  await new Promise<void>((listening, failed) => server.once("error", failed).listen(port, "127.0.0.1", listening));
  return { server, origin: `http://127.0.0.1:${(server.address() as AddressInfo).port}` };
}
