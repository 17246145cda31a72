import { useState } from "preact/hooks";
import { useAnswer, useKernel, useSelect } from "../context";
import { Choice } from "../parts/fields";
import { counted, Progress, Remark } from "../parts/text";
import { Slider } from "./axes";
import { HeatMap, Plane } from "./heatmap";

/** Selects the step of a module's attention. */
export function AttentionPicker() {
  const { trace, version, selection } = useKernel().state;
  const select = useSelect();
  const modules = useAnswer("attention.modules", trace && {}, version).result ?? [];
  const isListed = modules.some(([, step]) => step === selection.step);
  return modules.length ? (
    <Choice
      label="Attention"
      value={isListed ? String(selection.step) : ""}
      onChange={(step) => select({ step: +step })}
    >
      <option value="" disabled>
        Attention ({modules.length})…
      </option>
      {modules.map(([name, step]) => (
        <option value={step}>{name || "the model"}</option>
      ))}
    </Choice>
  ) : null;
}

/** The selected step's heads. The head and the sample stay as one goes from layer to layer. */
export function Attention({ subject }: { subject: string }) {
  const [chosen, setChosen] = useState({ sample: 0, head: 0 });
  const [zoom, setZoom] = useState<{ subject: string; spans: Plane["spans"] }>();
  const spans = zoom?.subject === subject ? zoom.spans : null;
  const { result, error, stale } = useAnswer("attention.heads", { ...chosen, spans }, subject);
  if (!result) return <Progress busy={stale} error={error} />;
  const { name, samples, pictures, heat } = result;
  const [, head] = heat.index;
  return (
    <div class="tsp-attention" role="group" aria-label="Attention weights">
      <div class="tsp-panel">
        <Progress busy={stale} />
        <div class="tsp-heading">
          <b>{name ? `Attention of ${name}` : "Attention"}</b>
          <span class="tsp-muted">{counted(pictures.length, "head")}</span>
        </div>
        <div class="tsp-heads">
          {pictures.map((url, index) => (
            <button
              aria-label={`Head ${index}`}
              aria-pressed={index === head}
              onClick={() => setChosen({ ...chosen, head: index })}
            >
              <img src={url} alt="" />
              {index}
            </button>
          ))}
        </div>
        {samples > 1 && (
          <Slider
            label="sample"
            size={samples}
            value={Math.min(chosen.sample, samples - 1)}
            onChange={(sample) => setChosen({ ...chosen, sample })}
          />
        )}
        {result.is_rebuilt && <Remark>Rebuilt from the arguments of a fused kernel.</Remark>}
      </div>
      <div class="tsp-panel">
        <HeatMap heat={heat} areWeights onZoom={(spans) => setZoom({ subject, spans })} />
        {spans && (
          <div class="tsp-row">
            <button class="tsp-button" onClick={() => setZoom(undefined)}>
              Zoom out
            </button>
          </div>
        )}
      </div>
    </div>
  );
}
