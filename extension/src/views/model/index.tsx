import { useState } from "preact/hooks";
import { CHECKING } from "../../protocol";
import { useAction, useAnswer, useKernel } from "../context";
import { Choice, Form, once, TextField } from "../parts/fields";
import { Notes, Progress, Remark } from "../parts/text";
import { splitArguments, toggled } from "./arguments";
import { Placement, SourceOptions } from "./choices";
import { ProbeForm } from "./probe";

// No variable or file can have these names.
const [CURRENT, OTHER] = ["/current", "/other"];

export function ModelPanel() {
  const { state, reveal, cells } = useKernel();
  const { scope, trace } = state;
  const { act, error, busy } = useAction();
  const { result: choices, error: unlisted } = useAnswer("model.choices", {}, [cells, scope?.id]);
  const { result: facts } = useAnswer("model.facts", scope && {}, [
    cells,
    scope?.id,
    trace?.id,
    trace?.stale === CHECKING ? "" : trace?.stale,
  ]);
  const [typed, setTyped] = useState<string | null>(null);
  const source = scope?.source ?? null;
  // Each model has its own inputs. The kernel knows those that it last ran on.
  const label = source ?? scope?.name ?? "";
  const [drafts, setDrafts] = useState(new Map<string, string>());
  const inputs = drafts.get(label) ?? scope?.inputs ?? "";
  const setInputs = (text: string) => setDrafts(new Map(drafts).set(label, text));
  const listed = choices?.models.some((x) => x.name === source) || choices?.files.includes(source!);
  const [device, dtype] = [scope?.device ?? "", scope?.dtype ?? ""];

  const load = (wanted: { source: string | null; device?: string; dtype?: string }) =>
    act("model.load", { device, dtype, ...wanted }, () => setTyped(null));
  const pick = (value: string) => {
    if (value === OTHER) setTyped("");
    else if (value === CURRENT) setTyped(null);
    else load({ source: value, dtype: "" });
  };
  const start = (debug: boolean) =>
    !busy && act("model.start", { inputs, debug }, () => reveal(debug ? "Stepper" : "Findings"));
  const given = splitArguments(inputs);

  return (
    <div class="tsp-panel">
      <Choice
        label="Model"
        value={typed !== null ? OTHER : listed ? source! : CURRENT}
        onChange={pick}
      >
        {!listed && <option value={CURRENT}>{scope?.name ?? "Pick a model…"}</option>}
        <SourceOptions choices={choices} />
        <option value={OTHER}>Another file or hf:NAME…</option>
      </Choice>
      {typed !== null && (
        <Form onSubmit={() => load({ source: typed, dtype: "" })}>
          <TextField
            label="Path or hf:NAME"
            placeholder="path or hf:NAME"
            value={typed}
            onChange={setTyped}
          />
          <button class="tsp-button" disabled={!typed.trim()}>
            Load
          </button>
        </Form>
      )}
      {scope && (
        <>
          <Placement {...{ choices, device, dtype }} onChange={(x) => load({ source, ...x })} />
          {scope.stale ? (
            <Notes texts={[`${scope.stale} Run loads it again.`]} />
          ) : (
            <Remark>{facts?.join(" · ")}</Remark>
          )}
          {!!choices?.inputs.length && (
            <div class="tsp-chips" role="group" aria-label="Tensors in this notebook">
              {choices.inputs.map(({ name, code, detail }) => (
                <button
                  class="tsp-chip"
                  aria-pressed={given.includes(code)}
                  onClick={() => setInputs(toggled(inputs, code))}
                >
                  {name} <span class="tsp-muted">{detail}</span>
                </button>
              ))}
            </div>
          )}
          <Form onSubmit={() => start(false)}>
            <TextField
              label="Inputs"
              placeholder={choices?.parameters.slice(0, 3).join(", ") || "inputs"}
              value={inputs}
              onChange={setInputs}
            />
            <button class="tsp-button tsp-primary">Run</button>
            <button class="tsp-button" type="button" onClick={once(() => start(true))}>
              Debug
            </button>
          </Form>
          <ProbeForm inputs={inputs} />
        </>
      )}
      {choices?.remark && <Remark>{choices.remark}</Remark>}
      <Progress busy={busy} error={error ?? unlisted} />
    </div>
  );
}
