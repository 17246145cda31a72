import { render } from "preact";
import { useEffect, useState } from "preact/hooks";
import { HintedLine, LineCall, LineCalls } from "../../protocol";
import { Service } from "../../service";
import { Host } from "../../views/context";
import { Badge, counted, Failure, Path, Prose, Stale } from "../../views/parts/text";
import { HintStore } from "./store";

const DELAY = 200; // milliseconds, in which the pointer can also cross from the hint to the popup
const MARGIN = 8;
const MOMENTS = ["min", "max", "mean", "std"] as const;

/** What the pointer shows over a hint. It hangs in the page, where no cell can clip it. */
export class Popup {
  private readonly node = document.createElement("div");
  private anchor: HTMLElement | null = null;
  private timer = 0;

  constructor(
    private readonly store: HintStore,
    private readonly host: Host,
    private readonly onError: (error: Error) => void,
  ) {
    Object.assign(this.node, { className: "tsp-root tsh-popup", role: "tooltip" });
    this.node.onmouseenter = () => clearTimeout(this.timer);
    this.node.onmouseleave = () => this.leave();
    document.addEventListener("keydown", () => this.close(), true);
    new ResizeObserver(() => this.place()).observe(this.node);
  }

  open(anchor: HTMLElement, name: string, line: HintedLine): void {
    clearTimeout(this.timer);
    if (anchor === this.anchor) return;
    this.timer = window.setTimeout(() => {
      const { service, stale } = this.store;
      this.close();
      if (!service || !anchor.isConnected) return;
      this.anchor = anchor;
      const select = (step: number | null) => this.select(step, "Tensor");
      render(<Details {...{ service, name, line, stale, select }} />, this.node);
      document.body.append(this.node);
      this.place();
    }, DELAY);
  }

  leave(): void {
    clearTimeout(this.timer);
    this.timer = window.setTimeout(() => this.close(), DELAY);
  }

  closeAt(anchor: HTMLElement): void {
    if (anchor === this.anchor) this.close();
  }

  select(step: number | null, section: "Tensor" | "Findings"): void {
    clearTimeout(this.timer);
    this.close();
    if (step !== null) this.store.service?.request("steps.select", { step }).catch(this.onError);
    if (step !== null || section === "Findings") this.host.reveal(section);
  }

  private close(): void {
    if (!this.anchor) return;
    this.anchor = null;
    render(null, this.node);
    this.node.remove();
  }

  private place(): void {
    if (!this.anchor) return;
    const [hint, own] = [this.anchor.getBoundingClientRect(), this.node.getBoundingClientRect()];
    const left = Math.min(hint.left, innerWidth - own.width - MARGIN);
    const fitsBelow = hint.bottom + own.height + MARGIN < innerHeight;
    const top = fitsBelow ? hint.bottom + 2 : hint.top - own.height - 2;
    this.node.style.translate = `${Math.max(left, MARGIN)}px ${Math.max(top, MARGIN)}px`;
  }
}

interface DetailsProps {
  service: Service;
  name: string;
  line: HintedLine;
  stale: string;
  select: (step: number | null) => void;
}

function Details({ service, name, line, stale, select }: DetailsProps) {
  const [start, setStart] = useState(0);
  const [{ total, calls }, setAnswer] = useState<LineCalls>({ total: 0, calls: [] });
  const [error, setError] = useState("");
  useEffect(() => {
    service.request("source.calls", { name, line: line.line, start }).then(
      (page) => setAnswer((old) => ({ total: page.total, calls: [...old.calls, ...page.calls] })),
      (error: Error) => setError(error.message),
    );
  }, [service, name, line, start]);
  const hasNames = calls.some(({ tensors }) => tensors.some((tensor) => tensor.name));
  const hasModules = calls.some(({ module }) => module);
  return (
    <>
      <Stale reason={stale} />
      {line.marks.map(({ kind, label, text }) => (
        <p>
          <Badge kind={kind === "error" || kind === "caller" ? "error" : "warning"}>{label}</Badge>{" "}
          <Prose text={text} />
        </p>
      ))}
      {!calls.length && (line.shapes || line.note) && (
        <p class="tsp-mono">{line.shapes || line.note}</p>
      )}
      <Failure text={error} />
      {calls.length > 0 && (
        <div class="tsh-calls">
          <table>
            <thead>
              <tr>
                <th class="tsh-number">step</th>
                {hasModules && <th>in</th>}
                {hasNames && <th />}
                <th>shape</th>
                {[...MOMENTS, "NaN", "inf"].map((heading) => (
                  <th class="tsh-number">{heading}</th>
                ))}
              </tr>
            </thead>
            {calls.map((call) => (
              <CallRows {...{ call, hasModules, hasNames, select }} />
            ))}
          </table>
        </div>
      )}
      {total > 1 && (
        <p class="tsp-muted">
          {calls.length < total && `${calls.length} of `}
          {counted(total, "result")}{" "}
          {calls.length < total && (
            <button class="tsp-link" onClick={() => setStart(calls.length)}>
              Show more
            </button>
          )}
        </p>
      )}
    </>
  );
}

interface CallRowsProps extends Pick<DetailsProps, "select"> {
  call: LineCall;
  hasModules: boolean;
  hasNames: boolean;
}

function CallRows({ call, hasModules, hasNames, select }: CallRowsProps) {
  const module = hasModules && (
    <td class="tsh-module">
      <Path text={call.module} />
    </td>
  );
  return (
    <tbody>
      {call.tensors.map(({ name, step, value: { shape, dtype, stats } }) => (
        <tr class={step === null ? "" : "tsh-step"} onClick={() => select(step)}>
          <td class="tsh-number tsp-muted">{step}</td>
          {module}
          {hasNames && <td>{name}</td>}
          <td>
            {shape} <span class="tsp-muted">{dtype}</span>
          </td>
          {MOMENTS.map((moment) => (
            <td class="tsh-number">{stats?.[moment]}</td>
          ))}
          <Count count={stats?.nan} kind="error" />
          <Count count={stats?.inf} kind="warning" />
        </tr>
      ))}
      {call.text && (
        <tr>
          <td />
          {module}
          <td colSpan={8} class="tsp-muted">
            {call.text === "?" ? "not known" : call.text}
          </td>
        </tr>
      )}
    </tbody>
  );
}

function Count({ count, kind }: { count?: number; kind: string }) {
  const text = count ? count.toLocaleString("en") : count === 0 && "·";
  return <td class={`tsh-number ${count ? `tsh-${kind}` : "tsp-muted"}`}>{text}</td>;
}
