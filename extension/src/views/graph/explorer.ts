/** What is open and selected, and the picture of it. Changes are made one at a time. */
import { Observable } from "../../observable";
import { BoxDetails, DrawnBox, Overview } from "../../protocol";
import { layoutEngine } from "./engine";
import { Picture, pictureOf } from "./picture";
import { Ask, GraphProps, Locator } from "./host";
import { descendants, pathTo, ROOT, unfold } from "./scene";

const MAX_DRAWN = 2000;
const TOO_MANY = "At most 2,000 boxes are drawn at once. Collapse some first.";

/** Where the viewport should go. Each new one is acted on once. */
export interface ViewportTarget {
  /** Start again, and do not try to keep the place. */
  reset?: boolean;
  /** The box that stays where it is while the others move. */
  anchor?: string;
  /** A box to bring into view, and maybe another, if both fit. */
  show?: (string | null | undefined)[];
}

export class Explorer extends Observable {
  overview?: Overview;
  picture?: Picture;
  viewportTarget: ViewportTarget = {};
  selected: string | null = null;
  details?: BoxDetails;
  withArithmetic = false;
  notice = "";
  failure = "";
  waiting = 0;
  /** The version that the picture shows. */
  version?: string;
  private open = new Set<string>();
  private readonly levels = new Map<string, DrawnBox[]>();
  private queue = Promise.resolve();
  /** The host's selection as last seen, then those sent to it that have not come back yet. */
  private sentSelections = [""];
  private isSelectionNew = false;

  constructor(private host: GraphProps) {
    super();
  }

  readonly ask: Ask = (question, params) => this.host.ask(question, params);

  /** Takes the latest props. Versions that pass while one is being drawn are skipped. */
  follow(host: GraphProps): void {
    const isVersionNew = host.version !== this.host.version || !this.sentSelections[0];
    const key = selectionKey(host.selection);
    const echo = isVersionNew ? -1 : this.sentSelections.indexOf(key);
    this.host = host;
    this.sentSelections = echo < 0 ? [key] : this.sentSelections.slice(echo);
    if (echo >= 0) return;
    this.isSelectionNew = true;
    this.change(async () => {
      if (!this.isSelectionNew) return;
      this.isSelectionNew = false;
      const { version, selection } = this.host;
      await (version === this.version ? this.goTo(selection) : this.reload(version, selection));
    });
  }

  select(id: string | null, viewportTarget?: ViewportTarget): void {
    this.viewportTarget = viewportTarget ?? this.viewportTarget;
    this.describe(id, true);
  }

  /** Opens the boxes around it, and selects it. */
  reveal(id: string | null): void {
    this.change(() => this.goTo({ id }, true));
  }

  toggle(id: string): void {
    this.change(async () => {
      const open = new Set(this.open);
      if (!open.delete(id)) open.add(id);
      await this.draw(open, { anchor: id, show: [id] });
    });
  }

  /** One level more, of the selected box or else of the whole graph. */
  expandOneLevel(): void {
    this.change(async () => {
      const shown = [...(this.picture?.boxes.values() ?? [])].map(({ item }) => item);
      const chosen = shown.find(({ box }) => box.id === this.selected && box.opens);
      const within = chosen ? [chosen, ...descendants(chosen)] : shown;
      const ids = within.filter(({ box }) => box.opens).map(({ box }) => box.id);
      await this.draw(new Set([...this.open, ...ids]), { anchor: chosen?.box.id });
    });
  }

  collapse(): void {
    this.change(() => this.draw(new Set(this.overview?.open), { reset: true }));
  }

  toggleArithmetic(): void {
    this.change(() => this.draw(this.open, {}, !this.withArithmetic));
  }

  private change(task: () => Promise<unknown>): void {
    this.waiting++;
    this.notify();
    this.queue = this.queue.then(async () => {
      this.notice = this.failure = "";
      await task().catch((error: Error) => (this.failure = error.message));
      this.waiting--;
      this.notify();
    });
  }

