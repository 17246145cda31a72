import { useState } from "preact/hooks";
import { Place } from "../protocol";
import { subjectOf, useAction, useKernel } from "./context";
import { PlaceLink, Progress, Prose } from "./parts/text";

interface Outcome {
  text: string;
  place: Place | null;
}

/** Extracts a function or writes a reproducer. `notice` says where it went. */
export function useExtraction() {
  const { act, error, busy } = useAction();
  const { service, state } = useKernel();
  const [outcome, setOutcome] = useState<Outcome & { subject: string }>();
  const request = (method: "extract" | "reproduce", params: object) => {
    setOutcome(undefined);
    act<Outcome>(`extraction.${method}`, params, (result) =>
      setOutcome({ ...result, subject: subjectOf(service.state) }),
    );
  };
  const notice = (
    <>
      <Progress busy={busy} error={error} />
      {outcome?.subject === subjectOf(state) && (
        <p class="tsp-note" role="status">
          <Prose text={outcome.text} /> {outcome.place && <PlaceLink place={outcome.place} />}
        </p>
      )}
    </>
  );
  return { request, notice };
}
