/** Everything in view, in one system of coordinates. */
import { ElkPoint } from "elkjs/lib/elk-api.js";
import { Engine } from "./engine";
import { layOut, Level, Rect } from "./level";
import { connect, Item, Wire } from "./scene";

const BEND = 6;

export interface Placed extends Rect {
  item: Item;
  labels: { text: string; x: number }[];
}

export interface Edge {
  wire: Wire;
  line: string;
  /** Empty where the wire goes on into an open box, or out of one. */
  arrow: string;
}

export interface Picture extends Rect {
  /** By id, each before those inside it. */
  boxes: Map<string, Placed>;
  edges: Edge[];
}

export async function pictureOf(root: Item, withArithmetic: boolean, engine: Engine) {
  connect(root, withArithmetic);
  const level = await layOut(root, engine);
  const { width, height } = level;
  const picture: Picture = { x: 0, y: 0, width, height, boxes: new Map(), edges: [] };
  place(level, 0, 0, picture);
  return picture;
}

function place(level: Level, left: number, top: number, picture: Picture): void {
  for (const { item, rect, inside, labels } of level.children) {
    const [x, y] = [left + rect.x, top + rect.y];
    const known = labels.filter(({ text }) => text !== "?");
    picture.boxes.set(item.box.id, { ...rect, x, y, item, labels: known });
    if (inside) place(inside, x, y, picture);
  }
  for (const { wire, points } of level.routes) {
    const moved = points.map(({ x, y }) => ({ x: left + x, y: top + y }));
    const end = moved.at(-1)!;
    const hasArrow = !!wire.to && !wire.to.children.length;
    const arrow = hasArrow ? `M${pointText(end)}l-3.5,-6h7z` : "";
    if (hasArrow) end.y -= 4;
    picture.edges.push({ wire, line: rounded(moved), arrow });
  }
}

function rounded(points: ElkPoint[]): string {
  const pieces = points.map((point, index) => {
    const [before, after] = [points[index - 1], points[index + 1]];
    if (!before || !after) return `${before ? "L" : "M"}${pointText(point)}`;
    return `L${towards(point, before)}Q${pointText(point)} ${towards(point, after)}`;
  });
  return pieces.join("");
}

function towards({ x, y }: ElkPoint, other: ElkPoint): string {
  const share = Math.min(BEND / Math.hypot(other.x - x, other.y - y), 0.5);
  return pointText({ x: x + (other.x - x) * share, y: y + (other.y - y) * share });
}

function pointText({ x, y }: ElkPoint): string {
  return `${x.toFixed(1)},${y.toFixed(1)}`;
}
