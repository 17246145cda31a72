import { useState } from "preact/hooks";
import { FindingRow } from "../../protocol";
import { useAction, useAnswer, useKernel, useSelect, useVerdicts } from "../context";
import { TextField } from "../parts/fields";
import { Icon } from "../parts/icons";
import { Badge, Failure, Notes, Path, Prose, Remark, RunSubject } from "../parts/text";
import { FindingView } from "./details";

const COLUMNS = ["severity", "check", "step"];

export function FindingsPanel() {
  const { trace, version } = useKernel().state;
  const { act, error, busy } = useAction();
  const badges = useVerdicts().trace;
  if (!trace) return <Remark>Run a model to check it.</Remark>;
  const isClean = badges.every(([level]) => level === "good");
  return (
    <div class="tsp-panel">
      <RunSubject />
      {isClean && <Remark>No check has failed.</Remark>}
      {badges === trace.badges && badges[0]?.[0] === "incomplete" && (
        <Remark>The checks are incomplete. Those that ran found nothing.</Remark>
      )}
      <Notes texts={trace.gaps} areGaps />
      {trace.findings > 0 && <Table key={version} isLong={trace.findings > 1} />}
      <Notes texts={trace.notes} />
      {trace.canBackward && (
        <div class="tsp-row">
          <button class="tsp-button" disabled={busy} onClick={() => act("findings.backward", {})}>
            Check the gradients
          </button>
        </div>
      )}
      <Failure text={error} />
    </div>
  );
}

function Table({ isLong }: { isLong: boolean }) {
  const select = useSelect();
  const [text, setText] = useState("");
  const [sort, setSort] = useState({ order: "severity", descending: false });
  const [open, setOpen] = useState<number | null>(0);
  const { result, error } = useAnswer("findings.page", {
    text,
    ...sort,
  });
  const direction = sort.descending ? "descending" : "ascending";
  const toggle = ({ number, step }: FindingRow) => {
    setOpen(number === open ? null : number);
    if (number !== open && step !== null) select({ step });
  };
  return (
    <>
      {isLong && (
        <TextField label="Filter findings" placeholder="filter" value={text} onChange={setText} />
      )}
      <Failure text={error} />
      <table class="tsp-findings" aria-label="Findings">
        <thead>
          <tr>
            {COLUMNS.map((order) => (
              <th scope="col" aria-sort={order === sort.order ? direction : undefined}>
                <button
                  onClick={() =>
                    setSort({ order, descending: order === sort.order && !sort.descending })
                  }
                >
                  {order}
                  <Icon name="caret" />
                </button>
              </th>
            ))}
          </tr>
        </thead>
        {result?.rows.map((row) => (
          <tbody key={row.number}>
            <tr class="tsp-opener" onClick={() => toggle(row)}>
              <td>
                <Badge kind={row.severity}>{row.severity}</Badge>
              </td>
              <td class="tsp-mono tsp-muted">{row.check}</td>
              <td class="tsp-mono tsp-muted">{row.step}</td>
            </tr>
            <tr>
              <td colSpan={3}>
                <button
                  class="tsp-finding"
                  aria-expanded={row.number === open}
                  onClick={() => toggle(row)}
                >
                  <span class="tsp-line tsp-mono">
                    <Icon name="caret" />
                    <b>{row.op}</b>
                    <Path text={row.module} />
                  </span>
                  <b>
                    <Prose text={row.description} />
                  </b>
                </button>
                {row.number === open && <FindingView number={row.number} step={row.step} />}
              </td>
            </tr>
          </tbody>
        ))}
      </table>
      {result?.total === 0 && <Remark>No finding mentions that.</Remark>}
      {result && result.total > result.rows.length && (
        <Remark>{result.total - result.rows.length} more. Filter to see them.</Remark>
      )}
    </>
  );
}
