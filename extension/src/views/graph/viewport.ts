/** Pans and zooms. It writes the transform itself, so that nothing is rendered while it moves. */
import { select } from "d3-selection";
import { D3ZoomEvent, zoom, zoomIdentity, ZoomTransform } from "d3-zoom";
import { ViewportTarget } from "./explorer";
import { Rect } from "./level";
import { Picture } from "./picture";

const READABLE = 0.75; // the smallest scale that is chosen for the user
const MARGIN = 24;
const KEPT_IN_VIEW = 80;
const LINE = 16; // pixels, for a wheel that counts in lines

export class Viewport {
  private at = zoomIdentity;
  private picture?: Picture;
  /** A target that came while the view was hidden. */
  private postponed?: ViewportTarget;
  private readonly surface;
  private readonly behaviour = zoom<HTMLElement, unknown>()
    .scaleExtent([0.01, 3])
    .clickDistance(4)
    .wheelDelta((event: WheelEvent) => -clamp(pixels(event, event.deltaY), -25, 25) / 100)
    .constrain((transform) => this.inReach(transform))
    .filter((event: Event) => this.isGesture(event))
    .on("zoom", ({ transform, sourceEvent }: D3ZoomEvent<HTMLElement, unknown>) => {
      if (sourceEvent) this.layer.classList.remove("tsg-gliding");
      const { x, y, k } = (this.at = transform);
      this.layer.style.transform = `translate(${x}px, ${y}px) scale(${k})`;
    });

  constructor(
    private readonly element: HTMLElement,
    private readonly layer: SVGGElement,
  ) {
    this.surface = select(element).call(this.behaviour).on("dblclick.zoom", null);
    element.addEventListener("wheel", (event) => this.scroll(event), { passive: false });
  }

  /** Under a cell, the wheel and a single finger belong to the page. */
  private get isInline(): boolean {
    return !!this.element.closest(".tsp-inline");
  }

  follow(picture: Picture, viewportTarget: ViewportTarget): void {
    const before = this.picture;
    this.picture = picture;
    if (!this.element.clientWidth || !this.element.clientHeight) {
      this.postponed = { ...viewportTarget, reset: viewportTarget.reset || this.postponed?.reset };
      return;
    }
    this.postponed = undefined;
    const isKept =
      !viewportTarget.reset &&
      before &&
      (before === picture || this.anchor(before, viewportTarget.anchor));
    if (!isKept) this.start(picture);
    const [first, second] = (viewportTarget.show ?? []).map((id) => picture.boxes.get(id ?? ""));
    if (!first) return;
    const both = second && union(first, second);
    if (both && this.scaleFor(both) >= READABLE) this.centre(both, this.scaleFor(both), !!isKept);
    else if (isKept) this.show(first, !viewportTarget.anchor);
    else this.centre(first, Math.max(this.scaleFor(first), READABLE), false);
  }

  /** Keeps the middle, and keeps the selected box in view if it was. */
  resized(before: { width: number; height: number }, selected: string | null): void {
    if (this.picture && this.postponed) return this.follow(this.picture, this.postponed);
    if (!before.width) return;
    const { x, y, k } = this.at;
    const rect = this.picture?.boxes.get(selected ?? "");
    this.move(x + (this.element.clientWidth - before.width) / 2, y, k, false);
    const top = rect ? y + rect.y * k : -1;
    if (rect && top >= 0 && top < before.height) this.show(rect, false);
  }

  fit(): void {
    if (this.picture) this.centre(this.picture, this.scaleFor(this.picture), true);
  }

  zoomBy(factor: number): void {
    this.layer.classList.add("tsg-gliding");
    this.behaviour.scaleBy(this.surface, factor);
  }

  panBy(x: number, y: number): void {
    this.layer.classList.remove("tsg-gliding");
    this.behaviour.translateBy(this.surface, x / this.at.k, y / this.at.k);
  }

  /** All of it if that can be read, else its beginning. */
  private start(picture: Picture): void {
    const whole = this.scaleFor(picture);
    if (whole >= READABLE) return this.centre(picture, whole, false);
    const k = Math.max(this.scaleFor({ ...picture, height: 1 }), READABLE);
    const [first = picture] = picture.boxes.values();
    const middle = picture.width * k > this.element.clientWidth ? first : picture;
    this.centre({ ...middle, y: 0, height: picture.height }, k, false);
  }

