import { JupyterFrontEnd } from "@jupyterlab/application";
import { Notification } from "@jupyterlab/apputils";
import { PathExt } from "@jupyterlab/coreutils";
import { NotebookPanel } from "@jupyterlab/notebook";
import { Place } from "../protocol";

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
  const holders = notebook.widgets.flatMap((cell, index) => {
    const lines = cell.model.sharedModel.getSource().split("\n");
    const isSame = (line = "") => line.trim().split(/\s+/).join(" ") === place.text;
    const isNumbered = "executionCount" in cell.model && cell.model.executionCount === place.cell;
    const found = isSame(lines[place.line - 1]) ? place.line - 1 : lines.findIndex(isSame);
    const line = found < 0 && isNumbered ? Math.min(place.line, lines.length) - 1 : found;
    return line < 0 ? [] : [{ cell, index, line, isNumbered, length: lines[line]!.length }];
  });
  const holder = holders.find(({ isNumbered }) => isNumbered) ?? holders[0];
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
