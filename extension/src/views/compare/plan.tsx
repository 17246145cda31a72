import { PlanPoint } from "../../protocol";
import { useAnswer } from "../context";
import { counted, Failure, Notes, Path, Prose, Remark } from "../parts/text";

export function Plan({ id }: { id: number }) {
  const { result: plan, error } = useAnswer("compare.plan", {}, id);
  if (!plan) return <Failure text={error} />;
  return (
    <div class="tsp-details" role="group" aria-label="Plan">
      <b>{plan.title}</b>
      <p class="tsp-headline">{plan.headline}.</p>
      <p>{plan.outcome}</p>
      <Notes texts={plan.notes} />
      {plan.total > 0 && (
        <>
          <Descent points={plan.curve} target={plan.target} noun={plan.noun} />
          <ol class="tsp-list tsp-mono tsp-matches" aria-label="Parts" tabIndex={0}>
            {plan.rows.map(([op, name, after]) => (
              <li title="With the error once this and those above it are left as in the reference">
                <b>{op}</b>
                <Path text={name} />
                <span class="tsp-muted">{after}</span>
              </li>
            ))}
          </ol>
          {plan.rows.length < plan.total && <Remark>The table has all {plan.total}.</Remark>}
        </>
      )}
      {plan.code && (
        <>
          <p>
            <Prose text={plan.how} />
          </p>
          <div class="tsp-source tsp-wrap tsp-paste">
            <div>{plan.code}</div>
          </div>
        </>
      )}
    </div>
  );
}

/** The error as the plan's parts are added one by one, with the target as a dashed line. */
function Descent({ points, target, noun }: { points: PlanPoint[]; target: number; noun: string }) {
  const width = Math.max(...points.map(([count]) => count));
  const top = Math.max(target, ...points.map(([, error]) => error ?? 0)) || 1;
  const isInfinite = points.some(([, error]) => error === null);
  const y = (error: number | null) => (error === null ? 0 : 1 - error / top / (isInfinite ? 2 : 1));
  const line = points.map(([count, error]) => `L${count},${y(error)}`).join("");
  return (
    <figure class="tsp-curve">
      <figcaption class="tsp-muted">Error from 0 to {counted(width, noun)}, and target</figcaption>
      <div class="tsp-muted" aria-hidden="true">
        <span>{isInfinite ? "inf" : top.toPrecision(2)}</span>
        <span>0</span>
      </div>
      <svg viewBox={`0 0 ${width} 1`} preserveAspectRatio="none" aria-hidden="true">
        <path d={`M0,1${line}V1`} />
        <line x2={width} y1={y(target)} y2={y(target)} />
      </svg>
    </figure>
  );
}
