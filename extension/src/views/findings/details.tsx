import { FindingDetails, OperandSketch, Place, StackFrame } from "../../protocol";
import { useAnswer, useKernel, useSelect } from "../context";
import { useExtraction } from "../extraction";
import { once } from "../parts/fields";
import { counted, Failure, Path, PlaceLink, Prose } from "../parts/text";

/** Everything about one finding. */
export function FindingView({ number, step }: { number: number; step: number | null }) {
  const select = useSelect();
  const { version, trace } = useKernel().state;
  const { request: extract, notice } = useExtraction();
  const { result: details, error } = useAnswer("findings.details", { number }, version);
  if (!details) return <Failure text={error} />;
  return (
    <div class="tsp-details">
      <p>
        <Prose text={details.details} />
      </p>
      {details.place && <Source place={details.place} />}
      <Frames frames={details.frames} />
      {details.operands.length > 0 && <Diagram operands={details.operands} />}
      {details.cause && (
        <p>
          <b class="tsp-label">Cause</b> <Prose text={details.cause} />
        </p>
      )}
      {details.causePlace && <Source place={details.causePlace} title="Go to the cause" />}
      {details.chain.length > 1 && <Chain chain={details.chain} skipped={details.skipped} />}
      {details.hint && (
        <p>
          <b class="tsp-label">Try</b> <Prose text={details.hint} />
        </p>
      )}
      <div class="tsp-links">
        {step !== null && (
          <>
            <button class="tsp-link" onClick={() => select({ step }, "Graph")}>
              Show in graph
            </button>
            <button class="tsp-link" onClick={() => select({ step }, "Tensor")}>
              Inspect
            </button>
          </>
        )}
        {step !== null && trace?.canReplay && (
          <button class="tsp-link" onClick={once(() => extract("extraction.extract", { step }))}>
            Extract
          </button>
        )}
        {trace?.reproducible.some(([which]) => which === number) && (
          <button
            class="tsp-link"
            onClick={once(() => extract("extraction.reproduce", { number }))}
          >
            Write a reproducer
          </button>
        )}
      </div>
      {notice}
    </div>
  );
}

function Source({ place, title }: { place: Place; title?: string }) {
  return (
    <div class="tsp-place">
      <PlaceLink place={place} title={title} />
      {place.text && (
        <div class="tsp-source tsp-wrap">
          <div>{place.text}</div>
        </div>
      )}
    </div>
  );
}

/** The path to the failure. Closed, it names the library's line if that is where it ends. */
function Frames({ frames }: { frames: StackFrame[] }) {
  const last = frames.at(-1);
  if (!last || frames.length <= (last.inLibrary ? 1 : 2)) return null;
  return (
    <details class="tsp-frames">
      <summary>{last.inLibrary ? `via ${last.label}` : counted(frames.length, "frame")}</summary>
      <ol aria-label="Frames">
        {frames.map((frame) => (
          <li class={frame.inLibrary ? "tsp-muted" : ""}>
            <PlaceLink place={frame} title="Go to this frame" />
            <div class="tsp-mono">{frame.text}</div>
          </li>
        ))}
      </ol>
    </details>
  );
}

/** A row of boxes per operand, aligned at the last axis as in broadcasting. */
function Diagram({ operands }: { operands: OperandSketch[] }) {
  const sizesOf = ({ shape }: OperandSketch) =>
    shape?.length ? shape : [shape ? "scalar" : "ragged"];
  const width = Math.max(...operands.map((operand) => sizesOf(operand).length));
  return (
    <div
      class="tsp-diagram tsp-mono"
      role="group"
      aria-label="Operands"
      style={{ "--axes": width }}
    >
      {operands.map((operand) => {
        const sizes = sizesOf(operand);
        const clash = (part: number | string) => (operand.marked.includes(part) ? "tsp-clash" : "");
        return (
          <>
            <span class="tsp-operand">{operand.name}</span>
            {sizes.map((size, axis) => (
              <span
                class={`tsp-axis ${clash(axis)}`}
                style={{ gridColumn: 2 + width - sizes.length + axis }}
              >
                {size}
              </span>
            ))}
            <span class="tsp-kind">
              <span class={clash("dtype") || "tsp-muted"}>{operand.dtype}</span>{" "}
              {clash("device") && <span class="tsp-clash">{operand.device}</span>}
            </span>
          </>
        );
      })}
    </div>
  );
}

function Chain({ chain, skipped }: Pick<FindingDetails, "chain" | "skipped">) {
  const select = useSelect();
  const { selection } = useKernel().state;
  return (
    <details open={chain.length <= 8}>
      <summary>From the cause to here</summary>
      <ol class="tsp-chain" aria-label="Cause chain">
        {chain.map(({ step, op, module, shape, effect }, index) => (
          <>
            {skipped > 0 && index === chain.length / 2 && (
              <li class="tsp-muted">{counted(skipped, "more step")}</li>
            )}
            <li>
              <button
                disabled={step === null}
                aria-current={step !== null && step === selection.step}
                onClick={() => select({ step })}
              >
                <span class="tsp-line tsp-mono">
                  <b>{op}</b>
                  <Path text={module} />
                  <span>{shape}</span>
                </span>
                <span class="tsp-muted">{effect}</span>
              </button>
            </li>
          </>
        ))}
      </ol>
    </details>
  );
}
