import { Located } from "../../protocol";

interface Props {
  elements: Located[];
  onPick: (position: number[]) => void;
}

/** The largest elements, after any first NaN and inf. A click puts one's plane in view. */
export function Elements({ elements, onPick }: Props) {
  const hasTokens = elements.some(({ tokens }) => tokens.length);
  return (
    <table class="tsp-elements tsp-mono" aria-label="Largest elements">
      <thead>
        <tr>
          <th>largest</th>
          <th>index</th>
          {hasTokens && <th>token</th>}
        </tr>
      </thead>
      <tbody>
        {elements.map(({ number, position, tokens, is_finite }) => (
          <tr>
            <td class={is_finite ? "" : "tsp-error"}>{is_finite ? number : `first ${number}`}</td>
            <td>
              <button class="tsp-link" title="Show its plane" onClick={() => onPick(position)}>
                [{position.join(", ")}]
              </button>
            </td>
            {hasTokens && <td>{tokens.join(" · ")}</td>}
          </tr>
        ))}
      </tbody>
    </table>
  );
}
