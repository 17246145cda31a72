/** The answers of tensorscope/graph/explorer.py, and what the host gives the view. */

export type Role = "error" | "cause" | "warning" | "path" | "";
export type Measure = "error" | "magnitude" | "nonfinite" | "seconds" | "memory" | "parameters";

export interface Heading {
  id: string;
  kind: "node" | "input" | "output" | "cluster" | "repeat" | "unit" | "part";
  title: string;
  subtitle: string;
  role: Role;
}

/** It holds the leaves from `start` up to `stop`. A read's `source` is a leaf too. */
export interface Box extends Heading {
  start: number;
  stop: number;
  opens: boolean;
  isArithmetic: boolean;
  measures: Partial<Record<Measure, number>>;
  reads: [source: number, shape: string, isArithmetic: boolean, isBlamed: boolean][];
  /** How many reads were left out. */
  undrawn: number;
}

export interface FindingPlace {
  id: string | null;
  role: Role;
  text: string;
}

export interface Overview {
  name: string;
  nodes: number;
  arithmetic: number;
  measures: Measure[];
  open: string[];
  findings: { effect: FindingPlace; cause: FindingPlace | null }[];
}

export interface GraphTarget {
  node: string | null;
  step: number | null;
  pattern: string | null;
  isCluster: boolean;
}

export interface Details {
  name: string;
  target: GraphTarget | null;
  marks: { role: Role; text: string }[];
  sections: {
    title: string;
    rows: [name: string, text: string, note?: string, leadsTo?: string][];
    more: number;
  }[];
}

export interface Matches {
  matches: (Heading & { name: string })[];
  total: number;
}

export interface Locator {
  id?: string | null;
  node?: string | null;
  step?: number | null;
}

export interface Requests {
  overview: [object, Overview];
  /** The children of each. The answer may stop short, to stay small. */
  levels: [{ ids: string[] }, { levels: Record<string, Box[]> }];
  details: [{ id: string }, Details];
  locate: [Locator, { path: string[] }];
  search: [{ text: string }, Matches];
}

export interface GraphProps {
  request: (method: string, params?: object) => Promise<unknown>;
  /** The text of ELK's worker script. */
  layoutWorker: () => Promise<string>;
  version: string;
  selection: { step: number | null; node: string | null };
  onSelect: (target: GraphTarget) => void;
  actions: {
    label: string;
    offered: (target: GraphTarget) => boolean;
    run: (target: GraphTarget) => void;
  }[];
}
