import { useState } from "preact/hooks";
import { useAction, useKernel, useVerdicts } from "../context";
import { Check, Form, TextField } from "../parts/fields";
import { InPython, Progress, Remark, Verdict } from "../parts/text";

/** Starts the experiments of `scope.probe` on the inputs above. Their report is a trace's. */
export function ProbeForm({ inputs }: { inputs: string }) {
  const { reveal, service, state } = useKernel();
  const { act, error, busy } = useAction();
  const [batch, setBatch] = useState("0");
  const [causal, setCausal] = useState("");
  const [gradients, setGradients] = useState(false);
  const [probed, setProbed] = useState<string>();
  const badges = useVerdicts().trace;
  const done = () => {
    setProbed(service.state?.version);
    reveal("Findings");
  };
  const start = () => !busy && act("probe.start", { inputs, batch, causal, gradients }, done);
  return (
    <details class="tsp-probe">
      <summary>Probe for silent bugs</summary>
      <div class="tsp-panel">
        <Remark>
          Runs the model several times on these inputs, to see whether it is deterministic, and
          whether other samples, later positions, padding or a KV cache change its result.
        </Remark>
        <Form onSubmit={start}>
          <span class="tsp-remark">batch axis</span>
          <TextField label="Batch axis" placeholder="none" value={batch} onChange={setBatch} />
          <span class="tsp-remark">causal axis</span>
          <TextField label="Causal axis" placeholder="none" value={causal} onChange={setCausal} />
          <button class="tsp-button">Probe</button>
        </Form>
        <Check label="Check each custom backward" value={gradients} onChange={setGradients} />
        {probed === state.version && (
          <>
            <div class="tsp-heading">
              <Verdict badges={badges} />
              <button class="tsp-link" onClick={() => reveal("Findings")}>
                Show the report
              </button>
            </div>
            <InPython name="probe" kind="trace" />
          </>
        )}
        <Progress busy={busy} error={error} />
      </div>
    </details>
  );
}
