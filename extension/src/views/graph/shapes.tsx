/** The SVG of boxes and edges. */
import { amountOf, MEASURES, paint, Scale } from "./colours";
import { Explorer } from "./explorer";
import { Edge, Placed } from "./picture";
import { Item } from "./scene";
import { HEADER, labelWidth, smallWidth, TOGGLE } from "./sizes";

const ROUND = 5;

interface BoxProps {
  placed: Placed;
  scale: Scale | null;
  isSelected: boolean;
}

function classes(...names: (string | false)[]): string {
  return names.flatMap((name) => (name ? `tsg-${name}` : [])).join(" ");
}

/** The background of an open box, which lies under the edges. */
export function Frame({ placed: { item, x, y, width, height }, scale, isSelected }: BoxProps) {
  return (
    <rect
      class={classes("frame", item.box.kind, isSelected && "selected")}
      style={paint(item.box, scale, true)}
      {...{ x, y, width, height, rx: ROUND }}
    />
  );
}

export function EdgeLine({ edge, chosen }: { edge: Edge; chosen?: Item }) {
  const { joins, isBlamed } = edge.wire;
  const isNear = !!chosen && joins.has(chosen);
  return (
    <g class={classes("edge", isNear && "near", isBlamed && "blamed")}>
      <path class="tsg-line" d={edge.line} />
      {edge.arrow && <path class="tsg-arrow" d={edge.arrow} />}
    </g>
  );
}

/** The shapes of what a box gives, each on the start of its edge. */
export function ShapeLabels({ placed, scale }: Omit<BoxProps, "isSelected">) {
  const { item, x, y, height, labels } = placed;
  const home = item.parent?.parent ? item.parent.box : undefined;
  return (
    <g class={classes("labels", !!home && "framed")} style={paint(home, scale, true)}>
      {labels.map((label) => (
        <g transform={`translate(${x + label.x},${y + height + 7})`}>
          <rect x={-labelWidth(label.text) / 2} width={labelWidth(label.text)} height="12" />
          <text class="tsg-shape" y="9" text-anchor="middle">
            {label.text}
          </text>
        </g>
      ))}
    </g>
  );
}

/** A closed box, or the title bar of an open one. */
export function Face(props: BoxProps & { id: string; explorer: Explorer }) {
  const { placed, scale, isSelected, explorer } = props;
  const { item, x, y, width } = placed;
  const { box } = item;
  const isOpen = item.children.length > 0;
  const height = isOpen ? HEADER : placed.height;
  const role = isOpen ? "" : box.role;
  const value = scale && !isOpen && amountOf(box, scale.measure);
  const amount = value ? MEASURES[scale.measure].text(value) : "";
  const rx = box.kind === "input" || box.kind === "output" ? height / 2 : ROUND;
  const middle = (width + (box.opens ? TOGGLE - 6 : 0)) / 2;
  const toggle = (event: Event) => {
    event.stopPropagation();
    if (box.opens) explorer.toggle(box.id);
  };
  return (
    <g
      id={props.id}
      class={classes("box", box.kind, isOpen && "open", role, isSelected && "selected")}
      style={paint(box, scale, isOpen)}
      transform={`translate(${x},${y})`}
      role="treeitem"
      aria-label={[box.title, box.subtitle, amount, role].filter(Boolean).join(", ")}
      aria-level={item.depth}
      aria-expanded={box.opens ? isOpen : undefined}
      aria-selected={isSelected}
      onClick={() => explorer.select(box.id)}
      onDblClick={toggle}
    >
      {isSelected && !isOpen && (
        <rect class="tsg-halo" x="-4" y="-4" width={width + 8} height={height + 8} rx={rx + 4} />
      )}
      {box.kind === "repeat" &&
        !isOpen &&
        [6, 3].map((by) => <rect class="tsg-body" x={by} y={by} {...{ width, height, rx }} />)}
      {isOpen ? (
        <path class="tsg-body" d={`M0,${height}V5q0,-5 5,-5H${width - 5}q5,0 5,5V${height}z`} />
      ) : (
        <rect class="tsg-body" {...{ width, height, rx }} />
      )}
      <text class="tsg-title" x={isOpen ? TOGGLE : middle} y="17.5">
        {box.title}
        {box.subtitle && (
          <tspan class="tsg-small" {...(isOpen ? { dx: 8 } : { x: middle, y: 32 })}>
            {box.subtitle}
          </tspan>
        )}
      </text>
      {box.opens && (
        // The second click of a double click must not undo the first.
        <g
          class="tsg-toggle"
          onClick={(event) => (event.detail > 1 ? event.stopPropagation() : toggle(event))}
          onDblClick={(event) => event.stopPropagation()}
        >
          <title>{isOpen ? "Collapse" : "Expand"}</title>
          <rect width={TOGGLE} height={height} rx={ROUND} />
          <path d={isOpen ? "M8.5,11l4,4l4,-4" : `M10.5,${height / 2 - 4}l4,4l-4,4`} />
        </g>
      )}
      {role && role !== "path" && <Tag name="role" text={role} right={smallWidth(role) + 2} />}
      {amount && <Tag name="amount" text={amount} right={width + 10} />}
    </g>
  );
}

function Tag({ name, text, right }: { name: string; text: string; right: number }) {
  const width = labelWidth(text) + 6;
  return (
    <g class={`tsg-tag tsg-${name}`} transform={`translate(${right - width},-9)`}>
      <rect width={width} height="14" rx="7" />
      <text x={width / 2} y="10.5">
        {text}
      </text>
    </g>
  );
}
