import { INotebookTracker, NotebookActions, NotebookPanel } from "@jupyterlab/notebook";
import { Kernel } from "@jupyterlab/services";
import { Observable } from "../observable";
import { Message } from "../protocol";
import { Service } from "../service";

export type Status = "no notebook" | "no kernel" | "connecting" | "not python" | "failed" | "ready";

// Unlike %load_ext, this leaves the user's own %load_ext with nothing to complain of.
const LOAD = '__import__("tensorscope").load_ipython_extension(get_ipython())';

const STARTS = ["model.load", "model.start", "probe.start"];

export function isGone(status: Kernel.Status): boolean {
  return ["restarting", "autorestarting", "dead"].includes(status);
}

/** Follows the active notebook's kernel. It touches no kernel until a view wants one. */
export class Connection extends Observable {
  status: Status = "no notebook";
  service: Service | null = null;
  /** The kernel's error, if the status is "failed". */
  failure = "";
  /** Counts the cells that have run. */
  cells = 0;
  notebook: NotebookPanel | null = null;
  private comm: Kernel.IComm | null = null;
  private attempt = 0;
  /** `subject` is set once the request has ended. */
  private output: { text: string; subject?: string } = { text: "" };
  private readonly viewers = new Set<object>();

  constructor(tracker: INotebookTracker) {
    super();
    tracker.currentChanged.connect((_, notebook) => this.follow(notebook));
    NotebookActions.executed.connect(() => {
      this.cells++;
      this.notify();
    });
    this.follow(tracker.currentWidget);
  }

  get kernel(): Kernel.IKernelConnection | null {
    return this.notebook?.sessionContext.session?.kernel ?? null;
  }

  /** What the model printed during the latest request that printed. It goes with its run. */
  get printed(): string {
    const { text, subject = this.subject } = this.output;
    return subject === this.subject ? text : "";
  }

  private get subject(): string {
    const state = this.service?.state;
    return `${state?.scope?.id} ${state?.trace?.id}`;
  }

  setViewing(viewer: object, isViewing: boolean): void {
    if (isViewing) this.viewers.add(viewer);
    else this.viewers.delete(viewer);
    if (isViewing && !this.service && this.status !== "connecting") this.reconnect();
  }

  reconnect(): void {
    this.disconnect(!this.notebook ? "no notebook" : "no kernel");
    if (this.kernel && this.kernel.status !== "dead" && this.viewers.size) {
      const attempt = this.attempt;
      this.connect(this.kernel, attempt).catch((error: Error) => {
        if (attempt === this.attempt) this.disconnect("failed", error.message);
      });
    }
  }

  dismissPrinted(): void {
    this.output = { text: "" };
    this.notify();
  }

  private follow(notebook: NotebookPanel | null): void {
    this.notebook?.sessionContext.kernelChanged.disconnect(this.onKernel);
    this.notebook?.sessionContext.statusChanged.disconnect(this.onStatus);
    this.notebook = notebook;
    notebook?.sessionContext.kernelChanged.connect(this.onKernel);
    notebook?.sessionContext.statusChanged.connect(this.onStatus);
    this.reconnect();
  }

  private readonly onKernel = () => this.reconnect();

  private readonly onStatus = (_: unknown, status: Kernel.Status) => {
    if (isGone(status)) this.disconnect("no kernel");
    else if (status === "idle" && this.status === "no kernel") this.reconnect();
    else this.notify();
  };

  private async connect(kernel: Kernel.IKernelConnection, attempt: number): Promise<void> {
    this.status = "connecting";
    this.notify();
    const language = (await kernel.info).language_info.name;
    if (attempt !== this.attempt) return;
    if (language !== "python") return this.disconnect("not python");
    const loading = kernel.requestExecute({ code: LOAD, silent: true, stop_on_error: false });
    const { content } = await loading.done;
    if (attempt !== this.attempt) return;
    if (content.status === "error") throw new Error(`${content.ename}: ${content.evalue}`);
    if (content.status !== "ok") return this.reconnect(); // a cell before it failed
    const service = this.open(kernel);
    await service.connect();
    if (attempt !== this.attempt) return;
    this.status = "ready";
    this.notify();
  }

  private open(kernel: Kernel.IKernelConnection): Service {
    const comm = (this.comm = kernel.createComm("tensorscope"));
    const service = (this.service = new Service((request, answered) => {
      const output: typeof this.output = { text: "" };
      void answered.then(() => (output.subject = this.subject));
      if (STARTS.includes(request.method)) this.dismissPrinted();
      // A request that has to wait prints after its message is done, so the future must last.
      const future = comm.send(request as object as Record<string, string>, {}, [], false);
      void Promise.allSettled([future.done, answered]).then(() => future.dispose());
      future.onIOPub = ({ header, content }) => {
        if (header.msg_type !== "stream") return;
        output.text = (output.text + (content as { text: string }).text).slice(-20_000);
        this.output = output;
        this.notify();
      };
    }));
    comm.onMsg = ({ content, buffers }) =>
      service.receive(content.data as object as Message, buffers);
    comm.onClose = () => {
      if (comm === this.comm) this.disconnect("failed", "The kernel closed the connection.");
    };
    service.subscribe(() => this.notify());
    comm.open();
    return service;
  }

  private disconnect(status: Status, failure = ""): void {
    const { comm, service } = this;
    this.attempt++;
    [this.comm, this.service, this.output] = [null, null, { text: "" }];
    service?.close();
    if (comm && !comm.isDisposed) comm.close();
    [this.status, this.failure] = [status, failure];
    this.notify();
  }
}
