/** The CodeMirror extension. It only decorates, so the document is never changed. */
import { Extension, Range } from "@codemirror/state";
import {
  Decoration,
  DecorationSet,
  EditorView,
  ViewPlugin,
  ViewUpdate,
  WidgetType,
} from "@codemirror/view";
import { CodeEditor } from "@jupyterlab/codeeditor";
import { HintedLine } from "../../protocol";
import { Popup } from "./popup";
import { HintStore } from "./store";

class HintWidget extends WidgetType {
  constructor(
    private readonly name: string,
    private readonly line: HintedLine,
    private readonly isStale: boolean,
    private readonly popup: Popup,
  ) {
    super();
  }

  override eq(other: HintWidget): boolean {
    return other.line === this.line && other.isStale === this.isStale;
  }

  toDOM(): HTMLElement {
    const { name, line, popup } = this;
    const hint = document.createElement("span");
    hint.className = this.isStale ? "tsh-hint tsh-stale" : "tsh-hint";
    const add = (text: string, kind: string, step: number | null, isMark = false) => {
      if (!text) return;
      const part = hint.appendChild(document.createElement("span"));
      Object.assign(part, { textContent: text, className: `tsh-${kind}` });
      part.onclick = () => popup.select(step, isMark ? "Findings" : "Tensor");
    };
    add(line.shapes, "shapes", line.step);
    add(line.note, "note", line.step);
    for (const mark of line.marks) add(mark.label, mark.kind, mark.step, true);
    hint.onmousedown = (event) => event.preventDefault(); // the cursor stays where it is
    hint.onmouseenter = () => popup.open(hint, name, line);
    hint.onmouseleave = () => popup.leave();
    return hint;
  }

  override destroy(hint: HTMLElement): void {
    this.popup.closeAt(hint);
  }
}

export function hintsIn(model: CodeEditor.IModel, store: HintStore, popup: Popup): Extension {
  function decorate({ state: { doc } }: EditorView): DecorationSet {
    const ranges: Range<Decoration>[] = [];
    for (const { name, lines } of store.textsOf(model, () => doc.toString())) {
      for (const line of lines) {
        const { from, to } = doc.line(line.line);
        const widget = new HintWidget(name, line, !!store.stale, popup);
        ranges.push(Decoration.widget({ widget, side: 1 }).range(to));
        const kind = line.marks[0]?.kind;
        if (kind) ranges.push(Decoration.line({ class: `tsh-line-${kind}` }).range(from));
      }
    }
    return Decoration.set(ranges, true);
  }

  class Hints {
    decorations: DecorationSet;
    readonly destroy: () => void;

    constructor(view: EditorView) {
      this.decorations = decorate(view);
      this.destroy = store.subscribe(() => {
        const before = this.decorations;
        this.decorations = decorate(view);
        if (before.size || this.decorations.size) view.dispatch({});
      });
    }

    update({ docChanged, view }: ViewUpdate): void {
      if (docChanged) this.decorations = decorate(view);
    }
  }
  return ViewPlugin.fromClass(Hints, { decorations: (hints) => hints.decorations });
}
