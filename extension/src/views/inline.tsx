import { useState } from "preact/hooks";
import { Service } from "../service";
import { KernelContext, PanelName, useKernel, useUpdates, useVerdicts } from "./context";
import { FindingsPanel } from "./findings";
import { GraphPanel } from "./graph-panel";
import "./panels.css";
import { counted, Failure, Notes, Prose, Remark, Verdict, WAITING } from "./parts/text";
import { StepperPanel } from "./stepper";
import { StepsPanel } from "./steps";
import { TensorPanel } from "./tensor";

/** One trace, debugger or graph under a cell. */
export function Inline({ service }: { service: Service }) {
  useUpdates(service);
  const [chosen, setChosen] = useState<PanelName>();
  const [inspecting, setInspecting] = useState(false);
  const { state, failure, frozen } = service;
  if (frozen) return <pre>{frozen}</pre>;
  if (!state?.version) {
    const reason = state
      ? "This is no longer in the kernel. Keep it in a variable."
      : "Waiting for the kernel…";
    return failure ? <Failure text={failure} /> : <Remark>{reason}</Remark>;
  }
  const hasFindings = !!state.trace && state.trace.findings > 0;
  const kept = chosen === "Stepper" && !state.debugger ? undefined : chosen;
  const tab = kept ?? (state.debugger ? "Stepper" : hasFindings ? "Findings" : "Steps");
  const reveal = (panel: PanelName) => {
    setInspecting(inspecting || panel === "Tensor");
    setChosen(panel === "Tensor" ? tab : panel);
  };
  return (
    <KernelContext.Provider value={{ service, state, reveal, cells: 0 }}>
      {/* The notebook would take single keys for its own commands. */}
      <div class="tsp-root tsp-inline" data-lm-suppress-shortcuts>
        {state.trace ? (
          <Tabs tab={tab} inspecting={inspecting} onToggle={() => setInspecting(!inspecting)} />
        ) : (
          <GraphPanel />
        )}
        {service.delay === "waiting" && (
          <p class="tsp-waiting" role="status">
            {WAITING}
          </p>
        )}
      </div>
    </KernelContext.Provider>
  );
}

const PANELS = {
  Stepper: StepperPanel,
  Findings: FindingsPanel,
  Steps: StepsPanel,
  Graph: GraphPanel,
};

function Tabs(props: { tab: PanelName; inspecting: boolean; onToggle: () => void }) {
  const { state, reveal } = useKernel();
  const [trace, verdicts] = [state.trace!, useVerdicts()];
  const names = Object.keys(PANELS).slice(state.debugger ? 0 : 1) as PanelName[];
  const Panel = PANELS[props.tab as keyof typeof PANELS];
  return (
    <>
      <div class="tsp-heading">
        <b class="tsp-title">
          <Prose text={trace.subject} />
        </b>
        <Verdict badges={verdicts.trace} />
        <span class="tsp-muted">{counted(trace.steps, "step")}</span>
        <span class="tsp-muted">{trace.time}</span>
      </div>
      {props.tab !== "Findings" && <Notes texts={trace.gaps} areGaps />}
      <nav class="tsp-tabs" aria-label="Views">
        {names.map((name) => (
          <button aria-pressed={name === props.tab} onClick={() => reveal(name)}>
            {name}
          </button>
        ))}
        <button aria-pressed={props.inspecting} onClick={props.onToggle}>
          Tensor
        </button>
      </nav>
      <Panel />
      {props.tab !== "Findings" && <Notes texts={trace.notes} />}
      {props.inspecting && <TensorPanel />}
    </>
  );
}
