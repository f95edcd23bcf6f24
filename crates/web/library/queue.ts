// Lets the calls on one session or one set of streams take turns, and aborts them.

import { noteFailure, type Opened } from "./devices.ts";
import { invalid, UnspoolError } from "./errors.ts";
import { callAsync } from "./native.ts";
import type { Canceller } from "./wasm/unspool.js";

export interface CallOptions {
  /** Makes the call fail with the signal's reason. Later calls are not affected. */
  signal?: AbortSignal | undefined;
}

interface Handle {
  canceller(): Canceller;
  free(): void;
}

export class Queue<H extends Handle> {
  readonly #handle: H;
  readonly #opened: Opened;
  readonly #canceller: Canceller;
  #latest: Promise<unknown> = Promise.resolve();
  #isDisposed = false;
  /** The wasm cannot unwind, so a bug leaves the handle borrowed for good. */
  #bug: UnspoolError | undefined;

  constructor(handle: H, opened: Opened) {
    this.#handle = handle;
    this.#opened = opened;
    this.#canceller = handle.canceller();
  }

  /** Runs `work` after all earlier calls. A call that is aborted too late to be stopped succeeds. */
  add<T>(work: (handle: H) => T | Promise<T>, signal?: AbortSignal): Promise<T> {
    return new Promise<T>((resolve, reject) => {
      if (this.#isDisposed) throw invalid("it has been disposed of");
      signal?.throwIfAborted();
      let hasStarted = false;
      const abort = (): void => (hasStarted ? this.#canceller.cancel() : reject(signal?.reason));
      signal?.addEventListener("abort", abort);
      this.#latest = this.#latest.then(async () => {
        try {
          signal?.throwIfAborted();
          if (this.#bug) throw this.#bug;
          hasStarted = true;
          const call = callAsync(() => work(this.#handle));
          // The wasm begins its call in a microtask, and then forgets any cancellation before that.
          queueMicrotask(() => signal?.aborted && abort());
          resolve(await call);
        } catch (error) {
          if (error instanceof UnspoolError && error.kind === "bug") this.#bug = error;
          noteFailure(this.#opened, error);
          reject(signal?.aborted ? signal.reason : error);
        } finally {
          signal?.removeEventListener("abort", abort);
        }
      });
    });
  }

  async dispose(): Promise<void> {
    if (this.#isDisposed || this.#bug) return;
    const freed = this.add((handle) => handle.free());
    this.#isDisposed = true;
    await freed;
  }
}
