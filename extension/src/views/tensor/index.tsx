import { useState } from "preact/hooks";
import { TensorView } from "../../protocol";
import { useAnswer, useKernel, useSelect } from "../context";
import { Choice } from "../parts/fields";
import { Progress, Remark, RunSubject } from "../parts/text";
import { Attention, AttentionPicker } from "./attention";
import { AxisPickers } from "./axes";
import { Elements } from "./elements";
import { HeatMap, Plane } from "./heatmap";
import { Histogram } from "./histogram";

type ViewOptions = Partial<Plane> & { output?: number };

export function TensorPanel() {
  const { trace, version, selection, debugger: paused } = useKernel().state;
  const select = useSelect();
  const kept = useAnswer("tensor.kept", trace && {}, version).result ?? [];
  const subject = JSON.stringify([version, selection.step, selection.kept, paused?.tensors]);
  const [chosen, setChosen] = useState<{ subject: string; options: ViewOptions }>();
  const options = chosen?.subject === subject ? chosen.options : {};
  const isChosen = trace && (selection.step !== null || selection.kept !== null);
  const {
    result: view,
    error,
    stale,
  } = useAnswer("tensor.view", isChosen ? options : null, subject);
  return (
    <div class="tsp-panel">
      <RunSubject isBrief />
      {kept.length > 0 && (
        <Choice
          label="Kept tensors"
          value={selection.kept ?? ""}
          onChange={(kept) => select({ kept })}
        >
          <option value="" disabled>
            Kept by hooks ({kept.length})…
          </option>
          {kept.map((name) => (
            <option value={name}>{name || "the model"}</option>
          ))}
        </Choice>
      )}
      <AttentionPicker />
      {isChosen && <Attention subject={subject} />}
      {!isChosen && <Remark>Select a step or a node to see its tensor.</Remark>}
      <Progress busy={stale} error={error} />
      {view && (
        <Tensor
          view={view}
          options={options}
          onChange={(options) => setChosen({ subject, options })}
        />
      )}
    </div>
  );
}

function Tensor({
  view,
  options,
  onChange,
}: {
  view: TensorView;
  options: ViewOptions;
  onChange: (options: ViewOptions) => void;
}) {
  const { value, heat, histogram, picture } = view;
  const { output = 0 } = options;
  return (
    <div class="tsp-tensor" role="group" aria-label="Tensor">
      <div class="tsp-panel">
        <div class="tsp-heading">
          <b>{view.title}</b>
          <span class="tsp-mono tsp-muted">{`${value.shape} ${value.dtype} ${value.device}`}</span>
        </div>
        {view.outputs > 1 && (
          <Choice
            label="Which tensor"
            value={String(output)}
            onChange={(output) => onChange({ output: +output })}
          >
            {Array.from({ length: view.outputs }, (_, index) => (
              <option value={index}>{`tensor ${index + 1} of ${view.outputs}`}</option>
            ))}
          </Choice>
        )}
        {value.stats ? (
          <dl class="tsp-statistics">
            {Object.entries(value.stats).map(([name, number]: [string, string | number]) => (
              <div
                class={
                  !number ? "" : name === "nan" ? "tsp-error" : name === "inf" ? "tsp-warning" : ""
                }
              >
                <dt>{name === "nan" ? "NaN" : name}</dt>
                <dd class="tsp-mono">{number.toLocaleString("en") || "–"}</dd>
              </div>
            ))}
          </dl>
        ) : (
          <Remark>Its elements cannot be read.</Remark>
        )}
        {view.remark && <Remark>{view.remark}</Remark>}
        {histogram && <Histogram {...histogram} />}
        {heat && view.elements.length > 0 && (
          <Elements
            elements={view.elements}
            onPick={(index) => onChange({ output, axes: heat.axes, index })}
          />
        )}
      </div>
      {picture && (
        <figure class="tsp-picture">
          <img src={picture.url} width={picture.width} alt={picture.caption} />
          <figcaption>{picture.caption}</figcaption>
        </figure>
      )}
      {heat && (
        <div class="tsp-panel">
          <AxisPickers
            sizes={view.sizes}
            plane={{ ...heat, index: options.index ?? heat.index }}
            onChange={(plane) => onChange({ output, ...plane })}
          />
          <HeatMap
            heat={heat}
            onZoom={(spans) => onChange({ output, axes: heat.axes, index: heat.index, spans })}
          />
        </div>
      )}
    </div>
  );
}
