import { useState } from "preact/hooks";
import { HookMatches } from "../../protocol";
import { useAction, useAnswer, useKernel } from "../context";
import { Choice, Form, TextField } from "../parts/fields";
import { IconButton } from "../parts/icons";
import { counted, Failure, Path, Remark } from "../parts/text";

export function HooksPanel() {
  const { state } = useKernel();
  const { act, error } = useAction();
  const [pattern, setPattern] = useState("");
  const [on, setOn] = useState("output");
  const asked = state.scope && pattern.trim() ? { pattern } : null;
  const matches = useAnswer("hooks.match", asked, [state.scope?.id, state.version]);
  if (!state.scope) return <Remark>Pick a model, then keep its tensors by glob.</Remark>;
  return (
    <div class="tsp-panel">
      <Form onSubmit={() => act("hooks.add", { pattern, on }, () => setPattern(""))}>
        <TextField
          label="Hook pattern"
          placeholder="*.attn"
          value={pattern}
          onChange={setPattern}
        />
        <Choice label="What to keep" value={on} onChange={setOn}>
          <option>output</option>
          <option>input</option>
          <option>grad</option>
        </Choice>
        <button class="tsp-button" disabled={!asked || (!matches.stale && !matches.result?.usable)}>
          Hook
        </button>
      </Form>
      <div aria-live="polite">{matches.result && <MatchList {...matches.result} />}</div>
      <Failure text={error ?? matches.error} />
      <ul class="tsp-list" aria-label="Hooks">
        {state.hooks.map(({ id, pattern, summary }) => (
          <li key={id}>
            <span class="tsp-grow" title={summary}>
              <b class="tsp-mono">{pattern}</b> <span class="tsp-muted">{summary}</span>
            </span>
            <IconButton
              icon="remove"
              label={`Remove the hook ${pattern}`}
              onClick={() => act("hooks.remove", { id })}
            />
          </li>
        ))}
      </ul>
    </div>
  );
}

function MatchList({ total, names, remark }: HookMatches) {
  if (!total) return <Remark>{remark}</Remark>;
  return (
    <>
      <Remark>Matches {counted(total, "name")}</Remark>
      <ul class="tsp-list tsp-matches tsp-mono" aria-label="Matches" tabIndex={0}>
        {names.map((name) => (
          <li>
            <Path text={name} />
          </li>
        ))}
        {total > names.length && <li class="tsp-muted">and {total - names.length} more</li>}
      </ul>
    </>
  );
}
