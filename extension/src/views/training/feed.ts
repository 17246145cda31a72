import { Observable } from "../../observable";
import { WatchFrame } from "../../protocol";

const KEPT = 16; // outputs

/** What this page has heard of one kernel's watches. */
export class WatchFeed extends Observable {
  /** The latest frame of each output. */
  private readonly heard = new Map<string, WatchFrame>();
  /** Outputs whose watch the kernel does not know, as after a restart. */
  private readonly lost = new Set<string>();
  /** The latest watch that was heard while it ran or ended. */
  announced: string | null = null;

  /** The newest first. */
  get frames(): WatchFrame[] {
    return [...this.heard.values()].sort((a, b) => b.number - a.number);
  }

  /** The latest that is known of a frame's output. */
  after(frame: WatchFrame): WatchFrame {
    const known = this.heard.get(frame.output);
    return known && known.sequence > frame.sequence ? known : frame;
  }

  /** Whether "running" in a frame is true now, or only was when that was saved. */
  contact(frame: WatchFrame): Contact {
    if (this.heard.has(frame.output)) return "heard";
    return this.lost.has(frame.output) ? "lost" : "waiting";
  }

  hear(frame: WatchFrame, isPush = false): void {
    this.heard.set(frame.output, this.after(frame));
    const [newest, ...older] = this.frames;
    for (const old of older.filter((x) => x.status !== "running").slice(KEPT)) {
      this.heard.delete(old.output);
    }
    if (isPush && frame === newest) this.announced = frame.output;
    this.notify();
  }

  /** With no outputs, the kernel has gone, and all that was heard of it. */
  lose(outputs = [...this.heard.keys()]): void {
    for (const output of outputs) {
      this.heard.delete(output);
      this.lost.add(output);
    }
    this.notify();
  }
}

export type Contact = "heard" | "waiting" | "lost";
