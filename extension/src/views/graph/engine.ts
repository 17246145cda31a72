/** ELK, in a worker. */
import ELK, { ElkNode } from "elkjs/lib/elk-api.js";

export type Engine = (graph: ElkNode) => Promise<ElkNode>;

const MAX_CACHED = 500;

// Each widget has its own copy of this module, so the worker that they share is on the page.
const page = globalThis as { tensorscopeLayoutEngine?: Promise<Engine> };

export function layoutEngine(script: () => Promise<string>): Promise<Engine> {
  page.tensorscopeLayoutEngine ??= script()
    .then(start)
    .catch((error) => {
      delete page.tensorscopeLayoutEngine;
      throw error;
    });
  return page.tensorscopeLayoutEngine;
}

/** A graph holds no names, so blocks of one structure are laid out once. */
function start(script: string): Engine {
  const worker = new Worker(URL.createObjectURL(new Blob([script], { type: "text/javascript" })));
  const elk = new ELK({ algorithms: ["layered"], workerFactory: () => worker });
  const refused = new Promise<never>((_, reject) => {
    worker.onerror = () => reject(new Error("This page does not let the layout worker run."));
  });
  const cache = new Map<string, Promise<ElkNode>>();
  return (graph) => {
    const key = JSON.stringify(graph);
    if (cache.size > MAX_CACHED) cache.clear();
    if (!cache.has(key)) cache.set(key, Promise.race([elk.layout(graph), refused]));
    return cache.get(key)!;
  };
}
