import { useEffect, useId, useRef, useState } from "preact/hooks";
import { StepRow } from "../../protocol";
import { useAnswer, useKernel, useSelect } from "../context";
import { Check, TextField } from "../parts/fields";
import { Badge, Failure, Nonfinite, Notes, Path, Remark, RunSubject } from "../parts/text";
import { useScrolling } from "./scrolling";

interface Filter {
  text: string;
  nonfinite: boolean;
}

const PAGE = 60;
const STATISTICS = ["min", "max", "mean", "std"] as const;

export function StepsPanel() {
  const { trace } = useKernel().state;
  const [text, setText] = useState("");
  const [nonfinite, setNonfinite] = useState(false);
  if (!trace) return <Remark>Run a model to see every op.</Remark>;
  return (
    <div class="tsp-panel">
      <RunSubject isBrief />
      <div class="tsp-row">
        <TextField
          label="Filter steps"
          placeholder="filter by module or op"
          value={text}
          onChange={setText}
        />
        <Check label="NaN or inf" value={nonfinite} onChange={setNonfinite} />
      </div>
      <Table filter={{ text, nonfinite }} />
    </div>
  );
}

function Table({ filter }: { filter: Filter }) {
  const { state, reveal } = useKernel();
  const { step } = state.selection;
  const { steps, time } = state.trace!;
  const [select, id] = [useSelect(), useId()];
  const [total, setTotal] = useState(0);
  const scrolling = useScrolling(total);
  const start = Math.max(Math.floor(scrolling.first / PAGE) - 1, 0) * PAGE;
  const { result: page, error } = useAnswer(
    "steps.page",
    { ...filter, start, count: 3 * PAGE + scrolling.count },
    state.version,
  );
  if (page && page.total !== total) setTotal(page.total);

  const located = useAnswer(
    "steps.locate",
    step === null ? null : { ...filter, step },
    state.version,
  );
  const selectedRow = located.stale ? null : (located.result ?? null);
  const bringIntoView = useRef(scrolling.bringIntoView);
  bringIntoView.current = scrolling.bringIntoView;
  const isLaidOut = scrolling.count > 1;
  useEffect(() => {
    if (selectedRow !== null && isLaidOut) bringIntoView.current(selectedRow);
  }, [selectedRow, total, isLaidOut]);

  const onKeyDown = (event: KeyboardEvent) => {
    const jump = scrolling.count - 2;
    const move = { ArrowDown: 1, ArrowUp: -1, PageDown: jump, PageUp: -jump }[event.key];
    if (event.key === "Enter") reveal("Tensor");
    if (!move || !page) return;
    event.preventDefault();
    const here = page.rows.findIndex((row) => row.step === step);
    const wanted = here < 0 ? scrolling.first - page.start : here + move;
    const next = page.rows[Math.max(0, Math.min(wanted, page.rows.length - 1))];
    if (next) select({ step: next.step });
  };

  return (
    <>
      <Failure text={error} />
      <Notes texts={page?.remark ? [page.remark] : []} areGaps />
      <div
        class="tsp-steps tsp-mono"
        role="grid"
        aria-label="Steps"
        aria-rowcount={total + 1}
        aria-activedescendant={step === null ? undefined : `${id}-${step}`}
        tabIndex={0}
        ref={scrolling.element}
        onScroll={scrolling.onScroll}
        onKeyDown={onKeyDown}
        style={{ "--digits": String(steps).length, "--rows": time ? steps : undefined }}
      >
        <div class="tsp-step tsp-step-head" role="row" aria-rowindex={1}>
          {["#", "op", "module", "shape", "dtype", ...STATISTICS, "time", "line"].map((name) => (
            <span role="columnheader">{name}</span>
          ))}
        </div>
        <div class="tsp-step-rows" role="rowgroup" style={{ height: `${scrolling.height}px` }}>
          {page?.rows.map((row, index) => {
            const position = page.start + index;
            const isNear =
              Math.abs(position - scrolling.first - scrolling.count / 2) < scrolling.count;
            return (
              isNear && (
                <div
                  key={row.step}
                  id={`${id}-${row.step}`}
                  class={`tsp-step tsp-marked-${row.mark}`}
                  role="row"
                  aria-rowindex={position + 2}
                  aria-selected={row.step === step}
                  style={{ top: `${scrolling.topOf(position)}px` }}
                  onClick={() => select({ step: row.step }, "Tensor")}
                >
                  <Cells {...row} />
                </div>
              )
            );
          })}
        </div>
        {page?.total === 0 && !page.remark && <Remark>No step matches.</Remark>}
      </div>
    </>
  );
}

function Cells({ step, op, module, value, failed, time, place }: StepRow) {
  const stats = value?.stats;
  const cells = [
    step,
    <b title={op}>{op}</b>,
    <Path text={module} />,
    failed ? (
      <Badge kind="error">raised</Badge>
    ) : (
      <span class={stats?.nan ? "tsp-error" : stats?.inf ? "tsp-warning" : ""} title={value?.shape}>
        {value?.shape}
      </span>
    ),
    stats?.nan || stats?.inf ? <Nonfinite stats={stats} /> : value?.dtype,
    ...STATISTICS.map((name) => stats?.[name]),
    time,
    <span title={place?.text}>{place?.label}</span>,
  ];
  return (
    <>
      {cells.map((cell) => (
        <span role="gridcell">{cell}</span>
      ))}
    </>
  );
}
