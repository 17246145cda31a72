import { Choices } from "../../protocol";
import { Choice } from "../parts/fields";

const DTYPES = ["float32", "float16", "bfloat16", "float64"];

export function SourceOptions({ choices }: { choices?: Choices }) {
  return (
    <>
      {!!choices?.models.length && (
        <optgroup label="In this notebook">
          {choices.models.map(({ name, kind }) => (
            <option value={name}>{`${name} (${kind})`}</option>
          ))}
        </optgroup>
      )}
      {!!choices?.files.length && (
        <optgroup label="Files">
          {choices.files.map((file) => (
            <option value={file}>{file}</option>
          ))}
        </optgroup>
      )}
    </>
  );
}

interface PlacementProps {
  choices?: Choices;
  device: string;
  dtype: string;
  onChange: (changed: { device?: string; dtype?: string }) => void;
}

export function Placement({ choices, device, dtype, onChange }: PlacementProps) {
  return (
    <div class="tsp-row">
      <Choice label="Device" value={device} onChange={(device) => onChange({ device })}>
        <option value="">own device</option>
        {[...new Set([...(choices?.devices ?? []), device])].filter(Boolean).map((name) => (
          <option value={name}>{name}</option>
        ))}
      </Choice>
      <Choice label="Dtype" value={dtype} onChange={(dtype) => onChange({ dtype })}>
        <option value="">own dtype</option>
        {DTYPES.map((name) => (
          <option value={name}>{name}</option>
        ))}
      </Choice>
    </div>
  );
}
