import { createContext } from "preact";
import { useCallback, useContext, useEffect, useRef, useState } from "preact/hooks";
import { Observable } from "../observable";
import { Badge, CHECKING, Place, Selection, State } from "../protocol";
import { Method, Params, Result, Service } from "../service";
import type { SectionName } from "./sections";
import type { WatchFeed } from "./training/feed";

export type PanelName = SectionName | "Graph" | "Differences" | "Costs";

/** What the views need from wherever they are mounted. */
export interface Host {
  reveal: (panel: PanelName) => void;
  /** Only JupyterLab can go to a line. */
  jump?: (place: Place) => void;
  /** What JupyterLab has heard of the watches in the active notebook. */
  watches?: () => WatchFeed | null;
}

export interface Kernel extends Host {
  service: Service;
  state: State;
  /** Counts the cells that have run, each of which may have made models and tensors. */
  cells: number;
}

export const KernelContext = createContext<Kernel | null>(null);

export function useKernel(): Kernel {
  const kernel = useContext(KernelContext);
  if (!kernel) throw new Error("A panel was mounted without a kernel.");
  return kernel;
}

/** Renders again whenever the source says that it has changed. */
export function useUpdates(source: Observable | null): void {
  const [, setCount] = useState(0);
  useEffect(() => {
    const update = () => setCount((count) => count + 1);
    update(); // it may have changed since the render
    return source?.subscribe(update);
  }, [source]);
}

export interface Answer<M extends Method> {
  result?: Result<M>;
  error?: string;
  /** Whether the result belongs to an earlier question. */
  stale: boolean;
}

/**
 * Asks again when the parameters or the key change; with null parameters, not at all. One request
 * is under way at a time, so that typing or scrolling cannot build up a queue in the kernel.
 */
export function useAnswer<M extends Method>(
  method: M,
  params: Params<M> | null,
  key: unknown = null,
): Answer<M> {
  const { service } = useKernel();
  const question = params && JSON.stringify([params, key]);
  const [answer, setAnswer] = useState<{ to?: string; result?: Result<M>; error?: string }>({});
  const waiting = useRef(false);
  useEffect(() => {
    if (!question || waiting.current || answer.to === question) return;
    waiting.current = true;
    const settle = (outcome: { result?: Result<M>; error?: string }) => {
      waiting.current = false;
      setAnswer({ to: question, ...outcome });
    };
    service.request(method, (JSON.parse(question) as [Params<M>])[0]).then(
      (result) => settle({ result }),
      (error: Error) => settle({ error: error.message }),
    );
  }, [service, method, question, answer]);
  if (!question) return { stale: false };
  const stale = answer.to !== question;
  return { result: answer.result, error: stale ? undefined : answer.error, stale };
}

export interface Action {
  /** `then` is called if it succeeded. */
  act: <M extends Method>(method: M, params: Params<M>, then?: (result: Result<M>) => void) => void;
  error?: string;
  busy: boolean;
}

/** A message is about one model and one run, and goes with them. */
export function subjectOf(state: State | null): string {
  return `${state?.scope?.id} ${state?.version}`;
}

/** For requests that change something. The change itself arrives as new state. */
export function useAction(): Action {
  const { service, state } = useKernel();
  const [failure, setFailure] = useState<{ text: string; subject: string }>();
  const [count, setCount] = useState(0);
  const act = useCallback(
    <M extends Method>(method: M, params: Params<M>, then?: (result: Result<M>) => void) => {
      setFailure(undefined);
      setCount((count) => count + 1);
      void service
        .request(method, params)
        .then(then, ({ message }: Error) =>
          setFailure({ text: message, subject: subjectOf(service.state) }),
        )
        .finally(() => setCount((count) => count - 1));
    },
    [service],
  );
  const error = failure?.subject === subjectOf(state) ? failure.text : undefined;
  return { act, error, busy: count > 0 };
}

const IN_PROGRESS: Badge[] = [["incomplete", "in progress"]];

/** What stands in for a verdict that has this reason to be out of date. Null without one. */
export function staleBadges(reason?: string): Badge[] | null {
  return reason ? [["incomplete", reason === CHECKING ? "checking" : "out of date"]] : null;
}

/** The verdicts to show. One that a request is about to replace would pass for that request's. */
export function useVerdicts(): { trace: Badge[]; comparison: Badge[] } {
  const { service, state } = useKernel();
  const isChecking = service.isAwaiting(["model.start", "probe.start", "findings.backward"]);
  const isComparing = service.isAwaiting(["compare.start", "compare.bisect"]);
  const latest = state.bisection ?? state.comparison;
  const trace = staleBadges(state.trace?.stale) ?? state.trace?.badges ?? [];
  const comparison = staleBadges(latest?.stale) ?? (latest ? [latest.badge] : []);
  return {
    trace: isChecking ? IN_PROGRESS : trace,
    comparison: isComparing ? IN_PROGRESS : comparison,
  };
}

export function useSelect(): (selection: Partial<Selection>, show?: PanelName) => void {
  const { reveal } = useKernel();
  const { act } = useAction();
  return (selection, show) => act("steps.select", selection, show && (() => reveal(show)));
}
