import { MemoryPoint } from "../../protocol";

/** The memory in use along the pass, a bar for each stretch of steps. */
export function MemoryCurve({ points, peak }: { points: MemoryPoint[]; peak: string }) {
  if (!points.length) return null;
  return (
    <figure class="tsp-memory" aria-label="Memory over the pass">
      <svg viewBox={`0 0 ${points.length} 1`} preserveAspectRatio="none" aria-hidden="true">
        {points.map(([share, isBackward, text], x) => (
          <rect class={isBackward ? "tsp-backward" : ""} x={x} y={1 - share} width="1" height="1">
            <title>{text}</title>
          </rect>
        ))}
      </svg>
      <figcaption class="tsp-remark">Memory over the pass. {peak}</figcaption>
    </figure>
  );
}
