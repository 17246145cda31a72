/** What the kernel sends. `tensorscope/jupyter/panels/` has the other half of each type. */

export const PROTOCOL = 3;

export interface Statistics {
  min: string;
  max: string;
  mean: string;
  std: string;
  nan: number;
  inf: number;
}

export interface Value {
  shape: string;
  dtype: string;
  device: string;
  stats: Statistics | null;
}

export interface Place {
  label: string;
  line: number;
  text: string;
  cell: number | null;
  /** The start of that cell's text, as it ran. */
  cellText: string;
  path: string | null;
}

export interface ScopeState {
  id: number;
  name: string;
  facts: string[];
  /** The variable or file that it came from, if that is known. */
  source: string | null;
  /** What the sidebar last ran this model on. */
  inputs: string;
  device: string;
  dtype: string;
}

/** One claim of a verdict. Only a run that was fully checked is "good". */
export type Claim = [level: "error" | "warning" | "incomplete" | "good", text: string];

export interface TraceState {
  name: string;
  /** The model, dtype and inputs that it is of. */
  subject: string;
  /** Why it is out of date. Empty if it is not. */
  stale: string;
  steps: number;
  time: string;
  findings: number;
  badges: Claim[];
  /** What was not checked. */
  gaps: string[];
  notes: string[];
  canBackward: boolean;
  canReplay: boolean;
  reproducible: [finding: number, step: number | null][];
}

export interface DebuggerState {
  id: number;
  subject: string;
  title: string;
  where: string;
  reasons: string[];
  done: boolean;
  stopped: boolean;
  stack: { module: string; kind: string }[];
  place: Place | null;
  source: [line: number, text: string, here: boolean][];
  tensors: [label: string, value: Value][];
  locals: [name: string, brief: string][];
  breakpoints: { number: number; enabled: boolean; text: string }[];
}

export interface ResultState {
  id: number;
  badge: Claim;
  stale: string;
}

export interface Selection {
  step: number | null;
  node: string | null;
  kept: string | null;
}

export interface State {
  protocol: number;
  /** Changes whenever the steps, the findings or the graph may have. Empty if there are none. */
  version: string;
  scope: ScopeState | null;
  hooks: { id: number; pattern: string; summary: string }[];
  /** The patterns that are hooked in the graph's model. Null if that cannot be hooked. */
  graphHooks: string[] | null;
  debugger: DebuggerState | null;
  trace: TraceState | null;
  comparison: ResultState | null;
  bisection: ResultState | null;
  selection: Selection;
}

/** In place of the state. `frozen` is the text of a debugger that a later cell has moved on. */
export type NoState = { protocol: number } & ({ failure: string } | { frozen: string });

export type Message =
  | { state: State | NoState }
  | { started: string }
  | { id: string; result?: unknown; error?: string };
