import { useState } from "preact/hooks";
import { Place } from "../protocol";
import { useActor } from "./context";
import { PlaceLink, Progress, Prose } from "./parts/text";

interface Outcome {
  text: string;
  place: Place | null;
}

/** Extracts a function or writes a reproducer. `notice` says where it went. */
export function useCutting() {
  const { act, error, busy } = useActor();
  const [outcome, setOutcome] = useState<Outcome>();
  const cut = (method: "extract" | "reproduce", params: object) => {
    setOutcome(undefined);
    act<Outcome>(`extraction.${method}`, params, setOutcome);
  };
  const notice = (
    <>
      <Progress busy={busy} error={error} />
      {outcome && (
        <p class="tsp-note" role="status">
          <Prose text={outcome.text} /> {outcome.place && <PlaceLink place={outcome.place} />}
        </p>
      )}
    </>
  );
  return { cut, notice };
}
