// The package's one error type.

/** What went wrong, broadly. `bug` is a fault of Unspool's own. */
export type ErrorKind = "invalid" | "unsupported" | "limit" | "damaged" | "io" | "device" | "cancelled" | "bug";

/** Every failure, apart from an abort. Its message names the file, node or input. */
export class UnspoolError extends Error {
  override readonly name = "UnspoolError";
  readonly kind: ErrorKind;

  constructor(kind: ErrorKind, message: string) {
    super(message);
    this.kind = kind;
  }
}

/** Makes an `UnspoolError` of the `[kind, message]` that the wasm throws, and leaves anything else. */
export function translated(thrown: unknown): unknown {
  return Array.isArray(thrown) ? new UnspoolError(thrown[0], thrown[1]) : thrown;
}

/** Puts the place where an error arose before its message. */
export function within(place: string, error: unknown): unknown {
  return error instanceof UnspoolError ? new UnspoolError(error.kind, `${place}: ${error.message}`) : error;
}

export function invalid(message: string): UnspoolError {
  return new UnspoolError("invalid", message);
}

export function damaged(message: string): UnspoolError {
  return new UnspoolError("damaged", message);
}
