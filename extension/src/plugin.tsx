/** The JupyterLab entry: the sidebar, the tabs and the commands. */
import { ILayoutRestorer, JupyterFrontEnd, JupyterFrontEndPlugin } from "@jupyterlab/application";
import { ICommandPalette, Notification, WidgetTracker } from "@jupyterlab/apputils";
import { IEditorExtensionRegistry } from "@jupyterlab/codemirror";
import { INotebookTracker, NotebookPanel } from "@jupyterlab/notebook";
import { ISettingRegistry } from "@jupyterlab/settingregistry";
import { LabIcon } from "@jupyterlab/ui-components";
import { ComponentChildren } from "preact";
import { Connection } from "./lab/connection";
import { addHints } from "./lab/hints";
import { jump } from "./lab/jump";
import "./lab/lab.css";
import { Mount } from "./lab/mount";
import { showSavedOutputs } from "./lab/saved-outputs";
import { Sections, Sidebar } from "./lab/sidebar";
import { feedOf, followWatches } from "./lab/watch-outputs";
import { Host } from "./views/context";
import { CostsPanel, DifferencesPanel, GraphPanel } from "./views/graph-panel";
import "./views/panels.css";
import { SECTIONS } from "./views/sections";
import { canMove, MOVES } from "./views/stepper/moves";
import { TrainingMeanwhile } from "./views/training";

/** The views that open in the main area. Each has the command `tensorscope:NAME`. */
const TABS: Record<string, ComponentChildren> = {
  graph: <GraphPanel />,
  differences: <DifferencesPanel />,
  costs: <CostsPanel />,
};
for (const [name, { View, hasTab }] of Object.entries(SECTIONS)) {
  if (hasTab)
    TABS[name.toLowerCase()] = (
      <div class="tsp-tab">
        <View />
      </div>
    );
}

// A grid of values under a magnifying glass.
const icon = new LabIcon({
  name: "tensorscope:icon",
  svgstr: `<svg xmlns="http://www.w3.org/2000/svg" width="16" viewBox="0 0 24 24">
    <g class="jp-icon3" fill="#616161"><path d="M6.3 6.3h3.2v3.2H6.3zM10.5 6.3h3.2v3.2h-3.2zM6.3 10.5h3.2v3.2H6.3zM10.5 10.5h3.2v3.2h-3.2z"/>
    <path fill-rule="evenodd" d="M10 1a9 9 0 1 0 5.5 16.1l5.8 5.8 1.6-1.6-5.8-5.8A9 9 0 0 0 10 1zm0 2a7 7 0 1 1 0 14 7 7 0 0 1 0-14z"/></g></svg>`,
});

function activate(
  app: JupyterFrontEnd,
  tracker: INotebookTracker,
  editors: IEditorExtensionRegistry,
  settings: ISettingRegistry,
  palette: ICommandPalette | null,
  restorer: ILayoutRestorer | null,
): void {
  const [connection, sections] = [new Connection(tracker), new Sections()];
  const notifyError = (error: Error) => void Notification.error(error.message, { autoClose: 6000 });
  const host: Host = {
    reveal: (panel) => {
      if (panel === "Graph") return openTab("graph");
      if (panel === "Differences") return openTab("differences");
      if (panel === "Costs") return openTab("costs");
      if (tabNamed(panel.toLowerCase())?.isVisible) return;
      if (!sidebar.isVisible) app.shell.activateById(sidebar.id);
      sections.set(panel, true);
    },
    jump: (place) =>
      connection.notebook && void jump(app, connection.notebook, place).catch(notifyError),
    watches: () => feedOf(connection.notebook),
  };

  const sidebar = new Mount(
    connection,
    host,
    <Sidebar connection={connection} sections={sections} openTab={openTab} />,
    () => <TrainingMeanwhile host={host} />,
  );
  sidebar.id = "tensorscope-sidebar";
  Object.assign(sidebar.title, { icon, caption: "Tensorscope" });
  sidebar.node.setAttribute("role", "region");
  sidebar.node.setAttribute("aria-label", "Tensorscope");
  app.shell.add(sidebar, "left", { rank: 250 });
  restorer?.add(sidebar, sidebar.id);

  const tabs = new WidgetTracker<Mount>({ namespace: "tensorscope-tabs" });
  const tabNamed = (name: string) => tabs.find(({ id }) => id === `tensorscope-${name}`);

  /** Opens a tab, or goes to it. */
  function openTab(name: string): void {
    let mount = tabNamed(name);
    if (!mount) {
      mount = new Mount(connection, host, TABS[name]);
      mount.id = `tensorscope-${name}`;
      mount.node.dataset.tab = name;
      Object.assign(mount.title, { icon, label: `Tensorscope ${name}`, closable: true });
      void tabs.add(mount);
    }
    if (!mount.isAttached) app.shell.add(mount, "main", { mode: "split-right" });
    app.shell.activateById(mount.id);
  }
  app.commands.addCommand("tensorscope:tab", {
    execute: ({ name }) => openTab(name as string),
    describedBy: { args: { type: "object", properties: { name: { enum: Object.keys(TABS) } } } },
  });
  void restorer?.restore(tabs, {
    command: "tensorscope:tab",
    args: ({ node }) => ({ name: node.dataset.tab }),
    name: ({ id }) => id,
  });

  const command = (name: string, label: string, execute: () => unknown, isEnabled = () => true) => {
    const id = `tensorscope:${name}`;
    app.commands.addCommand(id, { label, execute, isEnabled, describedBy: { args: {} } });
    palette?.addItem({ command: id, category: "Tensorscope" });
  };
  command("sidebar", "Show the Tensorscope sidebar", () => host.reveal("Model"));
  for (const name of Object.keys(TABS)) {
    command(name, `Open the Tensorscope ${name}`, () => openTab(name));
  }
  for (const { how, label } of MOVES) {
    const execute = () => connection.service?.request("stepper.move", { how }).catch(notifyError);
    command(how, label, execute, () => canMove(connection.service?.state?.debugger, how));
  }
  for (const [how, key] of [
    ["step", "."],
    ["back", ","],
    ["next", "/"],
  ]) {
    app.commands.addKeyBinding({
      command: `tensorscope:${how}`,
      keys: [`Ctrl Alt ${key}`],
      selector: "body",
    });
  }
  addHints({ app, connection, host, editors, settings, palette, notifyError });
  app.docRegistry.addWidgetExtension("Notebook", {
    createNew: (panel) => showSavedOutputs(panel as NotebookPanel),
  });
  app.docRegistry.addWidgetExtension("Notebook", {
    createNew: (widget) => {
      const panel = widget as NotebookPanel;
      followWatches(panel, (place) => void jump(app, panel, place).catch(notifyError));
    },
  });
}

export default {
  id: "tensorscope:plugin",
  description: "The Tensorscope sidebar and graph.",
  autoStart: true,
  requires: [INotebookTracker, IEditorExtensionRegistry, ISettingRegistry],
  optional: [ICommandPalette, ILayoutRestorer],
  activate,
} satisfies JupyterFrontEndPlugin<void>;
