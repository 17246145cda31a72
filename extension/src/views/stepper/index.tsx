import { DebuggerState } from "../../protocol";
import { useAction, useKernel } from "../context";
import { IconButton } from "../parts/icons";
import {
  Badge,
  InPython,
  Nonfinite,
  Path,
  PlaceLink,
  Progress,
  Prose,
  Remark,
  Stale,
} from "../parts/text";
import { Breakpoints } from "./breakpoints";
import { canMove, Move, MOVES } from "./moves";

export function StepperPanel() {
  const state = useKernel().state.debugger;
  const { act, error, busy } = useAction();
  if (!state) return <Remark>Press Debug to pause the model after its first op.</Remark>;
  const move = (how: Move) => canMove(state, how) && act("stepper.move", { how });
  const onKeyDown = (event: KeyboardEvent) => {
    const typing = event.target instanceof HTMLInputElement && event.target.type === "text";
    const found = MOVES.find(({ key }) => key === event.key.toUpperCase());
    if (!found || typing || event.ctrlKey || event.metaKey || event.altKey) return;
    event.preventDefault();
    if (!(event.repeat && busy)) move(found.how);
  };
  return (
    <div class="tsp-panel" tabIndex={-1} onKeyDown={onKeyDown}>
      <div class="tsp-toolbar" role="group" aria-label="Stepping">
        {MOVES.map(({ how, label, key }) => (
          <IconButton
            icon={how}
            label={label}
            shortcut={key}
            disabled={!canMove(state, how)}
            onClick={() => move(how)}
          />
        ))}
      </div>
      <Remark>
        <Prose text={state.subject} />
      </Remark>
      <Stale reason={state.stale} />
      <Progress busy={busy} error={error} />
      <div class="tsp-heading" role="status" aria-label="Position">
        <b>{state.title}</b> <span class="tsp-muted">{state.where}</span>
        {state.reasons.map((reason) => (
          <Badge kind="warning">{reason}</Badge>
        ))}
      </div>
      {!state.done && <Frame {...state} />}
      {!state.stopped && <Breakpoints breakpoints={state.breakpoints} />}
      <InPython name="dbg" kind="debugger" />
    </div>
  );
}

function Frame({ source, place, tensors, stack, locals }: DebuggerState) {
  return (
    <>
      {place && (
        <div>
          <div class="tsp-source" role="group" aria-label="Source" tabIndex={0}>
            {source.map(([line, text, here]) => (
              <div aria-current={here}>
                <span class="tsp-muted">{line}</span>
                {text}
              </div>
            ))}
          </div>
          <div class="tsp-caption">
            <PlaceLink place={place} />
          </div>
        </div>
      )}
      <dl class="tsp-pairs tsp-mono" aria-label="Inputs and output">
        {tensors.map(([label, { shape, dtype, stats }]) => (
          <>
            <dt>{label}</dt>
            <dd title={dtype}>
              {shape} <span class="tsp-muted">{stats?.min && `${stats.min} … ${stats.max}`}</span>{" "}
              <Nonfinite stats={stats} />
            </dd>
          </>
        ))}
      </dl>
      <details open>
        <summary>Module stack</summary>
        <ol class="tsp-list tsp-mono" aria-label="Module stack">
          {stack.toReversed().map(({ module, kind }) => (
            <li>
              <Path text={module || "model"} />
              <span class="tsp-muted">{kind}</span>
            </li>
          ))}
        </ol>
      </details>
      <details>
        <summary>Variables</summary>
        <dl class="tsp-pairs tsp-mono">
          {locals.map(([name, brief]) => (
            <>
              <dt>{name}</dt>
              <dd>{brief}</dd>
            </>
          ))}
        </dl>
      </details>
    </>
  );
}
