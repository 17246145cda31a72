/** What a box's colour says: its class, or how much of a measure it has. */
import { DrawnBox } from "../../protocol";
import { Picture } from "./picture";

type Measure = keyof DrawnBox["measures"];

// No red or orange, which are for findings.
const TINTS = ["#2f7fe8", "#0d9f93", "#7c5ce6", "#3f9e45", "#0e9bc9", "#a855c9", "#5c6fe0"];
const SHADES = [0, 0.2, 0.4, 0.6, 0.8, 1];

const digits = (value: number) => String(Number(value.toPrecision(3)));
const number = (x: number) =>
  x === Infinity ? "inf" : x >= 1e5 || (x && x < 1e-3) ? x.toExponential(1) : digits(x);
const count = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });

function inUnits(value: number, base: number, units: string[]): string {
  const [unit, ...larger] = units;
  if (value >= 999.5 && larger.length) return inUnits(value / base, base, larger);
  return `${digits(value)} ${unit}`;
}

const time = (x: number) => inUnits(x * 1e6, 1e3, ["µs", "ms", "s"]);
const bytes = (x: number) => inUnits(x, 1024, ["B", "KiB", "MiB", "GiB", "TiB"]);

export const MEASURES: Record<
  Measure,
  { name: string; tint: string; text: (x: number) => string }
> = {
  error: { name: "relative error", tint: "#7c5ce6", text: number },
  magnitude: { name: "magnitude", tint: "#7c5ce6", text: number },
  nonfinite: { name: "NaN and inf", tint: "#d411d4", text: (x) => count.format(x) },
  seconds: { name: "time", tint: "#0d9f93", text: time },
  backward_seconds: { name: "backward time", tint: "#0d9f93", text: time },
  flops: {
    name: "FLOPs",
    tint: "#7c5ce6",
    text: (x) => inUnits(x, 1e3, ["", "k", "M", "G", "T", "P"]).trim(),
  },
  saved_bytes: { name: "saved for backward", tint: "#2f7fe8", text: bytes },
  memory: { name: "memory", tint: "#2f7fe8", text: bytes },
  parameters: { name: "parameters", tint: "#3f9e45", text: (x) => count.format(x) },
};

/** Logarithmic, over the closed boxes in view that have any of the measure. */
export interface Scale {
  measure: Measure;
  least: number;
  /** Of the finite amounts. Infinity has the shade after theirs. */
  most: number;
  hasInfinite: boolean;
}

/** JSON has no infinity, so that comes as text. */
export function amountOf(box: DrawnBox | undefined, measure: Measure): number {
  return Number(box?.measures[measure] ?? 0);
}

export function scaleOf(measure: Measure, picture: Picture): Scale {
  const values = [...picture.boxes.values()]
    .map(({ item }) => (item.children.length ? 0 : amountOf(item.box, measure)))
    .filter((value) => value > 0);
  const finite = values.filter(Number.isFinite);
  const most = Math.max(0, ...finite);
  return { measure, least: Math.min(...values), most, hasInfinite: finite.length < values.length };
}

/** The style that graph.css mixes a box's colours from. Boxes of one class share a tint. */
export function paint(box: DrawnBox | undefined, scale: Scale | null, isOpen = false) {
  if (scale) {
    const value = isOpen ? 0 : amountOf(box, scale.measure);
    if (!value) return {};
    if (value === Infinity) return shade(scale, 1);
    const range = Math.log(scale.most) - Math.log(scale.least);
    const share = range ? (Math.log(value) - Math.log(scale.least)) / range : 1;
    return shade(scale, share * (scale.hasInfinite ? SHADES.at(-2)! : 1));
  }
  if (box?.kind !== "cluster" && box?.kind !== "repeat") return {};
  const sort = box.kind === "repeat" ? box.title.replace(/^\S+ \S /, "") : box.subtitle;
  const hash = [...sort].reduce((sum, letter) => (sum * 31 + letter.charCodeAt(0)) % 9973, 0);
  return { "--tsg-tint": TINTS[hash % TINTS.length]!, "--tsg-depth": "13%" };
}

function shade({ measure }: Scale, share: number) {
  return { "--tsg-tint": MEASURES[measure].tint, "--tsg-depth": `${Math.round(8 + 57 * share)}%` };
}

/** It is SVG, so that a saved picture can have it too. */
export function Legend({ scale }: { scale: Scale }) {
  const { name, text } = MEASURES[scale.measure];
  const top = scale.hasInfinite ? Infinity : scale.most;
  const [least, most] = [text(top && scale.least), text(top)];
  const label = `${name}: ${top ? `from ${least} to ${most}` : "none in view"}`;
  return (
    <svg class="tsg-legend" width="160" height={top ? 54 : 24} role="img" aria-label={label}>
      <text class="tsg-small" x="8" y="16">
        {top ? `${name}, log scale` : label}
      </text>
      {top > 0 && (
        <g>
          {SHADES.map((share, index) => (
            <rect x={8 + 24 * index} y="23" width="24" height="10" style={shade(scale, share)} />
          ))}
          <text class="tsg-shape" x="8" y="46">
            {least}
          </text>
          <text class="tsg-shape" x="152" y="46" text-anchor="end">
            {most}
          </text>
        </g>
      )}
    </svg>
  );
}
