import { useLayoutEffect, useRef, useState } from "preact/hooks";

const LABEL_PIXELS = 12;

/** The tokens along one side of a heat map: all that fit, or else every so many. */
export function TokenLabels({ side, tokens }: { side: "rows" | "columns"; tokens: string[] }) {
  const element = useRef<HTMLDivElement>(null);
  const [pixels, setPixels] = useState(200);
  useLayoutEffect(() => {
    const observer = new ResizeObserver(([entry]) =>
      setPixels(entry!.contentRect[side === "rows" ? "height" : "width"] || 200),
    );
    observer.observe(element.current!);
    return () => observer.disconnect();
  }, [side]);
  const every = Math.ceil((tokens.length * LABEL_PIXELS) / pixels);
  return (
    <div ref={element} class={`tsp-tokens tsp-token-${side}`} aria-label={`Tokens of the ${side}`}>
      {tokens.map((token, index) => (
        <span style={{ visibility: index % every ? "hidden" : undefined }}>{token}</span>
      ))}
    </div>
  );
}
