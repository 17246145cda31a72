const FLOOR = -9; // the power of ten at which no error at all is drawn

/** The error along the rows, on a log scale. Null is infinite, and `marker` a share of the width. */
export function Curve({ errors, marker }: { errors: (number | null)[]; marker: number | null }) {
  if (errors.length < 2) return null;
  const finite = errors.map((error) => Math.max(Math.log10(error ?? 0), FLOOR));
  const isInfinite = errors.includes(null);
  const top = Math.max(0, Math.ceil(Math.max(...finite))) + (isInfinite ? 2 : 0);
  const powers = finite.map((power, index) => (errors[index] === null ? top : power));
  const steps = powers.map((power, index) => `V${top - power}H${index + 1}`).join("");
  const [width, height] = [errors.length, top - FLOOR];
  return (
    <figure class="tsp-curve">
      <figcaption class="tsp-muted">Relative error along the rows, log scale</figcaption>
      <div class="tsp-muted" aria-hidden="true">
        {[top, FLOOR].map((power) => (
          <span>{isInfinite && power === top ? "inf" : power ? `1e${power}` : 1}</span>
        ))}
      </div>
      <svg viewBox={`0 0 ${width} ${height}`} preserveAspectRatio="none" aria-hidden="true">
        <path d={`M0,${height}${steps}V${height}`} />
        {marker !== null && <line x1={marker * width} x2={marker * width} y2={height} />}
      </svg>
    </figure>
  );
}
