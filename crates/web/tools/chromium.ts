// Starts the Chromium that `CHROMIUM` names, with a server beside it and no other network.

import { chromium, type Page } from "playwright-core";
import { type Mounts, serve } from "./server.ts";

const OFFLINE = [
  "--disable-background-networking",
  "--disable-component-update",
  "--disable-sync",
  "--disable-quic",
  "--no-first-run",
  "--host-resolver-rules=MAP * ~NOTFOUND , EXCLUDE 127.0.0.1",
];

export interface Browser {
  page: Page;
  origin: string;
  version: string;
  /** The page's uncaught errors, WebGPU's complaints, and requests for any other origin. */
  mishaps: string[];
  close(): Promise<void>;
}

/** With `hasGpu`, a machine that has no card gets a software adapter. */
export async function launch(mounts: Mounts, hasGpu = true): Promise<Browser> {
  const browser = await chromium.launch({
    executablePath: process.env.CHROMIUM ?? "",
    args: [...OFFLINE, hasGpu ? "--enable-unsafe-webgpu" : "--disable-gpu"],
  });
  const { server, origin } = await serve(mounts);
  const context = await browser.newContext({ permissions: ["clipboard-read", "clipboard-write"] });
  const page = await context.newPage();
  const mishaps: string[] = [];
  page.on("pageerror", (error) => mishaps.push(error.message));
  page.on("console", (message) => /WGSL|\[Invalid /.test(message.text()) && mishaps.push(message.text()));
  context.on("request", (request) => new URL(request.url()).origin === origin || mishaps.push(request.url()));
  page.setDefaultTimeout(300_000);
  const close = async (): Promise<void> => {
    await browser.close();
    server.close();
  };
  return { page, origin, version: browser.version(), mishaps, close };
}

/** Opens an empty page whose scripts can import these modules by name. */
export async function openBlank({ page, origin }: Browser, imports: Record<string, string>): Promise<void> {
  // The server's answer has the headers that make the clock fine, which a page from `setContent` would lack.
  await page.goto(`${origin}/build/tools/chromium.js`);
  await page.addScriptTag({ type: "importmap", content: JSON.stringify({ imports }) });
}

/** Calls a function that a module exports, in the page. */
export function callInPage<T>(page: Page, module: string, name: string, ...values: unknown[]): Promise<T> {
  // As text, since the compiler rewrites an `import` in a function to call a helper that the page lacks.
  const call = `module[${JSON.stringify(name)}](...${JSON.stringify(values)})`;
  return page.evaluate(`import(${JSON.stringify(module)}).then((module) => ${call})`);
}
