import { CodeEditor } from "@jupyterlab/codeeditor";
import { Observable } from "../../observable";
import { HintedText } from "../../protocol";
import { Service } from "../../service";
import { Connection } from "../connection";

const IS_IMPORTED = '"tensorscope" in __import__("sys").modules';

/** The hints of the active notebook's latest run, and which editor each text belongs to. */
export class HintStore extends Observable {
  /** The path of each open file. */
  readonly paths = new WeakMap<CodeEditor.IModel, () => string>();
  isOn = false;
  private texts: HintedText[] = [];
  private asked: { service: Service; version: string } | null = null;
  private probed = "";
  private isProbing = false;
  private drawnFor = "";
  /** The id of the cell that a text was found in. Clearing its output takes its count. */
  private readonly homes = new Map<string, string>();

  constructor(private readonly connection: Connection) {
    super();
    connection.subscribe(() => this.update());
  }

  get service(): Service | null {
    return this.isOn && this.connection.status === "ready" ? this.connection.service : null;
  }

  /** Why the run no longer describes the model. Empty if it does. */
  get stale(): string {
    return (this.profile ?? this.service?.state?.trace)?.stale ?? "";
  }

  /** Its costs are shown until the next trace. */
  private get profile() {
    const profile = this.service?.state?.profile;
    return profile?.isLatest ? profile : null;
  }

  switch(isOn: boolean): void {
    this.isOn = isOn;
    this.update();
  }

  /** Those that were made for exactly what this editor now holds. */
  textsOf(model: CodeEditor.IModel, source: () => string): HintedText[] {
    const path = this.paths.get(model)?.();
    const own = this.texts.filter((text) =>
      path === undefined
        ? this.cellOf(text) === model
        : text.paths.some((x) => x.endsWith(`/${path}`)),
    );
    if (!own.length) return [];
    const checksum = path === undefined ? cellChecksum(source()) : crc32(source());
    return own.filter((text) => text.checksum === checksum);
  }

  /** A count may be left from an earlier kernel, and a text may be in several cells. */
  private cellOf({ name, counts, checksum }: HintedText): CodeEditor.IModel | undefined {
    if (!counts.length) return undefined;
    const cells = [...(this.connection.notebook?.model?.cells ?? [])];
    const ranAs = (count: number) =>
      cells.find(
        (cell) =>
          "executionCount" in cell &&
          cell.executionCount === count &&
          cellChecksum(cell.sharedModel.getSource()) === checksum,
      );
    const key = `${name} ${counts[0]}`;
    const home = this.homes.get(key);
    // Moving a cell makes a new model, with the same id.
    const cell = home ? cells.find((x) => x.id === home) : counts.map(ranAs).find(Boolean);
    if (cell && !home) this.homes.set(key, cell.id);
    return cell;
  }

  private update(): void {
    const { service } = this;
    const version = `${service?.state?.version} ${this.profile?.id}`;
    if (!service?.state) {
      this.asked = null;
      this.homes.clear();
      if (this.texts.length) this.show([]);
      if (this.isOn) void this.connectIfImported();
    } else if (this.asked?.service !== service || this.asked.version !== version) {
      const asked = (this.asked = { service, version });
      void service
        .request("source.hints", {})
        .catch(() => [])
        .then((texts) => asked === this.asked && this.show(texts));
    } else if (this.texts.length && this.drawnFor !== this.circumstances) {
      this.show(this.texts);
    }
  }

  /** A cell gets its count after the kernel has told of its trace. */
  private get circumstances(): string {
    return `${this.connection.cells} ${this.stale}`;
  }

  private show(texts: HintedText[]): void {
    [this.texts, this.drawnFor] = [texts, this.circumstances];
    this.notify();
  }

  /** Connecting imports Tensorscope and torch, which hints must never be the first to do. */
  private async connectIfImported(): Promise<void> {
    const { kernel, notebook, status, cells } = this.connection;
    const occasion = `${kernel?.id} ${cells}`;
    if (status !== "no kernel" || kernel?.status !== "idle") return;
    if (this.isProbing || occasion === this.probed) return;
    const sources = [...(notebook?.model?.cells ?? [])].map((x) => x.sharedModel.getSource());
    if (!sources.some((source) => source.includes("tensorscope"))) return;
    [this.isProbing, this.probed] = [true, occasion];
    try {
      if ((await kernel.info).language_info.name !== "python") return;
      const question = { code: "", silent: true, stop_on_error: false };
      const { content } = await kernel.requestExecute({
        ...question,
        user_expressions: { answer: IS_IMPORTED },
      }).done;
      const answer = content.status === "ok" ? JSON.stringify(content.user_expressions) : null;
      if (answer === null) this.probed = ""; // a cell before it failed
      if (answer?.includes('"True"') && kernel === this.connection.kernel) {
        this.connection.setViewing(this, true); // the connection lasts until the kernel goes
        this.connection.setViewing(this, false);
        this.probed = "";
      }
    } catch {
      // The kernel has gone.
    } finally {
      this.isProbing = false;
    }
    this.update();
  }
}

/** IPython's history drops the empty lines at a cell's end. */
function cellChecksum(source: string): number {
  return crc32(source.replace(/\n+$/, ""));
}

function crc32(text: string): number {
  let crc = ~0;
  for (const byte of new TextEncoder().encode(text.replaceAll("\r\n", "\n"))) {
    crc ^= byte;
    for (let bit = 0; bit < 8; bit++) crc = (crc >>> 1) ^ (0xedb88320 & -(crc & 1));
  }
  return ~crc >>> 0;
}
