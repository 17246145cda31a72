import { Widget } from "@lumino/widgets";
import { ComponentChildren, render } from "preact";
import { Host } from "../views/context";
import { Connected } from "./connected";
import { Connection } from "./connection";

/** Some views in a Lumino widget, which wants the kernel for as long as it can be seen. */
export class Mount extends Widget {
  private readonly views: ComponentChildren;

  constructor(
    private readonly connection: Connection,
    host: Host,
    views: ComponentChildren,
    meanwhile?: () => ComponentChildren,
  ) {
    super();
    this.addClass("tsp-root");
    this.addClass("tsp-mount");
    this.views = (
      <Connected connection={connection} host={host} meanwhile={meanwhile}>
        {views}
      </Connected>
    );
  }

  override dispose(): void {
    this.connection.setViewing(this, false);
    render(null, this.node);
    super.dispose();
  }

  protected override onAfterAttach(): void {
    if (this.isVisible) this.onAfterShow();
  }

  /** Views that have never been seen ask nothing, so that they hold up no other. */
  protected override onAfterShow(): void {
    render(this.views, this.node);
    this.connection.setViewing(this, true);
  }

  protected override onAfterHide(): void {
    this.connection.setViewing(this, false);
  }
}
