import { useCallback, useLayoutEffect, useRef, useState } from "preact/hooks";

const ROW_HEIGHT = 22;
// Browsers cannot lay out an element much taller. Past it, a pixel of scrolling skips rows.
const MAX_HEIGHT = 8_000_000;

/** Which rows of a long list are in view, under a header of one row. */
export function useScrolling(total: number) {
  const element = useRef<HTMLDivElement>(null);
  const [box, setBox] = useState({ top: 0, height: 0 });
  const measure = useCallback(() => {
    const { scrollTop, clientHeight } = element.current ?? { scrollTop: 0, clientHeight: 0 };
    setBox({ top: scrollTop, height: Math.max(clientHeight - ROW_HEIGHT, 0) });
  }, []);
  useLayoutEffect(() => {
    const observer = new ResizeObserver(measure);
    if (element.current) observer.observe(element.current);
    return () => observer.disconnect();
  }, [measure]);

  const full = total * ROW_HEIGHT;
  const height = Math.min(full, MAX_HEIGHT);
  const speed = full > height ? (full - box.height) / (height - box.height) : 1;
  const offset = box.top * speed;
  return {
    element,
    onScroll: measure,
    height,
    first: Math.floor(offset / ROW_HEIGHT),
    count: Math.ceil(box.height / ROW_HEIGHT) + 1,
    topOf: (row: number) => box.top + row * ROW_HEIGHT - offset,
    /** A neighbour of the visible rows comes to the edge, and any other row to the middle. */
    bringIntoView: (row: number) => {
      const above = offset - row * ROW_HEIGHT;
      const below = ROW_HEIGHT - box.height - above;
      const distance = Math.max(above, below);
      if (distance <= 0 || !element.current) return;
      const move = distance + (distance > 2 * ROW_HEIGHT ? box.height / 2 : 0);
      element.current.scrollTop = (offset + (above > 0 ? -move : move)) / speed;
    },
  };
}
