import { ComponentChildren } from "preact";
import { useCallback } from "preact/hooks";
import { GraphTarget } from "../protocol";
import { Service } from "../service";
import { useAction, useKernel, useSelect } from "./context";
import { useExtraction } from "./extraction";
import { GraphView } from "./graph";
import { gunzipped } from "./graph/gzip";
import { Ask } from "./graph/host";
import { Progress, Remark, RunSubject, Stale } from "./parts/text";

// Each widget has its own copy of this module, so the one that they share is on the page.
const page = globalThis as { tensorscopeLayoutWorker?: Promise<string> };

function fetchWorker(service: Service): Promise<string> {
  page.tensorscopeLayoutWorker ??= service
    .request("graph.worker", {})
    .then(gunzipped)
    .catch((error) => {
      delete page.tensorscopeLayoutWorker;
      throw error;
    });
  return page.tensorscopeLayoutWorker;
}

type GraphMethod = "graph.ask" | "graph.ask_comparison" | "profile.ask_graph";

function useSource(method: GraphMethod) {
  const { service } = useKernel();
  return {
    ask: useCallback<Ask>(
      (question, params) => service.request(method, { method: question, params }) as Promise<never>,
      [service, method],
    ),
    layoutWorker: useCallback(() => fetchWorker(service), [service]),
  };
}

/** The reference's graph in the latest comparison, coloured by error. */
export function DifferencesPanel() {
  const { comparison } = useKernel().state;
  const { request, notice } = useExtraction(comparison?.id);
  if (!comparison) return <Remark>Compare two models to see where they diverge.</Remark>;
  const savePage = () => request("graph.save", { of: "comparison" });
  return (
    <ResultGraph method="graph.ask_comparison" {...comparison} savePage={savePage}>
      <Remark>{comparison.title}</Remark>
      {notice}
    </ResultGraph>
  );
}

/** The latest profile's graph, coloured by its costs. */
export function CostsPanel() {
  const { profile } = useKernel().state;
  if (!profile) return <Remark>Profile a model to see where its time goes.</Remark>;
  return <ResultGraph method="profile.ask_graph" {...profile} />;
}

interface ResultProps {
  method: GraphMethod;
  id: number;
  stale: string;
  savePage?: () => void;
  children?: ComponentChildren;
}

function ResultGraph({ method, id, stale, savePage, children }: ResultProps) {
  return (
    <div class="tsp-graph">
      {children}
      <Stale reason={stale} />
      <div>
        <GraphView
          {...useSource(method)}
          selection={{ step: null, node: null }}
          onSelect={() => {}}
          version={`${id}`}
          actions={[]}
          savePage={savePage}
        />
      </div>
    </div>
  );
}

/** The graph explorer, joined to the kernel and to the other panels. */
export function GraphPanel() {
  const { service, state, reveal, jump } = useKernel();
  const [select, { act, error, busy }, { request: extract, notice }] = [
    useSelect(),
    useAction(),
    useExtraction(),
  ];
  const source = useSource("graph.ask");
  if (!state.version) return <Remark>Run a model to see its graph.</Remark>;
  const findingAt = ({ step }: GraphTarget) =>
    state.trace?.reproducible.find(([, at]) => at !== null && at === step)?.[0];
  const canHook = ({ pattern }: GraphTarget) =>
    !!pattern && state.graphHooks?.includes(pattern) === false;
  const actions = [
    {
      label: "Inspect",
      offered: ({ step }: GraphTarget) => step !== null && !!state.trace,
      run: ({ step, node }: GraphTarget) => select({ step, node }, "Tensor"),
    },
    {
      label: "Hook",
      offered: canHook,
      run: ({ pattern }: GraphTarget) => act("hooks.add", { pattern: pattern!, of_graph: true }),
    },
    {
      label: "Break here",
      offered: ({ pattern }: GraphTarget) => !!pattern && !!state.trace?.canReplay,
      run: ({ pattern, step, isCluster }: GraphTarget) =>
        act("stepper.run_to", { pattern: pattern!, step: isCluster ? null : step }, () =>
          reveal("Stepper"),
        ),
    },
    {
      label: "Extract",
      offered: ({ step }: GraphTarget) => step !== null && !!state.trace?.canReplay,
      run: ({ step, node, isCluster }: GraphTarget) =>
        extract("extraction.extract", isCluster ? { cluster: node } : { step: step! }),
    },
    {
      label: "Write a reproducer",
      offered: (target: GraphTarget) => findingAt(target) !== undefined,
      run: (target: GraphTarget) => extract("extraction.reproduce", { number: findingAt(target)! }),
    },
  ];
  return (
    <div class="tsp-graph">
      <Progress busy={busy} error={error} />
      <RunSubject />
      {jump && !state.trace && <Stale reason={state.scope?.stale} />}
      {notice}
      <div>
        <GraphView
          {...source}
          version={state.version}
          selection={state.selection}
          onSelect={({ step, node }) => select({ step, node })}
          actions={actions}
          savePage={() => extract("graph.save", { of: "model" })}
          measure={(id) => service.request("graph.measure", { id })}
        />
      </div>
    </div>
  );
}
