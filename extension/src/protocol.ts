// Written by `python extension/generate_protocol.py`. Change the Python, not this file.

export const PROTOCOL = 4;

export const CHECKING = "Checking whether the model has changed.";

export type Message = { state: State | Failed | Frozen } | Started | Reply;

export interface State {
  protocol: number;
  /** The latest comparison's badge. */
  comparison: ResultState | null;
  /** The latest bisection's badge. */
  bisection: ResultState | null;
  /** The current scope's hooks. */
  hooks: HookState[];
  /** The patterns that are hooked in the graph's model. None if that cannot be hooked. */
  graphHooks: string[] | null;
  /** The current scope, and where it came from. */
  scope: ScopeState | null;
  /** The latest profile. */
  profile: ProfileState | null;
  /** The debugger's position, frame and breakpoints. */
  debugger: DebuggerState | null;
  /** Changes whenever the steps, the findings or the graph may have. Empty if there are none. */
  version: string;
  /** The trace's size, verdict and notes, and what can be done with it. */
  trace: TraceState | null;
  /** The user's choice, or else where the debugger is, or else the first finding. */
  selection: Selection;
  /** The latest watch, and whether its model is still the current one. */
  watch: WatchState | null;
}

export interface Requests {
  "attention.modules": { params: Record<string, never>; result: [string, number][] };
  "attention.heads": { params: { sample?: number; head?: number; spans?: [[number, number], [number, number]] | null }; result: Heads | null };
  "compare.start": { params: { source: string | null; device: string; dtype: string }; result: null };
  "compare.details": { params: Record<string, never>; result: ComparisonDetails };
  "compare.page": { params: { start: number }; result: ComparedRow[] };
  "compare.bisect": { params: { source: string | null; device: string; dtype: string; target: string }; result: null };
  "compare.plan": { params: Record<string, never>; result: PlanDetails };
  "extraction.extract": { params: { cluster?: string | null; step?: number }; result: Extracted };
  "extraction.reproduce": { params: { number: number }; result: Extracted };
  "findings.page": { params: { text: string; order: string; descending: boolean }; result: FindingPage };
  "findings.details": { params: { number: number }; result: FindingDetails };
  "findings.backward": { params: Record<string, never>; result: null };
  "graph.ask": { params: { method: string; params: Record<string, unknown> }; result: unknown };
  "graph.ask_comparison": { params: { method: string; params: Record<string, unknown> }; result: unknown };
  "graph.measure": { params: { id: string }; result: DetailSection };
  "graph.save": { params: { of: "model" | "comparison" }; result: Extracted };
  "graph.worker": { params: Record<string, never>; result: Uint8Array };
  "hooks.match": { params: { pattern: string }; result: HookMatches };
  "hooks.add": { params: { pattern: string; on?: string; of_graph?: boolean }; result: null };
  "hooks.remove": { params: { id: number }; result: null };
  "model.facts": { params: Record<string, never>; result: string[] };
  "model.choices": { params: Record<string, never>; result: Choices };
  "model.load": { params: { source: string | null; device: string; dtype: string }; result: null };
  "model.start": { params: { inputs: string; debug: boolean }; result: null };
  "probe.start": { params: { inputs: string; batch: string; causal: string; gradients: boolean }; result: null };
  "profile.start": { params: { inputs: string; backward: boolean }; result: null };
  "profile.details": { params: Record<string, never>; result: ProfileDetails };
  "profile.rows": { params: { grouping: "modules" | "lines" | "ops" | "alive"; measure: string; path: number[] }; result: CostRows };
  "profile.ask_graph": { params: { method: string; params: Record<string, unknown> }; result: unknown };
  "source.hints": { params: Record<string, never>; result: HintedText[] };
  "source.calls": { params: { name: string; line: number; start: number }; result: LineCalls };
  "stepper.move": { params: { how: "step" | "next" | "into" | "out" | "back" | "resume" | "reverse" | "stop" }; result: null };
  "stepper.add": { params: { pattern: string; nonfinite?: boolean }; result: null };
  "stepper.run_to": { params: { pattern: string; step?: number | null }; result: null };
  "stepper.change": { params: { number: number; enabled: boolean | null }; result: null };
  "steps.page": { params: { text: string; nonfinite: boolean; start: number; count: number }; result: StepPage };
  "steps.locate": { params: { text: string; nonfinite: boolean; step: number }; result: number | null };
  "steps.select": { params: { step?: number | null; node?: string | null; kept?: string | null }; result: null };
  "tensor.kept": { params: Record<string, never>; result: string[] };
  "tensor.view": { params: { output?: number; axes?: (number | null)[] | null; index?: number[] | null; spans?: [[number, number], [number, number]] | null }; result: TensorView };
  "training.latest": { params: Record<string, never>; result: WatchFrame | null };
}

