import { Choice } from "../parts/fields";
import { Plane } from "./heatmap";

interface Props {
  sizes: number[];
  plane: Plane;
  onChange: (plane: Partial<Plane>) => void;
}

/** Picks the two axes to draw, and a position along each of the others. */
export function AxisPickers({ sizes, plane: { axes, index, spans }, onChange }: Props) {
  const pick = (side: 0 | 1, axis: number) => {
    const picked = axes.includes(axis) ? axes.toReversed() : axes.with(side, axis);
    onChange({ axes: picked as Plane["axes"], index });
  };
  const isZoomed = axes.some((axis, side) => {
    const [start, stop] = spans[side as 0 | 1];
    return axis !== null && stop - start < sizes[axis]!;
  });
  return (
    <>
      <div class="tsp-row">
        {axes[0] !== null &&
          (["Rows", "Columns"] as const).map((label, side) => (
            <Choice
              label={label}
              value={String(axes[side])}
              onChange={(axis) => pick(side as 0 | 1, +axis)}
            >
              {sizes.map((size, axis) => (
                <option value={axis}>{`${side ? "↔" : "↕"} axis ${axis} (${size})`}</option>
              ))}
            </Choice>
          ))}
        {isZoomed && (
          <button class="tsp-button" onClick={() => onChange({ axes, index })}>
            Zoom out
          </button>
        )}
      </div>
      {sizes.map(
        (size, axis) =>
          size > 1 &&
          !axes.includes(axis) && (
            <Slider
              label={`axis ${axis}`}
              size={size}
              value={index[axis]!}
              onChange={(value) => onChange({ axes, spans, index: index.with(axis, value) })}
            />
          ),
      )}
    </>
  );
}

export function Slider(props: {
  label: string;
  size: number;
  value: number;
  onChange: (value: number) => void;
}) {
  return (
    <label class="tsp-row">
      <span class="tsp-muted">{props.label}</span>
      <input
        class="tsp-grow"
        type="range"
        max={props.size - 1}
        value={props.value}
        onInput={(event) => props.onChange(+event.currentTarget.value)}
      />
      <span class="tsp-mono" style={{ width: `${String(props.size).length}ch` }}>
        {props.value}
      </span>
    </label>
  );
}
