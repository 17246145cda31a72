import { ComponentChildren } from "preact";
import { useState } from "preact/hooks";
import { CurveChart, CurveSeries, LayerMap, WatchFrame } from "../../protocol";
import { Path } from "../parts/text";

const VIRIDIS = "440154 482878 3e4989 31688e 26828e 1f9e89 35b779 6ece58 b5de2b fde725".split(" ");

/** What the charts share: the iterations, and the one that the pointer is over. */
interface Axis {
  span: number;
  end: number;
  marks: { iteration: number; severity: string }[];
  pointed: number | null;
  point: (iteration: number | null) => void;
}

const whole = (number: number) => number.toLocaleString("en");

function short(number: number, digits = 3): string {
  const size = Math.abs(number);
  if (size && (size < 1e-3 || size >= 1e5)) {
    return number.toExponential(digits - 1).replace(/\.?0*e\+?/, "e");
  }
  return String(Number(number.toPrecision(digits)));
}

/** The start of the span that the pointer is over, and the iterations of that. */
function pointedSpan({ pointed, end }: Axis, span: number): [number, string] | null {
  if (pointed === null) return null;
  const start = pointed - (pointed % span);
  const last = Math.min(start + span, end) - 1;
  return [start, last > start ? `${whole(start)}–${whole(last)}` : whole(start)];
}

export function Curves({ frame }: { frame: WatchFrame }) {
  const [pointed, point] = useState<number | null>(null);
  const { span, last, charts, maps } = frame.curves;
  const marks = frame.findings.flatMap(({ iteration, severity }) =>
    iteration === null ? [] : [{ iteration, severity }],
  );
  if (frame.failedAt !== null) marks.push({ iteration: frame.failedAt, severity: "error" });
  const axis = { span, end: last + 1, marks, pointed, point };
  return (
    <>
      <div class="tsp-charts">
        {charts.map((chart) => (
          <Chart key={chart.title} {...{ chart, axis }} />
        ))}
      </div>
      {maps.length > 0 && <Layers {...{ maps, axis }} />}
      {span > 1 && charts.length > 0 && (
        <p class="tsp-remark">
          A line is the mean of each {whole(span)} iterations, and its band their whole range.
        </p>
      )}
    </>
  );
}

function Chart({ chart, axis }: { chart: CurveChart; axis: Axis }) {
  const points = chart.series.flatMap((series) => series.points);
  const low = Math.min(...points.map(([, low]) => low));
  const high = Math.max(...points.map(([, , , high]) => high));
  const scale = chart.isLog ? Math.log : (x: number) => x / 2; // so that no difference overflows
  const extent = scale(high) - scale(low);
  const across = (start: number) => (start + Math.min(start + axis.span, axis.end)) / 2;
  const at = (start: number, value: number) =>
    `${across(start)},${97 - 94 * (extent ? (scale(value) - scale(low)) / extent : 0.5)}`;
  const [start, iterations] = pointedSpan(axis, axis.span) ?? [null, ""];
  return (
    <figure class="tsp-chart" aria-label={chart.title}>
      <figcaption class={chart.series.length > 1 ? "tsp-legend" : ""}>
        <b>{chart.title}</b>
        {chart.series.map((series, index) => (
          <span class={`tsp-series-${index}`}>
            {series.name} {start === null ? series.latest : valueAt(series, start)}
          </span>
        ))}
      </figcaption>
      <div class="tsp-ticks">
        {points.length > 0 && (
          <>
            <span>{extent ? short(high) : ""}</span>
            <span>{chart.isLog ? "log" : extent ? "" : short(high)}</span>
            <span>{extent ? short(low) : ""}</span>
          </>
        )}
      </div>
      <Plot axis={axis} height={100}>
        {chart.series.map(({ points, nonfinite }, index) => {
          const upper = points.map(([start, , , high]) => at(start, high));
          const lower = points.map(([start, low]) => at(start, low)).reverse();
          const means = points.map(([start, , mean]) => at(start, mean));
          return (
            <g class={`tsp-series-${index}`}>
              {axis.span > 1 && <polygon points={[...upper, ...lower].join(" ")} />}
              <polyline points={[means[0], ...means].join(" ")} class={means[1] ? "" : "tsp-dot"} />
              <path
                class="tsp-nonfinite"
                d={nonfinite.map(([start]) => `M${across(start)} 0v100`).join("")}
              />
            </g>
          );
        })}
      </Plot>
      <Foot axis={axis} iterations={iterations && iterations + rangeAt(chart, start)} />
    </figure>
  );
}

