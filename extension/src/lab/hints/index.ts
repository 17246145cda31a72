/** Shapes at the ends of lines, in cells and open files. */
import { JupyterFrontEnd } from "@jupyterlab/application";
import { ICommandPalette } from "@jupyterlab/apputils";
import { CodeEditor } from "@jupyterlab/codeeditor";
import { EditorExtensionRegistry, IEditorExtensionRegistry } from "@jupyterlab/codemirror";
import { ISettingRegistry } from "@jupyterlab/settingregistry";
import { Host } from "../../views/context";
import { Connection } from "../connection";
import { hintsIn } from "./editor";
import "./hints.css";
import { Popup } from "./popup";
import { HintStore } from "./store";

const [COMMAND, SETTING] = ["tensorscope:shapes", "showShapes"];

interface Options {
  app: JupyterFrontEnd;
  connection: Connection;
  host: Host;
  editors: IEditorExtensionRegistry;
  settings: ISettingRegistry;
  palette: ICommandPalette | null;
  notifyError: (error: Error) => void;
}

export function addHints(options: Options): void {
  const { app, connection, host, editors, palette, notifyError } = options;
  const settings = options.settings.load("tensorscope:plugin");
  const store = new HintStore(connection);
  const popup = new Popup(store, host, notifyError);
  app.docRegistry.addWidgetExtension("Editor", {
    createNew: (_, context) => {
      store.paths.set(context.model as unknown as CodeEditor.IModel, () => context.localPath);
    },
  });
  editors.addExtension({
    name: "tensorscope:hints",
    factory: ({ model }) =>
      EditorExtensionRegistry.createImmutableExtension(hintsIn(model, store, popup)),
  });

  app.commands.addCommand(COMMAND, {
    label: "Show Tensor Shapes on the Source",
    isToggled: () => store.isOn,
    execute: async () => (await settings).set(SETTING, !store.isOn),
    describedBy: { args: {} },
  });
  palette?.addItem({ command: COMMAND, category: "Tensorscope" });
  settings.then((loaded) => {
    const follow = () => {
      store.switch(loaded.composite[SETTING] === true);
      app.commands.notifyCommandChanged(COMMAND);
    };
    loaded.changed.connect(follow);
    follow();
  }, notifyError);
}