  /** Keeps one box in its place: the given one, or else the one nearest the middle. */
  private anchor(before: Picture, id?: string): boolean {
    const { x, y, k } = this.at;
    const middle = this.at.invert([this.element.clientWidth / 2, this.element.clientHeight / 2]);
    const distance = (rect: Rect) =>
      Math.hypot(rect.x + rect.width / 2 - middle[0], rect.y - middle[1]);
    const [nearest] = [...before.boxes]
      .filter(([key]) => this.picture!.boxes.has(key) && (id ?? key) === key)
      .sort((a, b) => distance(a[1]) - distance(b[1]));
    if (!nearest) return false;
    const [was, is] = [nearest[1], this.picture!.boxes.get(nearest[0])!];
    const shift = was.x + was.width / 2 - (is.x + is.width / 2);
    this.move(x + shift * k, y + (was.y - is.y) * k, k, false);
    this.layer.getBoundingClientRect(); // or a glide that follows would start from the old place
    return true;
  }

  /** Moves as little as it can, unless the box is far away or too small to read. */
  private show(rect: Rect, mayZoom: boolean): void {
    const { x, y, k } = this.at;
    const { clientWidth: width, clientHeight: height } = this.element;
    const across = shortfall(x + rect.x * k, rect.width * k, width);
    const down = shortfall(y + rect.y * k, rect.height * k, height);
    const isFar = Math.abs(across) > width / 2 || Math.abs(down) > height / 2;
    if (mayZoom && (isFar || k < READABLE / 2)) this.centre(rect, Math.max(k, READABLE), true);
    else this.move(x + across, y + down, k, true);
  }

  /** Of something too tall, the top. */
  private centre(rect: Rect, k: number, glides: boolean): void {
    const { clientWidth: width, clientHeight: height } = this.element;
    const top = Math.max((height - rect.height * k) / 2, 8);
    this.move((width - rect.width * k) / 2 - rect.x * k, top - rect.y * k, k, glides);
  }

  private scaleFor({ width, height }: Rect): number {
    const { clientWidth, clientHeight } = this.element;
    return clamp((clientWidth - MARGIN) / width, 0, Math.min((clientHeight - MARGIN) / height, 1));
  }

  private move(x: number, y: number, k: number, glides: boolean): void {
    this.layer.classList.toggle("tsg-gliding", glides);
    this.behaviour.transform(this.surface, zoomIdentity.translate(x, y).scale(k));
  }

  private inReach({ x, y, k }: ZoomTransform): ZoomTransform {
    const { width = 0, height = 0 } = this.picture ?? {};
    const within = (start: number, size: number, room: number) =>
      clamp(start, KEPT_IN_VIEW - size * k, room - KEPT_IN_VIEW);
    const { clientWidth, clientHeight } = this.element;
    const [left, top] = [within(x, width, clientWidth), within(y, height, clientHeight)];
    return zoomIdentity.translate(left, top).scale(k);
  }

  private isGesture(event: Event): boolean {
    if (event instanceof WheelEvent) return event.ctrlKey || event.metaKey;
    if (event instanceof MouseEvent) return !event.button && !event.ctrlKey;
    return !this.isInline || (event as TouchEvent).touches.length > 1;
  }

  private scroll(event: WheelEvent): void {
    if (this.isInline || this.isGesture(event)) return;
    event.preventDefault();
    this.panBy(-pixels(event, event.deltaX), -pixels(event, event.deltaY));
  }
}

function pixels(event: WheelEvent, delta: number): number {
  return event.deltaMode ? delta * LINE : delta;
}

function clamp(value: number, least: number, most: number): number {
  return Math.max(least, Math.min(value, most));
}

/** How far a stretch must move to lie in the room. If it is too long, its start wins. */
function shortfall(start: number, size: number, room: number): number {
  return Math.max(MARGIN - start, Math.min(0, room - MARGIN - start - size));
}

function union(a: Rect, b: Rect): Rect {
  const [x, y] = [Math.min(a.x, b.x), Math.min(a.y, b.y) - MARGIN];
  const right = Math.max(a.x + a.width, b.x + b.width);
  return { x, y, width: right - x, height: Math.max(a.y + a.height, b.y + b.height) + MARGIN - y };
}