function rangeAt({ series }: CurveChart, start: number | null): string {
  const points = series.flatMap(({ points }) => points.filter(([own]) => own === start));
  if (points.every(([, low, , high]) => low === high)) return "";
  const low = Math.min(...points.map(([, low]) => low));
  return `: ${short(low)} to ${short(Math.max(...points.map(([, , , high]) => high)))}`;
}

function valueAt({ points, nonfinite }: CurveSeries, start: number): string {
  const mean = points.find(([own]) => own === start)?.[2];
  const bad = nonfinite.find(([own]) => own === start)?.[1];
  return [mean !== undefined && short(mean, 4), bad].filter(Boolean).join(", ") || "none";
}

function Layers({ maps, axis }: { maps: LayerMap[]; axis: Axis }) {
  const [title, setTitle] = useState("");
  const map = maps.find((map) => map.title === title) ?? maps[0]!;
  const [low, high] = map.limits;
  const paths = new Map<string, string>();
  map.cells.forEach((cells, row) =>
    cells.forEach((cell, column) => {
      if (cell === null) return;
      const share = Math.min(Math.max((Number(cell) - low) / (high - low), 0), 1);
      const shade = `#${VIRIDIS[Math.round(share * (VIRIDIS.length - 1))]}`;
      const fill =
        typeof cell === "number" ? shade : `var(--tsp-${cell === "0" ? "rule" : "error"})`;
      const [left, right] = [map.starts[column], map.starts[column + 1] ?? axis.end];
      paths.set(fill, `${paths.get(fill) ?? ""}M${left} ${row + 0.04}H${right}v.92H${left}z`);
    }),
  );
  const [start, iterations] = pointedSpan(axis, map.span) ?? [null, ""];
  const text = (cell: LayerMap["cells"][0][0] | undefined) =>
    typeof cell === "number" ? short(10 ** (cell / 100), 2) : (cell ?? "");
  const shown = (cells: LayerMap["cells"][0]) =>
    start === null ? cells.filter((x) => x !== null).at(-1) : cells[map.starts.indexOf(start)];
  const ramp = `linear-gradient(to right, ${VIRIDIS.map((x) => `#${x}`).join()})`;
  return (
    <figure class="tsp-chart tsp-layers" aria-label="By layer">
      <figcaption>
        {maps.map((each) => (
          <button class="tsp-chip" aria-pressed={each === map} onClick={() => setTitle(each.title)}>
            {each.title}
          </button>
        ))}
        <span class="tsp-ramp tsp-muted">
          {text(low)} <i style={{ background: ramp }} /> {text(high)}
        </span>
      </figcaption>
      <div class="tsp-rows">
        {map.layers.map((name) => (
          <Path text={name} />
        ))}
      </div>
      <Plot axis={axis} height={map.layers.length}>
        {[...paths].map(([fill, d]) => (
          <path d={d} style={{ fill }} />
        ))}
      </Plot>
      <div class="tsp-rows tsp-muted">
        {map.cells.map((cells) => (
          <span>{text(shown(cells))}</span>
        ))}
      </div>
      <Foot axis={axis} iterations={iterations} />
    </figure>
  );
}

function Plot(props: { axis: Axis; height: number; children: ComponentChildren }) {
  const { end, marks, pointed, point } = props.axis;
  const line = (iteration: number, kind: string) => (
    <path class={kind} d={`M${iteration + 0.5} 0v${props.height}`} />
  );
  return (
    <div
      class="tsp-plot"
      onPointerLeave={() => point(null)}
      onPointerMove={({ clientX, currentTarget }) => {
        const { left, width } = currentTarget.getBoundingClientRect();
        point(Math.min(Math.max(Math.floor(((clientX - left) / width) * end), 0), end - 1));
      }}
    >
      <svg viewBox={`0 0 ${end} ${props.height}`} preserveAspectRatio="none" aria-hidden="true">
        {props.children}
        {marks.map(
          ({ iteration, severity }) =>
            iteration < end && line(iteration, `tsp-mark tsp-${severity}`),
        )}
        {pointed !== null && line(pointed, "tsp-pointer")}
      </svg>
    </div>
  );
}

function Foot({ axis, iterations }: { axis: Axis; iterations: string }) {
  return (
    <div class="tsp-foot tsp-muted">
      <span>{iterations ? `at ${iterations}` : 0}</span>
      <span>{iterations ? "" : `iteration ${whole(axis.end - 1)}`}</span>
    </div>
  );
}
