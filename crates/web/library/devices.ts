// Opens devices. All sessions share one GPU, and so its compiled kernels.

import { invalid, UnspoolError } from "./errors.ts";
import { callAsync, init } from "./native.ts";
import * as native from "./wasm/unspool.js";

/** `auto` is WebGPU where the browser has an adapter, and else the CPU. `reference` is slow, for checking. */
export type DeviceName = "auto" | "gpu" | "cpu" | "reference";

/** Where a session runs. */
export interface Device {
  readonly kind: "gpu" | "cpu";
  readonly description: string;
  /** Why `auto` did not take WebGPU. */
  readonly fallbackReason?: string;
}

export interface SessionOptions {
  device?: DeviceName;
  /** Holds weights as float16 on a GPU, and still sums in float32. */
  halfWeights?: boolean;
  /** The trips after which a loop ends in an error; 1,000,000 by default. */
  maxTrips?: number;
  /** The bytes that examples which run together may take; 256 MiB by default, and at most 4 GiB. */
  memoryBudget?: number;
  /** Decides the random numbers of a model that draws any. */
  seed?: number;
}

export interface Opened {
  readonly handle: native.Device;
  readonly device: Device;
}

const sharedGpu: { opening?: Promise<Opened>; opened?: Opened } = {};

function opened(kind: Device["kind"], handle: native.Device): Opened {
  return { handle, device: { kind, description: handle.describe() } };
}

async function openGpu(): Promise<Opened> {
  try {
    sharedGpu.opened = opened("gpu", await callAsync(() => native.Device.gpu()));
    return sharedGpu.opened;
  } catch (error) {
    delete sharedGpu.opening;
    throw error;
  }
}

/** A GPU that has failed stays so, and a bug may have left it locked. Later sessions then open it again. */
export function noteFailure(used: Opened, error: unknown): void {
  if (error instanceof UnspoolError && ["device", "bug"].includes(error.kind) && used === sharedGpu.opened) {
    delete sharedGpu.opening;
    delete sharedGpu.opened;
  }
}

export async function open(name: DeviceName): Promise<Opened> {
  await init();
  switch (name) {
    case "cpu":
      return opened("cpu", native.Device.cpu());
    case "reference":
      return opened("cpu", native.Device.reference());
    case "gpu":
      sharedGpu.opening ??= openGpu();
      return sharedGpu.opening;
    case "auto":
      return open("gpu").catch(async (error: Error): Promise<Opened> => {
        const { handle, device } = await open("cpu");
        return { handle, device: { ...device, fallbackReason: error.message } };
      });
    default:
      throw invalid(`expected the device auto, cpu, gpu or reference, found '${name}'`);
  }
}

/** The device that a session would take. */
export async function findDevice(name: DeviceName = "auto"): Promise<Device> {
  return (await open(name)).device;
}
