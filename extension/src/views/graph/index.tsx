/** The graph explorer. It knows no kernel: whoever mounts it answers its questions. */
import { useLayoutEffect, useMemo, useRef, useState } from "preact/hooks";
import { useUpdates } from "../context";
import { Choice } from "../parts/fields";
import { IconButton } from "../parts/icons";
import { Failure } from "../parts/text";
import { Canvas } from "./canvas";
import { MEASURES, scaleOf } from "./colours";
import { DetailsPane } from "./details";
import { Explorer } from "./explorer";
import "./graph.css";
import { GraphProps } from "./host";
import { saveSvg } from "./saving";
import { Search } from "./search";
import { Breadcrumbs, Findings } from "./strips";

export function GraphView(props: GraphProps) {
  const [explorer] = useState(() => new Explorer(props));
  // Preact's own ids repeat from one widget to the next.
  const [prefix] = useState(() => `tsg-${Math.random().toString(36).slice(2)}`);
  const [colouring, setColouring] = useState<string>();
  const root = useRef<HTMLDivElement>(null);
  useUpdates(explorer);
  useLayoutEffect(() => explorer.follow(props), [explorer, props]);

  const { overview, picture, selected } = explorer;
  // Only a comparison has errors, and only a profile has FLOPs.
  const wanted = colouring ?? (overview?.measures.includes("flops") ? "seconds" : "error");
  const measure = overview?.measures.find((name) => name === wanted);
  const scale = useMemo(
    () => (measure && picture ? scaleOf(measure, picture) : null),
    [measure, picture],
  );
  const chosen = picture?.boxes.get(selected ?? "");
  const save = () => picture && saveSvg(root.current!, picture, overview?.name ?? "");
  const onKeyDown = (event: KeyboardEvent) => {
    if (event.key !== "/" || event.target instanceof HTMLInputElement) return;
    event.preventDefault();
    root.current!.querySelector("input")!.select();
  };
  return (
    <div ref={root} class="tsg-root" aria-busy={explorer.waiting > 0} onKeyDown={onKeyDown}>
      <div class="tsg-toolbar" role="group" aria-label="Graph tools">
        <Search explorer={explorer} prefix={prefix} />
        <Choice label="Colour by" value={measure ?? ""} onChange={setColouring}>
          <option value="">Colour: class</option>
          {overview?.measures.map((name) => (
            <option value={name}>Colour: {MEASURES[name].name}</option>
          ))}
        </Choice>
        <IconButton
          icon="expand"
          label="Expand one level"
          shortcut="*"
          onClick={() => explorer.expandOneLevel()}
        />
        <IconButton icon="collapse" label="Collapse all" onClick={() => explorer.collapse()} />
        {!!overview?.arithmetic && (
          <IconButton
            icon="arithmetic"
            label="Show shape arithmetic"
            pressed={explorer.withArithmetic}
            onClick={() => explorer.toggleArithmetic()}
          />
        )}
        <IconButton icon="save" label="Save as SVG" onClick={save} />
        {props.savePage && <IconButton icon="page" label="Save as HTML" onClick={props.savePage} />}
        {explorer.waiting > 0 && <div class="tsp-progress" />}
      </div>
      <Failure text={explorer.failure} />
      {overview && <Findings explorer={explorer} overview={overview} />}
      <div class="tsg-main">
        <Canvas explorer={explorer} scale={scale} prefix={prefix} />
        {chosen && <DetailsPane explorer={explorer} box={chosen.item.box} host={props} />}
        <p class="tsg-notice" role="status">
          {explorer.notice}
        </p>
      </div>
      {overview && <Breadcrumbs explorer={explorer} overview={overview} />}
    </div>
  );
}