export interface GraphRequests {
  overview: { params: Record<string, never>; result: Overview };
  levels: { params: { ids: string[] }; result: Levels };
  details: { params: { id: string }; result: BoxDetails };
  locate: { params: { id?: string | null; node?: string | null; step?: number | null }; result: BoxPath };
  search: { params: { text: string }; result: BoxMatches };
}

/** One claim of a verdict, with the level that gives it its colour. */
export type Badge = [level: "error" | "warning" | "incomplete" | "good", text: string];

/** A histogram of the finite elements. */
export interface Bars {
  edges: string[];
  counts: number[];
  sampled: boolean;
}

/** The details pane of one box. `hasUnmeasured` tells of weights without statistics. */
export interface BoxDetails {
  name: string;
  target: GraphTarget | null;
  hasUnmeasured: boolean;
  marks: MarkText[];
  sections: DetailSection[];
}

/** A box that a search found. */
export interface BoxMatch {
  id: string;
  kind: string;
  title: string;
  subtitle: string;
  role: string;
  name: string;
}

/** The first of the `total` boxes that a search found. */
export interface BoxMatches {
  matches: BoxMatch[];
  total: number;
}

/** The boxes around one, outermost first, and itself. Empty if there is no such box. */
export interface BoxPath {
  path: string[];
}

/** A breakpoint. `text` has its pattern and its condition. */
export interface BreakpointState {
  number: number;
  enabled: boolean;
  text: string;
}

/** One tensor of a result, with its name or its place in a tuple. */
export interface CallTensor {
  name: string;
  step: number | null;
  value: ValueText;
}

/** One step on the way from a cause to its finding. */
export interface ChainLink {
  step: number | null;
  op: string;
  module: string;
  shape: string;
  effect: string;
}

/** What the notebook and its folder offer. `remark` names what could not be read. */
export interface Choices {
  models: ModelChoice[];
  files: string[];
  devices: string[];
  inputs: InputChoice[];
  parameters: string[];
  remark: string;
}

/** One pair of tensors. */
export type ComparedRow = [number: number, op: string, module: string, status: string, error: string];

/** A comparison. `caveats` say what it left out, and `start` is the row to list from. */
export interface ComparisonDetails {
  title: string;
  headline: string;
  caveats: string[];
  first: Divergence | null;
  summary: string[];
  notes: string[];
  curve: (number | null)[];
  marker: number | null;
  start: number;
  total: number;
}

/** A module, line, op or block. `share` is of the whole call, and a module has a `child`, its number among its caller's. */
export interface CostRow {
  name: string;
  detail: string;
  amount: string;
  share: number;
  facts: string;
  place: Place | null;
  child: number | null;
}

/** The dearest of `total` rows. `trail` names the modules that lead to them. */
export interface CostRows {
  trail: string[];
  rows: CostRow[];
  total: number;
}

/** One quantity against the iterations. */
export interface CurveChart {
  title: string;
  isLog: boolean;
  series: CurveSeries[];
}

/** The finite values of the span of iterations that begins at `start`. */
export type CurvePoint = [start: number, low: number, mean: number, high: number];

