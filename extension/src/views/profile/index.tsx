/** Starts a profile, and shows where the latest one's time and memory went. */
import { useState } from "preact/hooks";
import { State } from "../../protocol";
import { staleBadges, useAction, useAnswer, useKernel } from "../context";
import { Check, Form, TextField } from "../parts/fields";
import { Failure, InPython, Notes, Progress, Prose, Remark, Stale, Verdict } from "../parts/text";
import { MemoryCurve } from "./memory";
import { Costs } from "./rows";

export function ProfileHeading({ profile }: Pick<State, "profile">) {
  const badges = staleBadges(profile?.stale) ?? profile?.badges;
  return badges?.length ? <Verdict badges={badges} /> : <>{profile?.time}</>;
}

export function ProfilePanel() {
  const { scope, profile } = useKernel().state;
  const { act, error, busy } = useAction();
  const [backward, setBackward] = useState(false);
  // What was typed here holds until the model changes, or is run on other inputs.
  const subject = `${scope?.source ?? scope?.name} ${scope?.inputs}`;
  const [draft, setDraft] = useState<{ subject: string; text: string }>();
  const inputs = draft?.subject === subject ? draft.text : (scope?.inputs ?? "");
  return (
    <div class="tsp-panel">
      {scope ? (
        <Form onSubmit={() => busy || act("profile.start", { inputs, backward })}>
          <TextField
            label="Inputs to profile"
            placeholder="inputs"
            value={inputs}
            onChange={(text) => setDraft({ subject, text })}
          />
          <Check label="backward" value={backward} onChange={setBackward} />
          <button class="tsp-button" disabled={busy}>
            Profile
          </button>
        </Form>
      ) : (
        <Remark>Pick a model to see where its time and memory go.</Remark>
      )}
      <Progress busy={busy} error={error} />
      <Stale reason={profile?.stale} />
      {profile && <Outcome key={profile.id} id={profile.id} />}
      {profile && <InPython name="profile" kind="profile" />}
    </div>
  );
}

function Outcome({ id }: { id: number }) {
  const { reveal } = useKernel();
  const { result: details, error } = useAnswer("profile.details", {}, id);
  if (!details) return <Failure text={error} />;
  return (
    <div class="tsp-panel" role="group" aria-label="Profile">
      <Remark>
        Profile of <Prose text={details.subject} />
      </Remark>
      <dl class="tsp-pairs">
        {details.totals.map(([label, text]) => [<dt>{label}</dt>, <dd>{text}</dd>])}
      </dl>
      <Notes texts={details.gaps} areGaps />
      <Costs measures={details.measures} hasPeak={!!details.peak} />
      <MemoryCurve points={details.memory} peak={details.peak} />
      <Notes texts={details.notes} />
      <div class="tsp-links">
        <button class="tsp-link" onClick={() => reveal("Costs")}>
          Show in graph
        </button>
      </div>
    </div>
  );
}
