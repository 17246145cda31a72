import { ComponentChildren } from "preact";
import { Badge as Claim, CHECKING, Place, StatisticsText } from "../../protocol";
import { Host, useKernel } from "../context";

export const WAITING = "The kernel is busy. This panel waits until it is free.";

export function counted(count: number, noun: string): string {
  return `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
}

/** A sentence in which backticks mark code. A long path may break after its dots. */
export function Prose({ text }: { text: string }) {
  const code = (piece: string) => <code>{piece.split(/(?<=\.)/).map((x) => [x, <wbr />])}</code>;
  return <>{text.split("`").map((piece, index) => (index % 2 ? code(piece) : piece))}</>;
}

export function Remark({ children }: { children: ComponentChildren }) {
  return <p class="tsp-remark">{children}</p>;
}

export function Failure({ text }: { text?: string }) {
  return text ? (
    <p class="tsp-failure" role="alert">
      <Prose text={text} />
    </p>
  ) : null;
}

/** A bar while a request runs, and its error if it fails. */
export function Progress({ busy, error }: { busy: boolean; error?: string }) {
  return (
    <>
      {busy && <div class="tsp-progress" role="progressbar" aria-label="Working" />}
      <Failure text={error} />
    </>
  );
}

export function Badge({ kind, children }: { kind: string; children: ComponentChildren }) {
  return <span class={`tsp-badge tsp-${kind}`}>{children}</span>;
}

export function Verdict({ badges }: { badges: Claim[] }) {
  return (
    <>
      {badges.map(([level, text]) => (
        <Badge kind={level}>{text}</Badge>
      ))}
    </>
  );
}

/** Sentences under a verdict. Those of a gap say what was not checked. */
export function Notes({ texts, areGaps }: { texts: string[]; areGaps?: boolean }) {
  return (
    <>
      {texts.map((text) => (
        <p class={areGaps ? "tsp-note tsp-gap" : "tsp-note"}>
          <Prose text={text} />
        </p>
      ))}
    </>
  );
}

export function Stale({ reason }: { reason?: string }) {
  if (reason?.startsWith(CHECKING)) return <Notes texts={[reason]} />;
  return reason ? (
    <p class="tsp-note tsp-stale">
      <b>Out of date.</b> <Prose text={reason} />
    </p>
  ) : null;
}

/** Which run a panel shows, and whether that is out of date. A widget's heading says so itself. */
export function RunSubject({ isBrief }: { isBrief?: boolean }) {
  const { state, jump } = useKernel();
  const { trace } = state;
  if (!trace || !jump || (isBrief && !trace.stale)) return null;
  if (trace.stale) return <Stale reason={`${trace.stale} This is the run of ${trace.subject}.`} />;
  return (
    <Remark>
      Run of <Prose text={trace.subject} />
    </Remark>
  );
}

/** How to get hold of what the sidebar has started. */
export function InPython({ name, kind }: { name: string; kind: string }) {
  return useKernel().jump ? (
    <Remark>
      In a cell: <code>{`${name} = %tensorscope current ${kind}`}</code>
    </Remark>
  ) : null;
}

export function Nonfinite({ stats }: { stats?: StatisticsText | null }) {
  if (!stats?.nan && !stats?.inf) return null;
  const [count, name, kind] = stats.nan
    ? [stats.nan, "NaN", "error"]
    : [stats.inf, "inf", "warning"];
  return (
    <Badge kind={kind}>
      {count.toLocaleString("en")} {name}
    </Badge>
  );
}

/** It keeps the end of a long path, which is the part that tells modules apart. */
export function Path({ text }: { text: string }) {
  return (
    <span class="tsp-path" title={text}>
      <bdi>{text}</bdi>
    </span>
  );
}

interface PlaceProps {
  place: Place;
  title?: string;
}

export function PlaceLink(props: PlaceProps) {
  return <JumpLink {...props} jump={useKernel().jump} />;
}

/** The same for a view that has no kernel. */
export function JumpLink({ place, title, jump }: PlaceProps & Pick<Host, "jump">) {
  if (!jump || (place.cell === null && place.path === null)) {
    return <span class="tsp-muted">{place.label}</span>;
  }
  return (
    <button class="tsp-link" title={title ?? "Go to this line"} onClick={() => jump(place)}>
      {place.label}
    </button>
  );
}