/** One line of a chart. `nonfinite` has the start of each span that had such a value. */
export interface CurveSeries {
  name: string;
  latest: string;
  points: CurvePoint[];
  nonfinite: ([number, "NaN" | "inf"])[];
}

/** Each line of `source` is its number, its text and whether it is the current one. */
export interface DebuggerState {
  id: number;
  subject: string;
  stale: string;
  title: string;
  where: string;
  reasons: string[];
  done: boolean;
  stopped: boolean;
  stack: OpenCall[];
  place: Place | null;
  source: [number, string, boolean][];
  tensors: [string, ValueText][];
  locals: [string, string][];
  breakpoints: BreakpointState[];
}

/** A row is a name and a text; then maybe a note; then maybe the box that it leads to. */
export interface DetailSection {
  title: string;
  rows: string[][];
  more: number;
}

/** The first op that adds error. */
export interface Divergence {
  op: string;
  module: string;
  code: string;
  place: Place | null;
  cause: string;
  size: string;
}

/** It holds the leaves from `start` up to `stop`. `undrawn` counts the reads left out. */
export interface DrawnBox {
  id: string;
  kind: string;
  title: string;
  subtitle: string;
  role: string;
  start: number;
  stop: number;
  opens: boolean;
  isArithmetic: boolean;
  measures: Partial<Record<"error" | "magnitude" | "nonfinite" | "seconds" | "backward_seconds" | "flops" | "saved_bytes" | "memory" | "parameters", number | "Infinity">>;
  reads: Read[];
  undrawn: number;
}

/** Where a function or a reproducer went. */
export interface Extracted {
  text: string;
  place: Place | null;
}

/** In place of a state that could not be found. */
export interface Failed {
  protocol: number;
  failure: string;
}

/** One finding in full. `causePlace` is set if that is another line, and `skipped` links are cut from the middle of its chain. */
export interface FindingDetails {
  details: string;
  cause: string;
  hint: string;
  place: Place | null;
  frames: StackFrame[];
  causePlace: Place | null;
  operands: OperandSketch[];
  chain: ChainLink[];
  skipped: number;
}

/** The first of the `total` findings that pass a filter. */
export interface FindingPage {
  total: number;
  rows: FindingRow[];
}

/** The same, with the box that it is on. */
export interface FindingPlace {
  role: string;
  text: string;
  id: string | null;
}

/** A finding's headline. `number` is its row in `trace.findings`. */
export interface FindingRow {
  number: number;
  severity: string;
  check: string;
  step: number | null;
  op: string;
  module: string;
  description: string;
}

/** In place of the state, the text of a debugger that a later cell has moved on. */
export interface Frozen {
  protocol: number;
  frozen: string;
}

/** Where a finding showed, and where it began. */
export interface GraphFinding {
  effect: FindingPlace;
  cause: FindingPlace | null;
}

/** What the host can select, hook or inspect. */
export interface GraphTarget {
  node: string | null;
  step: number | null;
  pattern: string | null;
  isCluster: boolean;
}

/** A small PNG of each head of one sample, and the `heat` of one head. */
export interface Heads {
  name: string;
  samples: number;
  is_rebuilt: boolean;
  pictures: string[];
  heat: Heat;
}

/** A plane, with a cell for each `block` of elements. NaN and inf are text. The `tokens` of the rows and of the columns are those of each block's first position, if any. */
export interface Heat {
  axes: [number | null, number];
  spans: [[number, number], [number, number]];
  index: number[];
  block: [number, number];
  scale: number;
  cells: ((number | string)[])[];
  tokens: [string[], string[]];
}

/** What stands at the end of a line. `step` made its last result. */
export interface HintedLine {
  line: number;
  shapes: string;
  note: string;
  step: number | null;
  marks: LineMark[];
}

/** A file with one of these `paths`, or else a cell, whose text has this CRC-32 in UTF-8. `counts` are the execution counts of a cell: the one that ran, then later runs of that text. */
export interface HintedText {
  name: string;
  paths: string[];
  counts: number[];
  checksum: number;
  lines: HintedLine[];
}

