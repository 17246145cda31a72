/** The entry of the page that `graph.to_html` writes. */
import { render } from "preact";
import "./views/panels.css";
import { GraphView } from "./views/graph";
import { gunzipped } from "./views/graph/gzip";
import { answersFrom, Everything } from "./views/graph/offline";

/** The text of an element that holds it gzipped, in base64. */
function decompressed(id: string): Promise<string> {
  const packed = atob(document.getElementById(id)!.textContent);
  return gunzipped(new Uint8Array(packed.length).map((_, index) => packed.charCodeAt(index)));
}

const answers = decompressed("graph").then((text) => answersFrom(JSON.parse(text) as Everything));
render(
  <div class="tsp-root">
    <GraphView
      ask={async (question, params) => (await answers)(question, params)}
      layoutWorker={() => decompressed("layout-worker")}
      version="saved"
      selection={{ step: null, node: null }}
      onSelect={() => {}}
      actions={[]}
    />
  </div>,
  document.querySelector("main")!,
);
