// Recurrent networks on WebGPU or wasm SIMD, batched automatically and exported to ONNX.

export { type Device, type DeviceName, findDevice, type SessionOptions } from "./devices.ts";
export type { DownloadProgress } from "./download.ts";
export { type ErrorKind, UnspoolError } from "./errors.ts";
export { type BatchOptions, type ExportOptions, type LoadOptions, load, Model, type Port } from "./model.ts";
export { init } from "./native.ts";
export { readArrays } from "./numpy.ts";
export type { CallOptions } from "./queue.ts";
export { type Counters, type MapOptions, type Progress, type RunOptions, Session } from "./session.ts";
export { Stream, type StreamOptions, Streams } from "./streams.ts";
export type {
  DType,
  Given,
  Named,
  Tensor,
  TensorLike,
  Tensors,
  TypedArray,
} from "./tensor.ts";
