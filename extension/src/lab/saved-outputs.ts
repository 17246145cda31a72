import { NotebookPanel } from "@jupyterlab/notebook";
import { IRenderMime } from "@jupyterlab/rendermime";
import { Panel } from "@lumino/widgets";
import { isGone } from "./connection";

const LIVE = "application/vnd.tensorscope.live+json";
const PARTS = {
  "tsp-live": "application/vnd.jupyter.widget-view+json",
  "tsp-saved": "text/html",
};

/**
 * A widget whose kernel has gone shows only an error. So an output of ours draws its static HTML
 * too, and the style sheet shows that unless the widget has something to show.
 */
export function showSavedOutputs({ content: { rendermime }, sessionContext }: NotebookPanel): void {
  class LiveOrSaved extends Panel implements IRenderMime.IRenderer {
    constructor() {
      super();
      const dropLive = () => this.widgets.find((part) => part.hasClass("tsp-live"))?.dispose();
      sessionContext.statusChanged.connect((_, status) => isGone(status) && dropLive(), this);
      sessionContext.kernelChanged.connect((_, { oldValue }) => oldValue && dropLive(), this);
    }

    async renderModel(model: IRenderMime.IMimeModel): Promise<void> {
      for (const old of [...this.widgets]) old.dispose();
      const draw = async (name: keyof typeof PARTS) => {
        if (this.isDisposed || !rendermime.getFactory(PARTS[name])) return;
        const renderer = rendermime.createRenderer(PARTS[name]);
        renderer.addClass(name);
        this.insertWidget(0, renderer);
        await renderer.renderModel(model);
      };
      await draw("tsp-saved");
      // ipywidgets knows the kernel's widgets only once the session is ready.
      void sessionContext.ready.then(() => setTimeout(() => void draw("tsp-live")));
    }
  }
  rendermime.addFactory(
    { safe: false, mimeTypes: [LIVE], createRenderer: () => new LiveOrSaved() },
    -20,
  );
}