/** The first of the `total` names that a pattern fits. `remark` says why there are none. */
export interface HookMatches {
  total: number;
  names: string[];
  remark: string;
  usable: boolean;
}

/** One hook of the current scope. */
export interface HookState {
  id: number;
  pattern: string;
  summary: string;
}

/** A variable or file that may be an input. `code` is how it is written in a call. */
export interface InputChoice {
  name: string;
  code: string;
  detail: string;
}

/** Layers against spans of iterations. A cell has the largest value that it covers, as 100 times its power of ten, or null if none was measured. `limits` are the ends of the colours. */
export interface LayerMap {
  title: string;
  span: number;
  starts: number[];
  layers: string[];
  cells: ((number | "0" | "NaN" | "inf" | null)[])[];
  limits: [number, number];
}

/** The children of some boxes, by id. */
export interface Levels {
  levels: Record<string, DrawnBox[]>;
}

/** One result of a line. `text` is all of it, for where it has no tensor. */
export interface LineCall {
  module: string;
  text: string;
  tensors: CallTensor[];
}

/** A page of the `total` results of a line. */
export interface LineCalls {
  total: number;
  calls: LineCall[];
}

/** A finding that showed on a line, has its cause there, or was reached through it. */
export interface LineMark {
  kind: "error" | "warning" | "cause" | "caller";
  label: string;
  text: string;
  step: number | null;
}

/** One element. */
export interface Located {
  position: number[];
  number: string;
  is_finite: boolean;
  tokens: string[];
}

/** What a finding says at one place. */
export interface MarkText {
  role: string;
  text: string;
}

/** The most that is in use in a stretch of steps, as a share of the peak. */
export type MemoryPoint = [share: number, is_backward: boolean, text: string];

/** A variable that holds a model, and its class. */
export interface ModelChoice {
  name: string;
  kind: string;
}

/** A module that has been entered, and its class. */
export interface OpenCall {
  module: string;
  kind: string;
}

/** An operand of the failing op. `marked` has the axes that clash, and "dtype" or "device". */
export interface OperandSketch {
  name: string;
  shape: number[] | null;
  dtype: string;
  device: string;
  marked: (number | string)[];
}

/** A whole graph. `open` has the boxes to show open at first. */
export interface Overview {
  name: string;
  nodes: number;
  arithmetic: number;
  measures: ("error" | "magnitude" | "nonfinite" | "seconds" | "backward_seconds" | "flops" | "saved_bytes" | "memory" | "parameters")[];
  open: string[];
  findings: GraphFinding[];
}

/** An image, or a grid of channels, as a PNG. */
export interface Picture {
  url: string;
  width: number;
  caption: string;
}

/** A line of source. `cellText` is the start of its cell, as that ran. */
export interface Place {
  label: string;
  line: number;
  text: string;
  cell: number | null;
  cellText: string;
  path: string | null;
}

/** A bisection. Each row is an op, its name and the error once it is left as it was. */
export interface PlanDetails {
  title: string;
  headline: string;
  outcome: string;
  noun: string;
  target: number;
  curve: PlanPoint[];
  rows: [string, string, string][];
  total: number;
  how: string;
  code: string;
  notes: string[];
}

/** How many parts are left as in the reference, and the error then. None is infinite. */
export type PlanPoint = [parts: number, error: number | null];

/** A profile's summary. `totals` are labels with sentences, and `measures` named columns. */
export interface ProfileDetails {
  subject: string;
  totals: [string, string][];
  gaps: string[];
  notes: string[];
  measures: [string, string][];
  memory: MemoryPoint[];
  peak: string;
}

/** A profile. `stale` says why it is out of date, and `isLatest` holds until the next trace. */
export interface ProfileState {
  id: number;
  isLatest: boolean;
  time: string;
  badges: Badge[];
  stale: string;
}

/** A value that enters a box from the leaf `source`. */
export type Read = [source: number, shape: string, is_arithmetic: boolean, is_on_cause_path: boolean];

