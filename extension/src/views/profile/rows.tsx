/** A profile's costs as bars: by module, which a click opens, or by line, op or block. */
import { useState } from "preact/hooks";
import { CostRow } from "../../protocol";
import { Params } from "../../service";
import { useAnswer } from "../context";
import { Choice } from "../parts/fields";
import { counted, Failure, PlaceLink, Remark } from "../parts/text";

type Grouping = Params<"profile.rows">["grouping"];

export function Costs({ measures, hasPeak }: { measures: [string, string][]; hasPeak: boolean }) {
  const [grouping, setGrouping] = useState<Grouping>("modules");
  const [measure, setMeasure] = useState(measures[0]?.[0] ?? "seconds");
  const [path, setPath] = useState<number[]>([]);
  const { result, error, stale } = useAnswer("profile.rows", { grouping, measure, path });
  const { trail = [], rows = [], total = 0 } = result ?? {};
  return (
    <>
      <div class="tsp-row">
        <Choice label="Rows" value={grouping} onChange={(x) => setGrouping(x as Grouping)}>
          <option value="modules">Modules</option>
          <option value="lines">Lines</option>
          <option value="ops">Ops</option>
          {hasPeak && <option value="alive">Alive at the peak</option>}
        </Choice>
        {grouping !== "alive" && (
          <Choice label="Measure" value={measure} onChange={setMeasure}>
            {measures.map(([column, name]) => (
              <option value={column}>{name}</option>
            ))}
          </Choice>
        )}
      </div>
      <Failure text={error} />
      {trail.length > 1 && (
        <nav class="tsp-trail tsp-mono" aria-label="Open modules">
          {trail.slice(0, -1).map((name, depth) => (
            <button class="tsp-link" onClick={() => setPath(path.slice(0, depth))}>
              {name}
            </button>
          ))}
          <b>{trail.at(-1)}</b>
        </nav>
      )}
      <ol class="tsp-list tsp-mono tsp-costs" aria-label="Costs" aria-busy={stale} tabIndex={0}>
        {rows.map((row) => (
          <Row row={row} open={(child) => stale || setPath([...path, child])} />
        ))}
      </ol>
      {result && !total && <Remark>Nothing here has any.</Remark>}
      {total > rows.length && <Remark>And {counted(total - rows.length, "smaller row")}.</Remark>}
    </>
  );
}

function Row({ row, open }: { row: CostRow; open: (child: number) => void }) {
  const { name, detail, amount, share, facts, place, child } = row;
  return (
    <li
      style={{ "--tsp-share": `${(100 * share).toFixed(1)}%` }}
      title={[`${name} ${detail}`, facts].filter(Boolean).join("\n")}
    >
      <span class="tsp-grow">
        {child === null ? (
          name
        ) : (
          <button class="tsp-link" onClick={() => open(child)}>
            {name}
          </button>
        )}{" "}
        <span class="tsp-muted">{detail}</span>
      </span>
      {place && <PlaceLink place={place} />}
      <span class="tsp-amount">{amount}</span>
    </li>
  );
}
