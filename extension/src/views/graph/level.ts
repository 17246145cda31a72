/**
 * Lays out the inside of one open box. To its parent it is then a plain box with fixed ports, so
 * the cost grows with the number of boxes, and opening one never rearranges the inside of another.
 */
import { ElkNode, ElkPoint, ElkPort } from "elkjs/lib/elk-api.js";
import { Engine } from "./engine";
import { Item, Signal, Wire } from "./scene";
import { closedSize, HEADER, headerWidth, labelWidth, STUB } from "./sizes";

const PADDING = 16;
const PORT_GAP = 14;
const MAX_PASSED = 1500; // boxes that wires are routed past, which is what ELK's time grows with
const SHORT = 4; // past that many, only wires that pass no more than this are routed
const MAX_OPTIMIZED = 300; // boxes and passings; beyond it a quicker placement is used

export interface Rect {
  x: number;
  y: number;
  width: number;
  height: number;
}

/** All coordinates are from the corner of the box itself. */
export interface Level {
  width: number;
  height: number;
  inlets: Map<Signal, number>;
  outlets: Map<Signal, number>;
  children: { item: Item; rect: Rect; inside?: Level; labels: { text: string; x: number }[] }[];
  routes: { wire: Wire; points: ElkPoint[] }[];
}

export async function layOut(item: Item, engine: Engine): Promise<Level> {
  const insides = await Promise.all(
    item.children.map(async (child) => (child.children.length ? layOut(child, engine) : undefined)),
  );
  const { routed, passed } = withinBudget(item);
  const laid = await engine({
    id: "level",
    layoutOptions: options(item, passed),
    children: [
      ...item.children.map((child, index) => elkNode(child, `${index}`, insides[index])),
      ...[...item.inputs].map((_, index) => terminal(`in${index}`, true)),
      ...[...item.outputs].map((_, index) => terminal(`out${index}`, false)),
    ],
    edges: routed.map((wire, index) => {
      const [source, target] = endsOf(item, wire);
      const layoutOptions = { "elk.layered.priority.straightness": span(item, wire) ? "1" : "5" };
      return { id: `wire${index}`, sources: [source], targets: [target], layoutOptions };
    }),
  });

  const width = Math.max(laid.width! + 2 * PADDING, headerWidth(item.box));
  const left = Math.round((width - laid.width!) / 2); // ELK moves ports to whole pixels
  const top = (item.parent ? HEADER : 0) + (item.inputs.size ? 4 : PADDING);
  const height = top + laid.height! + (item.outputs.size ? -6 : PADDING);
  const ends = new Map<string, ElkPoint>();
  for (const node of laid.children!) {
    const [x, y] = [left + node.x!, top + node.y!];
    const [upper, lower] = node.id.startsWith("border") ? [0, height] : [y, y + node.height!];
    for (const port of node.ports ?? []) {
      const isInput = port.id.includes("in");
      ends.set(port.id, { x: x + port.x! + port.width! / 2, y: isInput ? upper : lower });
    }
  }
  const border = (signals: Set<Signal>, side: string) =>
    new Map([...signals].map((signal, index) => [signal, ends.get(`${side}${index}`)!.x]));
  const bends = new Map(routed.map((wire, i) => [wire, laid.edges![i]!.sections?.[0]?.bendPoints]));
  return {
    ...{ width, height, inlets: border(item.inputs, "in"), outlets: border(item.outputs, "out") },
    children: item.children.map((child, index) => {
      const { x, y, width, height } = laid.children![index] as Rect;
      const labels = [...(insides[index] ? [] : child.outputs)].map(({ label }, place) => {
        return { text: label, x: ends.get(`${index}out${place}`)!.x - left - x };
      });
      const rect = { x: left + x, y: top + y, width, height };
      return { item: child, rect, inside: insides[index], labels };
    }),
    routes: item.wires.map((wire) => {
      const [start, end] = endsOf(item, wire).map((id) => ends.get(id)) as [ElkPoint, ElkPoint];
      const between = bends.has(wire)
        ? (bends.get(wire) ?? []).map(({ x, y }) => ({ x: left + x, y: top + y }))
        : alongRail(start, end, wire, width);
      return { wire, points: [start, ...between, end] };
    }),
  };
}