  private async reload(version: string, selection: Locator): Promise<void> {
    const engine = layoutEngine(this.host.layoutWorker);
    const [overview] = await Promise.all([this.ask("overview", {}), engine]);
    const before = this.overview?.name === overview.name ? this.overview : undefined;
    const [finding] = overview.findings;
    const newFinding = finding?.effect.id === before?.findings[0]?.effect.id ? undefined : finding;
    // A block that was open may since have been folded into a repeat, which then opens too.
    const wasOpen = [...(before ? (this.picture?.boxes.values() ?? []) : [])]
      .filter(({ item }) => item.children.length && !item.children.some((x) => x.children.length))
      .map(({ item }) => item.box.id);
    const wanted = [newFinding?.effect.id, newFinding?.cause?.id, ...wasOpen].map((id) => ({ id }));
    const [chosen = [], effect = [], cause = [], ...kept] = await Promise.all(
      [selection, ...wanted].map((each) => this.locate(each)),
    );
    const needed = [chosen, effect, cause].flatMap((path) => path.slice(0, -1));
    const offered = overview.open.filter((id) => !before?.open.includes(id));
    const open = [...(before ? this.open : []), ...kept.flat(), ...offered];
    const target = chosen.at(-1) ?? effect.at(-1);
    const show = [target, target === effect.at(-1) ? cause.at(-1) : null];
    this.levels.clear();
    await this.drawWith(needed, open, { reset: !before, show });
    [this.overview, this.version] = [overview, version];
    const selected = target ?? (before && this.selected);
    this.describe(selected && this.picture?.boxes.has(selected) ? selected : null);
  }

  private async goTo(wanted: Locator, tellsHost = false): Promise<void> {
    const path = await this.locate(wanted);
    const id = path.pop();
    if (!id) return;
    const viewportTarget = { show: [id] };
    if (this.picture?.boxes.has(id)) this.viewportTarget = viewportTarget;
    else {
      await this.fetchLevels(path);
      const box = this.levels.get(path.at(-1) ?? "")?.find((each) => each.id === id);
      this.withArithmetic ||= !!box?.isArithmetic;
      await this.drawWith(path, this.open, viewportTarget);
    }
    if (this.picture?.boxes.has(id)) this.describe(id, tellsHost);
  }

  /** The others are given up if there is no room for them. */
  private async drawWith(
    needed: string[],
    others: Iterable<string>,
    viewportTarget: ViewportTarget,
  ): Promise<void> {
    if (await this.draw(new Set([...needed, ...others]), viewportTarget)) return;
    if (await this.draw(new Set(needed), viewportTarget)) {
      this.notice = "At most 2,000 boxes are drawn at once, so others were collapsed.";
    } else await this.draw(new Set(), viewportTarget);
  }

  private async draw(
    open: Set<string>,
    viewportTarget: ViewportTarget,
    withArithmetic = this.withArithmetic,
  ) {
    await this.fetchLevels([ROOT.id, ...open]);
    let count = 0;
    const root = unfold(ROOT, (box) => {
      const isOpen = box === ROOT || (box.opens && open.has(box.id) && count <= MAX_DRAWN);
      const all = isOpen ? this.levels.get(box.id)! : [];
      const shown = all.filter((child) => withArithmetic || !child.isArithmetic);
      count += shown.length;
      return shown;
    });
    if (count > MAX_DRAWN) {
      this.notice = TOO_MANY;
      return false;
    }
    const engine = await layoutEngine(this.host.layoutWorker);
    const picture = await pictureOf(root, withArithmetic, engine);
    const chosen = this.picture?.boxes.get(this.selected ?? "");
    Object.assign(this, { open, viewportTarget, withArithmetic, picture });
    if (chosen && !picture.boxes.has(chosen.item.box.id)) {
      const around = pathTo(chosen.item).findLast(({ box }) => picture.boxes.has(box.id));
      this.describe(around?.box.id ?? null);
    }
    return true;
  }

  private describe(id: string | null, tellsHost = false): void {
    this.selected = id;
    this.notify();
    if (id === null) return void (this.details = undefined);
    const settle = (details?: BoxDetails, failure = this.failure) => {
      if (id !== this.selected) return;
      [this.details, this.failure] = [details, failure];
      if (tellsHost && details?.target) {
        const key = selectionKey(details.target);
        if (key !== this.sentSelections.at(-1)) this.sentSelections.push(key);
        this.host.onSelect(details.target);
      }
      this.notify();
    };
    this.ask("details", { id }).then(settle, (error: Error) => settle(undefined, error.message));
  }

  private async fetchLevels(wanted: string[]): Promise<void> {
    const ids = [...new Set(wanted)].filter((id) => !this.levels.has(id));
    if (!ids.length) return;
    const { levels } = await this.ask("levels", { ids });
    for (const [id, boxes] of Object.entries(levels)) this.levels.set(id, boxes);
    await this.fetchLevels(ids);
  }

  private async locate({ id, node, step }: Locator): Promise<string[]> {
    if ((id ?? node ?? step ?? null) === null) return [];
    return (await this.ask("locate", { id, node, step })).path;
  }
}

function selectionKey({ step, node }: Locator): string {
  return JSON.stringify([step, node]);
}
