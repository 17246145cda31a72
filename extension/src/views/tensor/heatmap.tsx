import { useLayoutEffect, useRef, useState } from "preact/hooks";
import { Heat } from "../../protocol";
import { TokenLabels } from "./tokens";

type Span = [start: number, stop: number];

export type Plane = Pick<Heat, "axes" | "spans" | "index">;

type Cell = [row: number, column: number];

/** A few cells of NaN or inf are easy to miss, so each gets a ring. */
const MAX_RINGS = 8;

const ARROWS: Record<string, Cell> = {
  ArrowUp: [-1, 0],
  ArrowDown: [1, 0],
  ArrowLeft: [0, -1],
  ArrowRight: [0, 1],
};

/** Zero is clear, so that the picture suits any theme. */
function colour(cell: number | string, scale: number, areWeights = false): string {
  if (typeof cell === "string") return cell === "NaN" ? "#d411d4" : "#eab308";
  return `rgb(${cell < 0 || areWeights ? "47 127 232" : "226 88 34"} / ${Math.sqrt(Math.abs(cell) / scale)})`;
}

function short(cell: number | string | undefined): string {
  return String(typeof cell === "number" && !Number.isInteger(cell) ? +cell.toPrecision(5) : cell);
}

interface Props {
  heat: Heat;
  onZoom: (spans: [Span, Span]) => void;
  /** Attention's, which start at zero and may pass the scale. */
  areWeights?: boolean;
}

export function HeatMap({ heat, onZoom, areWeights }: Props) {
  const { cells, scale, block, spans, axes, tokens } = heat;
  const [rows, columns] = [cells.length, cells[0]?.length ?? 0];
  const canvas = useRef<HTMLCanvasElement>(null);
  const [pointed, setPointed] = useState<Cell | null>(null);
  const at = pointed && pointed[0] < rows && pointed[1] < columns ? pointed : null;
  useLayoutEffect(() => {
    const context = canvas.current?.getContext("2d");
    if (!context) return;
    context.clearRect(0, 0, context.canvas.width, context.canvas.height);
    cells.forEach((row, y) =>
      row.forEach((cell, x) => {
        context.fillStyle = colour(cell, scale, areWeights);
        context.fillRect(x, y, 1, 1);
      }),
    );
  }, [cells, scale, areWeights]);

  const isPooled = block[0] * block[1] > 1;
  /** The elements behind a cell and `reach` cells on each side of it. */
  const spanOf = (cell: Cell, side: 0 | 1, reach = 0): Span => {
    const [low, high] = spans[side];
    const start = low + (cell[side] - reach) * block[side];
    return [Math.max(start, low), Math.min(start + (2 * reach + 1) * block[side], high)];
  };
  const zoom = (cell: Cell | null) => {
    const reach = (side: 0 | 1) => (block[side] > 1 ? 8 : 1000);
    if (cell && isPooled) onZoom([spanOf(cell, 0, reach(0)), spanOf(cell, 1, reach(1))]);
  };
  const subscript = (of: (side: 0 | 1) => Span) =>
    heat.index.map((fixed, axis) => {
      if (!axes.includes(axis)) return fixed;
      const [start, stop] = of(axis === axes[0] ? 0 : 1);
      return stop - start > 1 ? `${start}:${stop}` : start;
    });
  const cellUnder = (event: MouseEvent): Cell => {
    const { width, height } = (event.currentTarget as Element).getBoundingClientRect();
    const within = (share: number, count: number) =>
      Math.max(0, Math.min(Math.floor(share * count), count - 1));
    return [within(event.offsetY / height, rows), within(event.offsetX / width, columns)];
  };
  const onKeyDown = (event: KeyboardEvent) => {
    const [arrow, [row, column]] = [ARROWS[event.key], at ?? [0, 0]];
    if (event.key === "Enter") zoom(at);
    if (!arrow) return;
    event.preventDefault();
    setPointed(
      at ? [(row + arrow[0] + rows) % rows, (column + arrow[1] + columns) % columns] : [0, 0],
    );
  };
  const pointedTokens = ([0, 1] as const).flatMap((side) =>
    at && block[side] === 1 ? (tokens[side][at[side]] ?? []) : [],
  );
  const flat = cells.flat();
  const nonfinite = flat.flatMap((cell, index) => (typeof cell === "string" ? [index] : []));

  return (
    <figure>
      <div class="tsp-with-tokens" style={{ "--rows": rows, "--columns": columns }}>
        {areWeights && (
          <div class="tsp-corner">
            keys →<br />
            queries ↓
          </div>
        )}
        {tokens[1].length > 0 && <TokenLabels side="columns" tokens={tokens[1]} />}
        {tokens[0].length > 0 && <TokenLabels side="rows" tokens={tokens[0]} />}
        <div class="tsp-heat">
          <canvas
            ref={canvas}
            width={columns}
            height={rows}
            role="img"
            aria-label="Heat map. The arrow keys read its values."
            tabIndex={0}
            style={{ cursor: isPooled ? "zoom-in" : "crosshair" }}
            onMouseMove={(event) => setPointed(cellUnder(event))}
            onMouseLeave={() => setPointed(null)}
            onClick={(event) => zoom(cellUnder(event))}
            onKeyDown={onKeyDown}
          />
          {nonfinite.length <= MAX_RINGS &&
            nonfinite.map((index) => (
              <span
                class="tsp-ring"
                style={{
                  "--row": Math.floor(index / columns),
                  "--column": index % columns,
                  color: colour(flat[index]!, 1),
                }}
              />
            ))}
          {at && <i style={{ "--row": at[0], "--column": at[1] }} />}
        </div>
      </div>
      <figcaption>
        <div class="tsp-mono" role="status" aria-label="Value">
          [{subscript((side) => (at ? spanOf(at, side) : spans[side])).join(", ")}]
          {at && (
            <b>
              {isPooled ? " peak " : " = "}
              {short(cells[at[0]]?.[at[1]])}
            </b>
          )}
          {pointedTokens.length > 0 && ` at ${pointedTokens.join(" → ")}`}
        </div>
        <div class="tsp-scale">
          <span>{areWeights ? 0 : short(-scale)}</span>
          <i class={areWeights ? "tsp-shades tsp-weights" : "tsp-shades"} />
          <span>
            {short(scale)}
            {flat.some((cell) => typeof cell === "number" && cell > scale) && " or more"}
          </span>
          {["NaN", "inf"].map(
            (name) =>
              flat.some((cell) => String(cell).endsWith(name)) && (
                <span>
                  <i style={{ background: colour(name, 1) }} /> {name}
                </span>
              ),
          )}
        </div>
      </figcaption>
    </figure>
  );
}
