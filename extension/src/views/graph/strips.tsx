/** The rows above and below the drawing: findings, and breadcrumbs. */
import { useLayoutEffect, useRef, useState } from "preact/hooks";
import { FindingPlace, Overview } from "../../protocol";
import { IconButton } from "../parts/icons";
import { counted, Prose } from "../parts/text";
import { Explorer } from "./explorer";
import { pathTo } from "./scene";

interface StripProps {
  explorer: Explorer;
  overview: Overview;
}

export function Findings({ explorer, overview: { findings } }: StripProps) {
  const [wanted, setWanted] = useState(0);
  const place = wanted < findings.length ? wanted : 0;
  const finding = findings[place];
  if (!finding) return null;
  const turn = (by: number) => {
    const next = (place + by + findings.length) % findings.length;
    setWanted(next);
    explorer.reveal(findings[next]!.effect.id);
  };
  const row = ({ id, role, text }: FindingPlace) => (
    <button class={`tsg-stop tsg-${role}`} title={text} onClick={() => explorer.reveal(id)}>
      <b>{role}</b>
      <span class="tsp-grow">
        <Prose text={text} />
      </span>
    </button>
  );
  return (
    <div class="tsg-findings" role="group" aria-label="Findings in the graph">
      <div>
        {row(finding.effect)}
        {finding.cause && row(finding.cause)}
      </div>
      {findings.length > 1 && (
        <>
          <IconButton icon="left" label="Previous finding" onClick={() => turn(-1)} />
          <span class="tsp-muted">
            {place + 1}/{findings.length}
          </span>
          <IconButton icon="right" label="Next finding" onClick={() => turn(1)} />
        </>
      )}
    </div>
  );
}

export function Breadcrumbs({ explorer, overview }: StripProps) {
  const { picture, selected } = explorer;
  const chosen = picture?.boxes.get(selected ?? "");
  const trail = useRef<HTMLElement>(null);
  useLayoutEffect(() => trail.current?.scrollTo(trail.current.scrollWidth, 0), [selected]);
  const undrawn = [...(picture?.boxes.values() ?? [])].reduce(
    (sum, { item }) => sum + (item.children.length ? 0 : item.box.undrawn),
    0,
  );
  return (
    <footer class="tsg-footer">
      <nav ref={trail} aria-label="Breadcrumbs">
        <button onClick={() => explorer.select(null, { reset: true })}>{overview.name}</button>
        {(chosen ? pathTo(chosen.item) : []).map(({ box: { id, title } }) => (
          <button
            aria-current={id === selected}
            onClick={() => explorer.select(id, { show: [id] })}
          >
            {title}
          </button>
        ))}
      </nav>
      <span class="tsp-muted">
        {counted(overview.nodes, "node")}
        {undrawn > 0 && `, ${counted(undrawn, "edge")} not drawn`}
      </span>
    </footer>
  );
}
