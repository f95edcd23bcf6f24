// Recurrent networks on WebGPU or wasm SIMD, batched automatically and exported to ONNX.

export { readArrays } from "./arrays.ts";
export { type Device, type DeviceName, findDevice, type SessionOptions } from "./devices.ts";
export { type ErrorKind, UnspoolError } from "./errors.ts";
export { type Batching, type ExportOptions, type LoadOptions, load, type Model, type Port } from "./model.ts";
export { init } from "./native.ts";
export type { CallOptions } from "./queue.ts";
export { type Counters, type MapOptions, type Progress, type RunOptions, Session } from "./session.ts";
export type { DownloadOptions, DownloadProgress, Source } from "./source.ts";
export { type Stream, type StreamOptions, Streams } from "./streams.ts";
export type { DType, Inputs, NamedTensors, NamedTensorsLike, Tensor, TensorLike, TypedArray } from "./tensor.ts";
