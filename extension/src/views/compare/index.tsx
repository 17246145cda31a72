import { useState } from "preact/hooks";
import { useAction, useAnswer, useKernel } from "../context";
import { Placement, SourceOptions } from "../model/choices";
import { Choice, Form, TextField } from "../parts/fields";
import {
  counted,
  Failure,
  InPython,
  Notes,
  Path,
  PlaceLink,
  Progress,
  Prose,
  Remark,
  Stale,
} from "../parts/text";
import { Curve } from "./curve";
import { Plan } from "./plan";

const PAGE = 100;
const LEVELS: Record<string, string> = { new: "error", raised: "error", inherited: "warning" };

export function ComparePanel() {
  const { state, cells } = useKernel();
  const { trace, comparison, bisection } = state;
  const { act, error, busy } = useAction();
  const { result: choices } = useAnswer("model.choices", {}, cells);
  const [wanted, setWanted] = useState({ source: "", device: "", dtype: "" });
  const [target, setTarget] = useState("0.01");
  const change = (part: Partial<typeof wanted>) => setWanted({ ...wanted, ...part });
  return (
    <div class="tsp-panel">
      {trace?.canReplay ? (
        <>
          <Remark>
            Model and inputs of the run of <Prose text={trace.subject} />
          </Remark>
          <Placement choices={choices} {...wanted} onChange={change} />
          <Form onSubmit={() => act("compare.start", wanted)}>
            <Choice
              label="Candidate"
              value={wanted.source}
              onChange={(source) => change({ source })}
            >
              <option value="">The same model</option>
              <SourceOptions choices={choices} />
            </Choice>
            <button class="tsp-button" disabled={busy}>
              Compare
            </button>
          </Form>
          <Form onSubmit={() => act("compare.bisect", { ...wanted, target })}>
            <span class="tsp-muted tsp-target" aria-hidden="true">
              Target error
            </span>
            <TextField label="Target error" value={target} onChange={setTarget} />
            <button
              class="tsp-button"
              disabled={busy}
              title="Find the fewest modules to leave in float or uncompiled"
            >
              Bisect
            </button>
          </Form>
        </>
      ) : (
        <Remark>Run a model, then compare another with it on the same inputs.</Remark>
      )}
      <Progress busy={busy} error={error} />
      <Stale reason={(bisection ?? comparison)?.stale} />
      {bisection ? (
        <Plan key={bisection.id} id={bisection.id} />
      ) : (
        comparison && <Outcome key={comparison.id} id={comparison.id} />
      )}
      {bisection ? (
        <InPython name="plan" kind="bisection" />
      ) : (
        comparison && <InPython name="diff" kind="comparison" />
      )}
    </div>
  );
}

function Outcome({ id }: { id: number }) {
  const { reveal } = useKernel();
  const { result: details, error } = useAnswer("compare.details", {}, id);
  if (!details) return <Failure text={error} />;
  const { first } = details;
  const sentences = [first?.size, ...details.summary].filter(Boolean).join(" ");
  return (
    <div class="tsp-details" role="group" aria-label="Comparison">
      <b>{details.title}</b>
      {details.caveats.length > 0 && <p class="tsp-headline">{details.headline}.</p>}
      <Notes texts={details.caveats} areGaps />
      {first && (
        <>
          <span class="tsp-line tsp-mono">
            <b class="tsp-error">{first.op}</b>
            <Path text={first.module} />
          </span>
          {first.code && (
            <div class="tsp-source tsp-wrap">
              <div>{first.code}</div>
            </div>
          )}
          <p>
            <b class="tsp-label">Cause</b> <Prose text={first.cause} />
          </p>
        </>
      )}
      <p>
        <Prose text={sentences} />
      </p>
      <Notes texts={details.notes} />
      <Curve errors={details.curve} marker={details.marker} />
      <div class="tsp-links">
        {first?.place && <PlaceLink place={first.place} />}
        <button class="tsp-link" onClick={() => reveal("Differences")}>
          Show in graph
        </button>
      </div>
      <Rows first={details.start} total={details.total} />
    </div>
  );
}

function Rows({ first, total }: { first: number; total: number }) {
  const [start, setStart] = useState(total > PAGE ? first : 0);
  const { result: rows = [], error } = useAnswer("compare.page", { start });
  return (
    <details>
      <summary>{counted(total, "row")}</summary>
      <Failure text={error} />
      <ol key={start} class="tsp-list tsp-mono tsp-matches" aria-label="Rows" tabIndex={0}>
        {rows.map(([number, op, module, status, error]) => (
          <li title={`Row ${number}: ${status}`}>
            <b>{op}</b>
            <Path text={module} />
            <span class={`tsp-${LEVELS[status] ?? "muted"}`}>{error || status}</span>
          </li>
        ))}
      </ol>
      {total > PAGE && (
        <div class="tsp-row">
          <span class="tsp-grow tsp-muted">{`${start} to ${Math.min(start + PAGE, total) - 1}`}</span>
          <button
            class="tsp-button"
            disabled={!start}
            onClick={() => setStart(Math.max(start - PAGE, 0))}
          >
            Earlier
          </button>
          <button
            class="tsp-button"
            disabled={start + PAGE >= total}
            onClick={() => setStart(start + PAGE)}
          >
            Later
          </button>
        </div>
      )}
    </details>
  );
}
