import { Bars } from "../../protocol";

export function Histogram({ edges, counts, sampled }: Bars) {
  const most = Math.max(...counts);
  return (
    <figure>
      <div class="tsp-bars" role="img" aria-label={`Histogram from ${edges[0]} to ${edges.at(-1)}`}>
        {counts.map((count, index) => (
          <div title={`${count.toLocaleString("en")} from ${edges[index]} to ${edges[index + 1]}`}>
            <div style={{ height: count ? `max(${(100 * count) / most}%, 2px)` : 0 }} />
          </div>
        ))}
      </div>
      <figcaption class="tsp-ends">
        <span>{edges[0]}</span>
        <span>{sampled && "of a sample"}</span>
        <span>{edges.at(-1)}</span>
      </figcaption>
    </figure>
  );
}
