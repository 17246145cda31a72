/** The boxes in view and the wires between them, before any has a place. */
import { DrawnBox } from "../../protocol";

const MAX_SHAPES = 3; // under one box
const MAX_ARROWS = 8; // into one box; more than these travel as one bundle

export interface Item {
  box: DrawnBox;
  parent: Item | null;
  depth: number;
  /** Empty unless it is open. */
  children: Item[];
  inputs: Set<Signal>;
  outputs: Set<Signal>;
  /** Those inside it. */
  wires: Wire[];
}

/** The values of one shape that leave a closed box, or a bundle of those. It is a port's key. */
export interface Signal {
  label: string;
}

/** A way across one open box. A null end lies on that box's border. */
export interface Wire {
  from: Item | null;
  to: Item | null;
  leaves: Signal;
  arrives: Signal;
  /** The closed boxes that it joins, wherever they are. */
  joins: Set<Item>;
  isBlamed: boolean;
}

export const ROOT: DrawnBox = {
  ...{ id: "", kind: "cluster", title: "", subtitle: "", role: "", start: 0, stop: Infinity },
  ...{ opens: true, isArithmetic: false, measures: {}, reads: [], undrawn: 0 },
};

/** `contents` gives the children of an open box, and none for a closed one. */
export function unfold(box: DrawnBox, contents: (box: DrawnBox) => DrawnBox[], depth = 0): Item {
  const children = contents(box).map((child) => unfold(child, contents, depth + 1));
  const ends = { inputs: new Set<Signal>(), outputs: new Set<Signal>() };
  const item: Item = { box, parent: null, depth, children, wires: [], ...ends };
  for (const child of children) child.parent = item;
  return item;
}

/** Everything inside it, in the order in which it ran. */
export function descendants(item: Item): Item[] {
  return item.children.flatMap((child) => [child, ...descendants(child)]);
}

/** From the outermost box to this one, without the root. */
export function pathTo(item: Item): Item[] {
  return item.parent ? [...pathTo(item.parent), item] : [];
}

export function connect(root: Item, withArithmetic: boolean): void {
  const known = new Map<Signal, Wire[]>();
  for (const reader of descendants(root).filter((item) => !item.children.length)) {
    const reads = reader.box.reads.flatMap(([leaf, shape, isArithmetic, isBlamed]) => {
      const source = isArithmetic && !withArithmetic ? undefined : holder(root, leaf);
      return source ? { source, signal: signalOf(source, shape), isBlamed } : [];
    });
    const bundle = new Set(reads.map((x) => x.signal)).size > MAX_ARROWS ? { label: "" } : null;
    for (const { source, signal, isBlamed } of reads) {
      const arrives = bundle ?? signal;
      for (const [container, from, to] of segments(source, reader)) {
        const leaves = from === source ? signal : arrives;
        from?.outputs.add(leaves);
        to?.inputs.add(arrives);
        const wires = known.get(leaves) ?? [];
        let wire = wires.find((x) => x.from === from && x.to === to && x.arrives === arrives);
        if (!wire) {
          wire = { from, to, leaves, arrives, joins: new Set(), isBlamed };
          known.set(leaves, wires);
          wires.push(wire);
          container.wires.push(wire);
        }
        wire.joins.add(source).add(reader);
        wire.isBlamed ||= isBlamed;
      }
    }
  }
}

function holder(item: Item, leaf: number): Item | undefined {
  const child = item.children.find(({ box }) => box.start <= leaf && leaf < box.stop);
  return child?.children.length ? holder(child, leaf) : child;
}

function signalOf(source: Item, label: string): Signal {
  const signals = [...source.outputs];
  const same = signals.find((signal) => signal.label === label);
  if (same) return same;
  if (signals.length === MAX_SHAPES) return Object.assign(signals.at(-1)!, { label: "others" });
  const signal = { label };
  source.outputs.add(signal);
  return signal;
}

/** Out of the boxes around the source, across the one that holds both, and in to the reader. */
function segments(from: Item, to: Item): [container: Item, from: Item | null, to: Item | null][] {
  if (from.parent === to.parent) return [[from.parent!, from, to]];
  return from.depth > to.depth
    ? [[from.parent!, from, null], ...segments(from.parent!, to)]
    : [...segments(from, to.parent!), [to.parent!, null, to]];
}