/** The end of a request. A result of bytes travels in the message's buffer. */
export interface Reply {
  id: string;
  result?: unknown;
  error?: string;
}

/** A comparison or a bisection. `stale` says why it is out of date, if it is. */
export interface ResultState {
  id: number;
  title: string;
  badge: Badge;
  stale: string;
}

/** The current model. `source` is its variable or file, if known, and `stale` says what has become of that. `inputs` are what the sidebar last ran it on. */
export interface ScopeState {
  id: number;
  name: string;
  source: string | null;
  stale: string;
  inputs: string;
  device: string;
  dtype: string;
}

/** What is in focus in every view. */
export interface Selection {
  step: number | null;
  node: string | null;
  kept: string | null;
}

/** A line on the way to an op. */
export interface StackFrame {
  label: string;
  line: number;
  text: string;
  cell: number | null;
  cellText: string;
  path: string | null;
  inLibrary: boolean;
}

/** The turn of the request with this id has come. */
export interface Started {
  started: string;
}

/** Of the finite elements, and the counts of the others. What is unknown is empty. */
export interface StatisticsText {
  min: string;
  max: string;
  mean: string;
  std: string;
  nan: number;
  inf: number;
}

/** The line that made a step. */
export interface StepLine {
  label: string;
  text: string;
}

/** Some of the `total` steps that pass a filter, from row `start`. */
export interface StepPage {
  total: number;
  start: number;
  remark: string;
  rows: StepRow[];
}

/** One step. `mark` is "cause", or the severity of a finding at the step. */
export interface StepRow {
  step: number;
  op: string;
  module: string;
  value: ValueText | null;
  failed: boolean;
  time: string;
  place: StepLine | null;
  mark: string | null;
}

/** One of a step's `outputs`. `elements` has the first NaN, the first inf and the largest. */
export interface TensorView {
  title: string;
  outputs: number;
  value: ValueText;
  remark: string;
  sizes: number[];
  histogram: Bars | null;
  heat: Heat | null;
  picture: Picture | null;
  elements: Located[];
}

/** The trace in view. `subject` is the model, dtype and inputs that it is of, and `stale` why it is out of date. `reproducible` has the number and the step of each finding that a script can repeat. */
export interface TraceState {
  id: number;
  subject: string;
  stale: string;
  steps: number;
  time: string;
  findings: number;
  badges: Badge[];
  gaps: string[];
  notes: string[];
  canBackward: boolean;
  canReplay: boolean;
  reproducible: ([number, number | null])[];
}

/** A tensor without its elements. */
export interface ValueText {
  shape: string;
  dtype: string;
  device: string;
  stats: StatisticsText | null;
}

/** All that is drawn of a watch. Each point stands for `span` iterations. */
export interface WatchCurves {
  span: number;
  last: number;
  charts: CurveChart[];
  maps: LayerMap[];
}

/** A fault, and the iteration in which it began. */
export interface WatchFinding {
  severity: string;
  check: string;
  iteration: number | null;
  op: string;
  module: string;
  description: string;
  details: string;
  cause: string;
  hint: string;
  place: Place | null;
}

/** All that a front end shows of a watch. Of two frames of one `output`, the later has the higher `sequence`. `started` is in seconds since 1970, and `seconds` have passed since. */
export interface WatchFrame {
  output: string;
  sequence: number;
  number: number;
  cell: number | null;
  name: string;
  status: "running" | "finished" | "failed" | "interrupted";
  started: number;
  seconds: number;
  facts: string[];
  badges: Badge[];
  failedAt: number | null;
  gaps: string[];
  notes: string[];
  findings: WatchFinding[];
  findingCount: number;
  checks: Record<string, string>;
  curves: WatchCurves;
}

/** The latest watch. `isCurrent` is whether `%tensorscope current watch` gives it, and `hasTrace` whether the other sections show its bad iteration. */
export interface WatchState {
  number: number;
  stale: string;
  isCurrent: boolean;
  hasTrace: boolean;
}
