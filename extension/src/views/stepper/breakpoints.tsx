import { useState } from "preact/hooks";
import { DebuggerState } from "../../protocol";
import { useAction } from "../context";
import { Check, Form, TextField } from "../parts/fields";
import { IconButton } from "../parts/icons";
import { Failure } from "../parts/text";

export function Breakpoints({ breakpoints }: Pick<DebuggerState, "breakpoints">) {
  const { act, error } = useAction();
  const [pattern, setPattern] = useState("");
  const [nonfinite, setNonfinite] = useState(false);
  return (
    <>
      <Form onSubmit={() => act("stepper.add", { pattern, nonfinite }, () => setPattern(""))}>
        <TextField
          label="Breakpoint pattern"
          placeholder="*.mlp"
          value={pattern}
          onChange={setPattern}
        />
        <Check label="if NaN or inf" value={nonfinite} onChange={setNonfinite} />
        <button class="tsp-button" disabled={!pattern.trim() && !nonfinite}>
          Break
        </button>
      </Form>
      <Failure text={error} />
      <ul class="tsp-list tsp-mono" aria-label="Breakpoints">
        {breakpoints.map(({ number, enabled, text }) => (
          <li key={number}>
            <span class="tsp-grow" title={text}>
              <Check
                label={`${number}  ${text}`}
                value={enabled}
                onChange={(enabled) => act("stepper.change", { number, enabled })}
              />
            </span>
            <IconButton
              icon="remove"
              label={`Remove breakpoint ${number}`}
              onClick={() => act("stepper.change", { number, enabled: null })}
            />
          </li>
        ))}
      </ul>
    </>
  );
}
