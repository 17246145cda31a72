/** The keys of a tree, and a few for the viewport. */
import { Explorer } from "./explorer";
import { Item } from "./scene";
import { Viewport } from "./viewport";

export const ZOOM = 1.3;
const PAN = 80;

/** What a key does, if anything. */
export function actionOf(event: KeyboardEvent, explorer: Explorer, viewport: Viewport) {
  if (event.ctrlKey || event.metaKey || event.altKey) return undefined;
  const items = [...(explorer.picture?.boxes.values() ?? [])].map(({ item }) => item);
  const place = items.findIndex(({ box }) => box.id === explorer.selected);
  const item = items[place];
  const go = (to?: Item | null) => to?.parent && explorer.select(to.box.id, { show: [to.box.id] });
  const toggle = () => item?.box.opens && explorer.toggle(item.box.id);
  const panning: Record<string, () => unknown> = {
    ArrowUp: () => viewport.panBy(0, PAN),
    ArrowDown: () => viewport.panBy(0, -PAN),
    ArrowLeft: () => viewport.panBy(PAN, 0),
    ArrowRight: () => viewport.panBy(-PAN, 0),
  };
  const plain: Record<string, () => unknown> = {
    ArrowUp: () => go(items[Math.max(place - 1, 0)]),
    ArrowDown: () => go(items[place + 1]),
    ArrowLeft: () => (item?.children.length ? toggle() : go(item?.parent)),
    ArrowRight: () => (item?.children.length ? go(item.children[0]) : toggle()),
    Home: () => go(items[0]),
    End: () => go(items.at(-1)),
    Enter: toggle,
    " ": toggle,
    "*": () => explorer.expandOneLevel(),
    "+": () => viewport.zoomBy(ZOOM),
    "=": () => viewport.zoomBy(ZOOM),
    "-": () => viewport.zoomBy(1 / ZOOM),
    "0": () => viewport.fit(),
    ...(item && { Escape: () => explorer.select(null) }),
  };
  return (event.shiftKey ? panning[event.key] : undefined) ?? plain[event.key];
}
