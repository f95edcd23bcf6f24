// Interleaved timing.

/** Each turn is about this long, so that quick calls are timed warm. */
const TURN_MS = 150;

/** Lets contenders take turns, and gives each one's median in milliseconds. They must have run once before. */
export async function race(
  contenders: readonly (() => Promise<unknown>)[],
  rounds: number,
  onRound: (fraction: number) => void = () => {},
): Promise<number[]> {
  const all = contenders.map((call) => ({ call, times: [] as number[] }));
  for (let round = 0; round < rounds; round++) {
    for (const { call, times } of all) {
      const turnBegan = performance.now();
      do {
        const began = performance.now();
        await call();
        times.push(performance.now() - began);
      } while (performance.now() - turnBegan < TURN_MS);
    }
    onRound((round + 1) / rounds);
  }
  return all.map(({ times }) => times.sort((a, b) => a - b)[times.length >> 1] ?? NaN);
}

/** With three digits or so. */
export function rounded(value: number): string {
  return value.toFixed(value < 10 ? 2 : value < 100 ? 1 : 0);
}
