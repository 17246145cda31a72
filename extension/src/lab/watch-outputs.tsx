/**
 * The kernel shows a watch by updating an output. A page that was reloaded has no claim on those
 * updates, and cannot ask for anything while the cell runs. But it hears all that the kernel
 * publishes, so it takes the updates from there, for the outputs and for the sidebar.
 */
import { NotebookPanel } from "@jupyterlab/notebook";
import { IRenderMime } from "@jupyterlab/rendermime";
import { KernelMessage } from "@jupyterlab/services";
import { Widget } from "@lumino/widgets";
import { render } from "preact";
import { WatchFrame } from "../protocol";
import { Host } from "../views/context";
import { InlineWatch } from "../views/training";
import { WatchFeed } from "../views/training/feed";
import { isGone } from "./connection";

const FRAME = "application/vnd.tensorscope.watch.v1+json";
// A kernel that has shown no watch is not made to import anything.
const LOADED = '__import__("sys").modules.get("tensorscope.jupyter.live_watch")';

type Bundle = KernelMessage.IDisplayDataMsg["content"]["data"];
type Answer = { data?: Record<string, string> } | undefined;
interface Outputs {
  length: number;
  get(index: number): { data: object };
  set(index: number, output: object): void;
}

const feeds = new WeakMap<NotebookPanel, WatchFeed>();
const frameIn = (data: object) => (data as Record<string, WatchFrame | undefined>)[FRAME];

export function feedOf(panel: NotebookPanel | null): WatchFeed | null {
  return (panel && feeds.get(panel)) ?? null;
}

export function followWatches(panel: NotebookPanel, jump: Host["jump"]): void {
  const [feed, { sessionContext }] = [new WatchFeed(), panel];
  feeds.set(panel, feed);
  sessionContext.iopubMessage.connect((_, { header, content }) => {
    if (!header.msg_type.endsWith("display_data")) return;
    const { data, transient } = content as KernelMessage.IDisplayDataMsg["content"];
    const frame = frameIn(data);
    if (!frame) {
      const failed = feed.frames.filter(({ output }) => output === transient?.display_id);
      return failed.forEach(({ output }) => feed.lose([output]));
    }
    feed.hear(frame, true);
    updateOutputs(panel, frame, data);
  }, panel);
  sessionContext.statusChanged.connect((_, status) => isGone(status) && feed.lose(), panel);
  sessionContext.kernelChanged.connect((_, { oldValue }) => oldValue && feed.lose(), panel);
  sessionContext.connectionStatusChanged.connect((_, status) => {
    const running = feed.frames.filter((frame) => frame.status === "running");
    if (status === "connected") running.forEach(({ output }) => void askAgain(output));
  }, panel);

  /** The watch may have ended while nobody was listening. The answer is a push like any other. */
  async function askAgain(output: string): Promise<void> {
    await sessionContext.ready;
    const kernel = sessionContext.session?.kernel;
    if (!kernel || !/^\w+$/.test(output)) return feed.lose([output]);
    // It must not raise, which would replace the user's last error.
    const known = `any(x and x.live_watches.resend("${output}") for x in [${LOADED}])`;
    const request = { code: "", silent: true, stop_on_error: false, user_expressions: { known } };
    const content = (await kernel.requestExecute(request).done.catch(() => null))?.content;
    if (content?.status.startsWith("abort")) return askAgain(output); // the cell before it failed
    const answer = content?.status === "ok" ? (content.user_expressions.known as Answer) : null;
    if (answer?.data?.["text/plain"] !== "True") feed.lose([output]);
  }

  class WatchOutput extends Widget implements IRenderMime.IRenderer {
    renderModel({ data }: IRenderMime.IMimeModel): Promise<void> {
      const frame = frameIn(data)!;
      const isUnheard = frame.status === "running" && feed.contact(frame) === "waiting";
      // An output that has just been made is drawn a moment before its message is overheard.
      if (isUnheard)
        setTimeout(() => feed.contact(frame) === "waiting" && askAgain(frame.output), 500);
      render(<InlineWatch {...{ frame, feed, jump }} />, this.node);
      return Promise.resolve();
    }

    override dispose(): void {
      render(null, this.node);
      super.dispose();
    }
  }
  panel.content.rendermime.addFactory(
    { safe: false, mimeTypes: [FRAME], createRenderer: () => new WatchOutput() },
    -20,
  );
}

/** So that the notebook saves the latest too. JupyterLab has done it, unless it was reloaded. */
function updateOutputs(panel: NotebookPanel, frame: WatchFrame, data: Bundle): void {
  for (const cell of panel.content.model?.cells ?? []) {
    const { outputs } = cell as { outputs?: Outputs };
    for (let index = 0; outputs && index < outputs.length; index++) {
      const shown = frameIn(outputs.get(index).data);
      if (shown?.output === frame.output && shown.sequence < frame.sequence) {
        outputs.set(index, { output_type: "display_data", data, metadata: {} });
      }
    }
  }
}
