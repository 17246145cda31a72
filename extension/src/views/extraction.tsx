import { useState } from "preact/hooks";
import { Extracted } from "../protocol";
import { Params } from "../service";
import { subjectOf, useAction, useKernel } from "./context";
import { PlaceLink, Progress, Prose } from "./parts/text";

/** Makes a function, a reproducer or a page. `notice` says where it went, until `key` changes. */
export function useExtraction(key?: number) {
  const { act, error, busy } = useAction();
  const { service, state } = useKernel();
  const [outcome, setOutcome] = useState<Extracted & { subject: string }>();
  const request = <M extends "extraction.extract" | "extraction.reproduce" | "graph.save">(
    method: M,
    params: Params<M>,
  ) => {
    if (busy) return;
    setOutcome(undefined);
    act(method, params, (result) =>
      setOutcome({ ...result, subject: `${subjectOf(service.state)} ${key}` }),
    );
  };
  const notice = (
    <>
      <Progress busy={busy} error={error} />
      {outcome?.subject === `${subjectOf(state)} ${key}` && (
        <p class="tsp-note" role="status">
          <Prose text={outcome.text} /> {outcome.place && <PlaceLink place={outcome.place} />}
        </p>
      )}
    </>
  );
  return { request, notice };
}
