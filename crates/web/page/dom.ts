// Makes elements. Strings only ever become text nodes, so names from a model stay text.

import type { Timings } from "./protocol.ts";
import { rounded } from "./timing.ts";

export type Child = Node | string;

export function element<Tag extends keyof HTMLElementTagNameMap>(
  tag: Tag,
  attributes: Record<string, string>,
  ...children: Child[]
): HTMLElementTagNameMap[Tag] {
  const made = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  made.append(...children);
  return made;
}

export function byId<T extends HTMLElement = HTMLElement>(id: string): T {
  return document.getElementById(id) as T;
}

export function table(caption: string, headings: string[], rows: Child[][]): HTMLTableElement {
  const body = element("tbody", {});
  for (const row of rows) body.append(element("tr", {}, ...row.map((cell) => element("td", {}, cell))));
  const head = element("tr", {}, ...headings.map((heading) => element("th", { scope: "col" }, heading)));
  return element("table", {}, element("caption", {}, caption), element("thead", {}, head), body);
}

/** Bars for each device. Each group has a scale of its own. */
export function chart(caption: string, groups: Timings[]): HTMLElement {
  const grid = element("div", { class: "bars" });
  for (const { name, bars } of groups) {
    const longest = Math.max(...bars.map((bar) => bar.milliseconds));
    grid.append(element("span", { class: "group" }, name));
    for (const { kind, milliseconds } of bars) {
      const bar = element("span", { class: `bar ${kind}` });
      bar.style.width = `${(100 * milliseconds) / longest}%`;
      grid.append(
        element("span", {}, kind.toUpperCase()),
        bar,
        element("span", { class: "value" }, `${rounded(milliseconds)} ms`),
      );
    }
  }
  return element("figure", {}, element("figcaption", {}, caption), grid);
}

/** Calls `take` with the files that are chosen with an input, or dropped on its section. */
export function onFiles(input: HTMLInputElement, take: (files: File[]) => void): void {
  const section = input.closest("section") as HTMLElement;
  const highlight = (isTarget: boolean): unknown => input.parentElement?.classList.toggle("target", isTarget);
  const offer = (files: FileList | null | undefined): void => {
    if (files?.length && !input.matches(":disabled")) take([...files]);
  };
  input.addEventListener("change", () => {
    offer(input.files);
    // The same file may be chosen again.
    input.value = "";
  });
  section.addEventListener("dragover", () => highlight(true));
  section.addEventListener("dragleave", () => highlight(false));
  section.addEventListener("drop", (event) => {
    highlight(false);
    offer(event.dataTransfer?.files);
  });
}

export function download(name: string, content: Uint8Array<ArrayBuffer>): void {
  const href = URL.createObjectURL(new Blob([content]));
  element("a", { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}
