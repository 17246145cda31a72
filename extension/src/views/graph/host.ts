/** What the graph explorer needs from whoever mounts it. */
import { DetailSection, GraphRequests, GraphTarget } from "../../protocol";

export type Locator = GraphRequests["locate"]["params"];

export type Ask = <Question extends keyof GraphRequests>(
  question: Question,
  params: GraphRequests[Question]["params"],
) => Promise<GraphRequests[Question]["result"]>;

export interface GraphProps {
  ask: Ask;
  /** The text of ELK's worker script. */
  layoutWorker: () => Promise<string>;
  version: string;
  selection: { step: number | null; node: string | null };
  onSelect: (target: GraphTarget) => void;
  /** Reads the weights in a box. These two take a kernel. */
  measure?: (id: string) => Promise<DetailSection>;
  savePage?: () => void;
  actions: {
    label: string;
    offered: (target: GraphTarget) => boolean;
    run: (target: GraphTarget) => void;
  }[];
}
