import { useState } from "preact/hooks";
import { Extracted } from "../protocol";
import { Params } from "../service";
import { subjectOf, useAction, useKernel } from "./context";
import { PlaceLink, Progress, Prose } from "./parts/text";

/** Extracts a function or writes a reproducer. `notice` says where it went. */
export function useExtraction() {
  const { act, error, busy } = useAction();
  const { service, state } = useKernel();
  const [outcome, setOutcome] = useState<Extracted & { subject: string }>();
  const request = <M extends "extraction.extract" | "extraction.reproduce">(
    method: M,
    params: Params<M>,
  ) => {
    setOutcome(undefined);
    act(method, params, (result) => setOutcome({ ...result, subject: subjectOf(service.state) }));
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