function options(item: Item, passed: number): Record<string, string> {
  const isQuick = passed + item.children.length > MAX_OPTIMIZED;
  return {
    "elk.algorithm": "layered",
    "elk.direction": "DOWN",
    "elk.padding": "[top=0,left=0,bottom=0,right=0]",
    "elk.separateConnectedComponents": `${!item.inputs.size && !item.outputs.size}`,
    "elk.spacing.nodeNode": "20",
    "elk.spacing.edgeNode": "14",
    "elk.spacing.edgeEdge": "9",
    "elk.spacing.portPort": `${PORT_GAP}`,
    "elk.layered.spacing.nodeNodeBetweenLayers": "15",
    "elk.layered.spacing.edgeNodeBetweenLayers": "11",
    "elk.layered.spacing.edgeEdgeBetweenLayers": "7",
    "elk.layered.nodePlacement.strategy": isQuick ? "BRANDES_KOEPF" : "NETWORK_SIMPLEX",
    "elk.layered.thoroughness": isQuick ? "1" : "4",
  };
}

/** How many boxes a wire may have to pass. */
function span({ children }: Item, { from, to }: Wire): number {
  return (to ? children.indexOf(to) : children.length) - (from ? children.indexOf(from) : -1) - 1;
}

/** All the wires if there is time for that, else the blamed ones and the short ones. */
function withinBudget(item: Item): { routed: Wire[]; passed: number } {
  const costs = item.wires.map((wire) => (wire.isBlamed ? 0 : span(item, wire)));
  const passed = costs.reduce((sum, cost) => sum + cost, 0);
  const routed = item.wires.filter((_, index) => passed <= MAX_PASSED || costs[index]! <= SHORT);
  return { routed, passed };
}

/** The wires that ELK was not given share a line down the margin. */
function alongRail(start: ElkPoint, end: ElkPoint, { from }: Wire, width: number): ElkPoint[] {
  const x = from ? width - PADDING / 3 : PADDING / 3;
  const top = start.y + (!from ? HEADER + 6 : from.children.length ? 6 : STUB + 3);
  const bottom = end.y - 10;
  return [
    { x: start.x, y: top },
    { x, y: top },
    { x, y: bottom },
    { x: end.x, y: bottom },
  ];
}

function endsOf(item: Item, { from, to, leaves, arrives }: Wire): [source: string, target: string] {
  const end = (child: Item | null, side: "in" | "out", signal: Signal) => {
    const signals = (child ?? item)[side === "in" ? "inputs" : "outputs"];
    return `${child ? item.children.indexOf(child) : ""}${side}${[...signals].indexOf(signal)}`;
  };
  return [end(from, from ? "out" : "in", leaves), end(to, to ? "in" : "out", arrives)];
}

/** It stands for a place on the border. Wires run together only if they share a port. */
function terminal(id: string, isInlet: boolean): ElkNode {
  const layoutOptions = {
    "elk.layered.layering.layerConstraint": isInlet ? "FIRST_SEPARATE" : "LAST_SEPARATE",
    "elk.portConstraints": "FIXED_POS",
  };
  const ports = [port(id, isInlet ? "SOUTH" : "NORTH", { x: 0, y: 0 })];
  return { id: `border ${id}`, width: 0.01, height: 0.01, ports, layoutOptions };
}

function port(id: string, side: string, where: Partial<Rect>): ElkPort {
  return { id, width: 0, height: 0, ...where, layoutOptions: { "elk.port.side": side } };
}

/** The label of a shape is the port of its signal, so ELK leaves room for it. */
function elkNode(item: Item, id: string, inside?: Level): ElkNode {
  const inputs = [...item.inputs];
  const ports = [
    ...inputs.map((signal, index) =>
      port(`${id}in${index}`, "NORTH", inside ? { x: inside.inlets.get(signal), y: 0 } : {}),
    ),
    ...[...item.outputs].map((signal, index) => {
      const label = { width: labelWidth(signal.label), height: STUB };
      const outlet = inside && { x: inside.outlets.get(signal), y: inside.height };
      return port(`${id}out${index}`, "SOUTH", outlet ?? label);
    }),
  ];
  if (inside) {
    const layoutOptions = { "elk.portConstraints": "FIXED_POS" };
    return { id, width: inside.width, height: inside.height, ports, layoutOptions };
  }
  const { width, height } = closedSize(item.box);
  const labels = ports.slice(inputs.length).reduce((sum, x) => sum + x.width! + PORT_GAP, 0);
  return {
    ...{ id, width: Math.max(width, labels, (inputs.length + 1) * PORT_GAP), height, ports },
    layoutOptions: { "elk.portConstraints": "FIXED_SIDE", "elk.portAlignment.default": "CENTER" },
  };
}
