/** How much room things need. The fonts are those of graph.css. */
import { DrawnBox } from "../../protocol";

export const HEADER = 26; // the height of an open box's title bar
export const TOGGLE = 24; // the width of the control that opens a box
export const STUB = 21; // below a box, where its shapes are written

const widths = new Map<string, number>();
let pen: OffscreenCanvasRenderingContext2D | undefined;

function textWidth(text: string, font: string): number {
  const key = `${font} ${text}`;
  if (!widths.has(key)) {
    const family = getComputedStyle(document.body).getPropertyValue("--jp-ui-font-family");
    pen ??= new OffscreenCanvas(1, 1).getContext("2d")!;
    pen.font = `${font} ${family || "system-ui, sans-serif"}`;
    widths.set(key, Math.ceil(pen.measureText(text).width));
  }
  return widths.get(key)!;
}

export const smallWidth = (text: string) => textWidth(text, "11px");
export const labelWidth = (text: string) => textWidth(text, "10px") + 6;
const titleWidth = (box: DrawnBox) => textWidth(box.title, "600 13px");

export function closedSize(box: DrawnBox): { width: number; height: number } {
  const text = Math.max(titleWidth(box), smallWidth(box.subtitle));
  const width = Math.max(text + 24 + (box.opens ? TOGGLE - 6 : 0), box.subtitle ? 120 : 76);
  return { width: 2 * Math.ceil(width / 2), height: box.subtitle ? 40 : 26 };
}

export function headerWidth(box: DrawnBox): number {
  return TOGGLE + titleWidth(box) + smallWidth(box.subtitle) + 20;
}
