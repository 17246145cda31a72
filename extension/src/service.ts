import { Observable } from "./observable";
import { Failed, Frozen, Message, PROTOCOL, Requests, State } from "./protocol";

export type Method = keyof Requests;
export type Params<M extends Method> = Requests[M]["params"];
export type Result<M extends Method> = Requests[M]["result"];

/** Milliseconds for which a busy kernel is not worth a message. */
export const BUSY_DELAY = 600;

interface Pending {
  resolve(result: unknown): void;
  reject(error: Error): void;
  method: string;
  hasStarted: boolean;
  isLate: boolean;
}

/** `answered` settles when the reply has come, or the kernel has gone. It never rejects. */
type Send = (
  request: { id: string; method: string; params: object },
  answered: Promise<unknown>,
) => void;

/** A conversation with the kernel, over a comm or a widget. The kernel holds all the state. */
export class Service extends Observable {
  state: State | null = null;
  /** Why there is no state. */
  failure = "";
  /** What to show for good, in place of the views. */
  frozen = "";
  private readonly pending = new Map<string, Pending>();
  // Several views of one widget hear each other's replies.
  private readonly prefix = Math.random().toString(36).slice(2);
  private sent = 0;

  constructor(private readonly send: Send) {
    super();
  }

  /** Why a reply is late: a request of ours is running, or they all wait for the user's code. */
  get delay(): "running" | "waiting" | null {
    const requests = [...this.pending.values()];
    if (!requests.some(({ isLate }) => isLate)) return null;
    return requests.some(({ hasStarted }) => hasStarted) ? "running" : "waiting";
  }

  /** Whether the reply to one of these methods is late. */
  isAwaiting(methods: Method[]): boolean {
    return [...this.pending.values()].some((x) => x.isLate && methods.includes(x.method as Method));
  }

  /** Asks for the state, now and whenever it changes. */
  async connect(): Promise<void> {
    await this.call("connect", {});
  }

  request<M extends Method>(method: M, params: Params<M>): Promise<Result<M>> {
    return this.call(method, params);
  }

  private call<Answer>(method: string, params: object): Promise<Answer> {
    const id = `${this.prefix}-${this.sent++}`;
    const reply = new Promise<Answer>((resolve, reject) => {
      this.pending.set(id, { resolve, reject, method, hasStarted: false, isLate: false });
    });
    setTimeout(() => this.update(id, { isLate: true }), BUSY_DELAY);
    try {
      this.send({ id, method, params }, Promise.allSettled([reply]));
    } catch (error) {
      this.receive({ id, error: (error as Error).message });
    }
    return reply;
  }

  receive(message: Message, buffers: readonly (ArrayBuffer | ArrayBufferView)[] = []): void {
    if ("state" in message) return this.adopt(message.state);
    if ("started" in message) return this.update(message.started, { hasStarted: true });
    const pending = this.pending.get(message.id);
    this.update(message.id, null);
    if (message.error !== undefined) pending?.reject(new Error(message.error));
    else pending?.resolve(buffers[0] ? bytesOf(buffers[0]) : message.result);
  }

  close(): void {
    for (const pending of this.pending.values()) pending.reject(new Error("The kernel has gone."));
    this.pending.clear();
  }

  /** Null ends the request. */
  private update(id: string, change: Partial<Pending> | null): void {
    const [before, request] = [this.delay, this.pending.get(id)];
    if (change) Object.assign(request ?? {}, change);
    else this.pending.delete(id);
    if (request?.isLate || this.delay !== before) this.notify();
  }

  private adopt(state: State | Failed | Frozen): void {
    this.frozen = "frozen" in state ? state.frozen : "";
    this.failure = "failure" in state ? state.failure : "";
    if (state.protocol !== PROTOCOL) {
      this.failure = "JupyterLab and the kernel have different versions of Tensorscope.";
    }
    this.state = this.failure || this.frozen ? null : (state as State);
    this.notify();
  }
}

function bytesOf(buffer: ArrayBuffer | ArrayBufferView): Uint8Array {
  if (!ArrayBuffer.isView(buffer)) return new Uint8Array(buffer);
  return new Uint8Array(buffer.buffer, buffer.byteOffset, buffer.byteLength);
}
