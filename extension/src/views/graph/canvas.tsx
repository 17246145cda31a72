import { useLayoutEffect, useRef, useState } from "preact/hooks";
import { IconButton } from "../parts/icons";
import { Legend, Scale } from "./colours";
import { Explorer } from "./explorer";
import { actionOf, ZOOM } from "./keys";
import { Edge } from "./picture";
import { EdgeLine, Face, Frame, ShapeLabels } from "./shapes";
import { Viewport } from "./viewport";

interface CanvasProps {
  explorer: Explorer;
  scale: Scale | null;
  /** Unique on the page. */
  prefix: string;
}

export function Canvas({ explorer, scale, prefix }: CanvasProps) {
  const { picture, viewportTarget, selected } = explorer;
  const [surface, layer] = [useRef<HTMLDivElement>(null), useRef<SVGGElement>(null)];
  const [viewport, setViewport] = useState<Viewport>();
  useLayoutEffect(() => {
    const made = new Viewport(surface.current!, layer.current!);
    setViewport(made);
    const whole = surface.current!.closest(".tsg-root")!;
    let size = { width: 0, height: 0 };
    const observer = new ResizeObserver((entries) => {
      const { clientWidth: width, clientHeight: height } = surface.current!;
      if (!width) return;
      // Nothing may move under the pointer when it is only the details that open.
      if (entries.some(({ target }) => target === whole)) made.resized(size, explorer.selected);
      size = { width, height };
    });
    for (const element of [whole, surface.current!]) observer.observe(element);
    return () => observer.disconnect();
  }, [surface, layer, explorer]);
  useLayoutEffect(
    () => picture && viewport?.follow(picture, viewportTarget),
    [viewport, picture, viewportTarget],
  );

  const boxes = [...(picture?.boxes.values() ?? [])];
  const chosen = picture?.boxes.get(selected ?? "");
  const rank = ({ wire }: Edge) => 2 * +wire.isBlamed + +(!!chosen && wire.joins.has(chosen.item));
  const onKeyDown = (event: KeyboardEvent) => {
    const action = viewport && actionOf(event, explorer, viewport);
    if (!action) return;
    event.preventDefault();
    event.stopPropagation();
    action();
  };
  return (
    <div class="tsg-canvas">
      <div
        ref={surface}
        class="tsg-surface"
        role="tree"
        tabIndex={0}
        aria-label={`Graph of ${explorer.overview?.name ?? "the model"}`}
        aria-description="Arrows move, expand and collapse. Shift and an arrow pans."
        aria-activedescendant={chosen && `${prefix}-${boxes.indexOf(chosen)}`}
        onKeyDown={onKeyDown}
        onPointerDown={() => surface.current!.focus({ preventScroll: true })}
      >
        <svg role="none">
          <g ref={layer} class="tsg-layer">
            <g aria-hidden="true">
              {boxes
                .filter(({ item }) => item.children.length)
                .map((placed) => (
                  <Frame placed={placed} scale={scale} isSelected={placed === chosen} />
                ))}
            </g>
            <g aria-hidden="true">
              {/* Wires of one signal overlap, so those that stand out come last. */}
              {[0, 1, 2, 3].flatMap((wanted) =>
                picture?.edges
                  .filter((edge) => rank(edge) === wanted)
                  .map((edge) => <EdgeLine edge={edge} chosen={chosen?.item} />),
              )}
            </g>
            <g aria-hidden="true">
              {boxes
                .filter(({ labels }) => labels.length)
                .map((placed) => (
                  <ShapeLabels placed={placed} scale={scale} />
                ))}
            </g>
            {boxes.map((placed, index) => (
              <Face
                key={placed.item.box.id}
                id={`${prefix}-${index}`}
                isSelected={placed === chosen}
                {...{ placed, scale, explorer }}
              />
            ))}
          </g>
        </svg>
      </div>
      {picture && !boxes.length && <p class="tsg-empty">There are no ops to draw.</p>}
      {scale && <Legend scale={scale} />}
      <div class="tsg-zoom" role="group" aria-label="Zoom">
        <IconButton
          icon="plus"
          label="Zoom in"
          shortcut="+"
          onClick={() => viewport?.zoomBy(ZOOM)}
        />
        <IconButton
          icon="minus"
          label="Zoom out"
          shortcut="-"
          onClick={() => viewport?.zoomBy(1 / ZOOM)}
        />
        <IconButton icon="fit" label="Fit to view" shortcut="0" onClick={() => viewport?.fit()} />
      </div>
    </div>
  );
}
