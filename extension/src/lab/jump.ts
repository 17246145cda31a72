import { JupyterFrontEnd } from "@jupyterlab/application";
import { Notification } from "@jupyterlab/apputils";
import { PathExt } from "@jupyterlab/coreutils";
import { NotebookPanel } from "@jupyterlab/notebook";
import { Place } from "../protocol";

const squeezed = (line: string) => line.trim().split(/\s+/).join(" ");

/** Selects a line in a cell, or opens a file beside the notebook at that line. */
export async function jump(
  app: JupyterFrontEnd,
  panel: NotebookPanel,
  place: Place,
): Promise<void> {
  if (place.path !== null) {
    const path = PathExt.join(PathExt.dirname(panel.context.path), place.path);
    const opened = (await app.commands.execute("docmanager:open", { path })) as NotebookPanel;
    await opened.revealed;
    await app.commands.execute("fileeditor:go-to-line", { line: place.line });
    return;
  }
  // A cell that has run again has a new number, and one that was edited has new lines.
  const notebook = panel.content;
  const ran = new Set(place.cellText.split("\n").map(squeezed));
  const holders = notebook.widgets.flatMap((cell, index) => {
    if (!("executionCount" in cell.model)) return [];
    const lines = cell.model.sharedModel.getSource().split("\n");
    const isNumbered = cell.model.executionCount === place.cell;
    const away = (line: number) => Math.abs(line + 1 - place.line);
    const same = lines.flatMap((text, line) => (squeezed(text) === place.text ? [line] : []));
    const [found] = same.sort((a, b) => away(a) - away(b));
    if (found === undefined && !isNumbered) return [];
    const line = found ?? Math.min(place.line, lines.length) - 1;
    const own = new Set(lines.map(squeezed));
    const likeness = [...own].filter((x) => ran.has(x)).length / new Set([...own, ...ran]).size;
    // A number may be left from an earlier kernel, so it only tips the balance.
    const score = likeness + (isNumbered ? 0.25 : 0) + (found === undefined ? 0 : 0.25);
    return [{ cell, index, line, score, length: lines[line]!.length }];
  });
  const [holder] = holders.sort((a, b) => b.score - a.score);
  if (!holder) {
    Notification.info("That line is no longer in the notebook.", { autoClose: 3000 });
    return;
  }
  const { cell, index, line, length } = holder;
  app.shell.activateById(panel.id);
  notebook.activeCellIndex = index;
  await notebook.scrollToItem(index);
  await cell.ready;
  notebook.mode = "edit";
  cell.editor?.setSelection({ start: { line, column: 0 }, end: { line, column: length } });
  cell.editor?.revealPosition({ line, column: 0 });
}
