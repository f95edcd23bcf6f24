// Reads files of arrays. The crate's reader of NumPy's would add a tenth to the wasm, while a bundler drops this if it
// is unused.

import { within } from "./errors.ts";
import { checkBytes } from "./limits.ts";
import { call, init } from "./native.ts";
import { isNpy, readNpy } from "./npy.ts";
import { type DownloadOptions, read, type Source, withinSource } from "./source.ts";
import { fromEntries, type NamedTensors, type Tensor } from "./tensor.ts";
import { read_safetensors } from "./wasm/unspool.js";
import { contentOf, isZip, members } from "./zip.ts";

async function readNpz(bytes: Uint8Array): Promise<NamedTensors> {
  const all = members(bytes);
  const unpacked = all.reduce((sum, member) => sum + member.size, 0);
  checkBytes("the unpacked arrays of a file", unpacked);
  const arrays: [string, Tensor][] = [];
  for (const member of all) {
    const name = member.name.replace(/\.npy$/, "");
    try {
      arrays.push([name, readNpy(await contentOf(bytes, member))]);
    } catch (error) {
      throw within(`array '${name}'`, error);
    }
  }
  return Object.fromEntries(arrays);
}

/** The arrays in an `.npz` or `.safetensors` file, or that of an `.npy` file under the name "". */
export async function readArrays(source: Source, options: DownloadOptions = {}): Promise<NamedTensors> {
  try {
    const bytes = await read(source, options);
    if (isNpy(bytes)) return { "": readNpy(bytes) };
    if (isZip(bytes)) return await readNpz(bytes);
    await init();
    return fromEntries(call(() => read_safetensors(bytes)));
  } catch (error) {
    throw withinSource(source, error);
  }
}
