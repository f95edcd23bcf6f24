// Gives jobs to the worker, and shows a section's progress and errors.

import { element } from "./dom.ts";
import type { Answer, Jobs, Request, Update } from "./protocol.ts";

const worker = new Worker(new URL("./worker.js", import.meta.url), { type: "module" });
const hasCrashed = new Promise<never>((_, reject) => {
  worker.onerror = (event) => reject(new Error(`the page's worker has failed: ${event.message ?? "it did not load"}`));
});

export function ask<Job extends keyof Jobs>(
  job: Job,
  request: Request<Job>,
  signal?: AbortSignal,
  report?: (text: string, fraction: number | undefined) => void,
): Promise<Answer<Job>> {
  const { port1, port2 } = new MessageChannel();
  signal?.addEventListener("abort", () => port1.postMessage("abort"));
  worker.postMessage({ job, request }, [port2]);
  const answer = new Promise<Answer<Job>>((resolve, reject) => {
    port1.onmessage = ({ data }: MessageEvent<Update<Answer<Job>>>) => {
      if ("answer" in data) resolve(data.answer);
      else if ("error" in data) reject(new Error(data.error));
      else report?.(data.text, data.fraction);
    };
  });
  return Promise.race([answer, hasCrashed]);
}

/** A section has one job at a time: a new one cancels the one before. */
export class Status {
  readonly #box: Element;
  readonly #message = element("p", { role: "status" });
  readonly #bar = element("progress", { "aria-label": "Progress", hidden: "" });
  readonly #cancel = element("button", { type: "button", hidden: "" }, "Cancel");
  #job: AbortController | undefined;

  constructor(section: HTMLElement) {
    this.#box = section.querySelector(".status") as Element;
    this.#box.append(this.#message, this.#bar, this.#cancel);
    this.#cancel.addEventListener("click", () => this.#end("Cancelled."));
  }

  say(text: string, hasFailed = false): void {
    this.#message.textContent = text;
    this.#box.classList.toggle("failed", hasFailed);
  }

  clear(): void {
    this.#end("");
  }

  #end(text: string, hasFailed = false): void {
    this.#job?.abort();
    this.#job = undefined;
    this.#bar.hidden = this.#cancel.hidden = true;
    this.say(text, hasFailed);
  }

  /** The answer, unless the job has failed or was cancelled. */
  async run<Job extends keyof Jobs>(job: Job, request: Request<Job>): Promise<Answer<Job> | undefined> {
    this.clear();
    this.#job = new AbortController();
    const { signal } = this.#job;
    const show = (text: string, fraction?: number): void => {
      if (signal.aborted) return;
      if (text !== this.#message.textContent) this.say(text);
      if (fraction === undefined) this.#bar.removeAttribute("value");
      else this.#bar.value = fraction;
    };
    show("Working…");
    this.#bar.hidden = this.#cancel.hidden = false;
    try {
      const answer = await ask(job, request, signal, show);
      if (signal.aborted) return undefined;
      this.clear();
      return answer;
    } catch (error) {
      if (!signal.aborted) this.#end((error as Error).message, true);
      return undefined;
    }
  }
}
