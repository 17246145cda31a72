import { Widget } from "@lumino/widgets";
import { ComponentChildren, render } from "preact";
import { Host } from "../views/context";
import { Connected } from "./connected";
import { Connection } from "./connection";

/** Some views in a Lumino widget, which wants the kernel for as long as it can be seen. */
export class Mount extends Widget {
  constructor(
    private readonly connection: Connection,
    host: Host,
    views: ComponentChildren,
    meanwhile?: () => ComponentChildren,
  ) {
    super();
    this.addClass("tsp-root");
    this.addClass("tsp-mount");
    render(
      <Connected connection={connection} host={host} meanwhile={meanwhile}>
        {views}
      </Connected>,
      this.node,
    );
  }

  override dispose(): void {
    this.connection.setViewing(this, false);
    render(null, this.node);
    super.dispose();
  }

  protected override onAfterAttach(): void {
    this.connection.setViewing(this, this.isVisible);
  }

  protected override onAfterShow(): void {
    this.connection.setViewing(this, true);
  }

  protected override onAfterHide(): void {
    this.connection.setViewing(this, false);
  }
}
